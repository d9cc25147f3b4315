# The data that the Multi30k configs share. This file is only included.
# `raymt data download multi30k` fetches the data. If you keep it elsewhere, set RAYMT_DATA to the
# absolute path of the folder that holds multi30k.
data:
  root: ${oc.env:RAYMT_DATA,../../data}/multi30k
  train: ["train.{lang}.gz"]
  valid: ["val.{lang}.gz"]
  test: ["test_2016_flickr.{lang}.gz"]
cluster: {workers: 1, threads: 1}
