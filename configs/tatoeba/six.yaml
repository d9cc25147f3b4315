# Six languages from twelve uneven pairs of Tatoeba sentences (CC BY 2.0 FR), with no validation or
# test files. docs/guides/data.md says where the files come from.
languages: [en, de, es, fr, ru, cs]
output: ../../runs/tatoeba
data:
  root: ${oc.env:RAYMT_DATA,../../data}/tatoeba
  train: ["tatoeba.{pair}.{lang}.gz"]
  hold_out: 200          # pairs of each corpus for validation, and as many for testing
model: {preset: tiny}
train:
  steps: 1200
  batch_tokens: 340
  accumulate: 2
  learning_rate: 0.004
  validate_every: 600
  valid_lines: 50
cluster: {threads: 1}
