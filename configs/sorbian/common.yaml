# The data that the Sorbian configs share, from WMT's very-low-resource tasks. This file is only
# included. docs/reference/papers.md says where the files come from.
data:
  root: ${oc.env:RAYMT_DATA,../../data}/sorbian
  train: ["train.{pair}.{lang}.gz"]
  valid: ["devel.{pair}.{lang}.gz"]
  test: ["devel_test.{pair}.{lang}.gz"]
train: {batch_tokens: 1000, accumulate: 2, learning_rate: 0.006}
cluster: {workers: 2, threads: 1}
