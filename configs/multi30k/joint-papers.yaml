# joint.yaml under the `papers` recipe, which needs far more tokens. It is the baseline of the fast
# recipe, and the model that the benchmarks use.
include: joint.yaml
output: ../../runs/joint-papers
model: {recipe: papers}
train:
  steps: 3270            # just under 12M target tokens
  batch_tokens: 340      # a batch has one sentence length, so three small ones make a steadier update
  accumulate: 3
  learning_rate: 0.004
  warmup: 300
  weight_decay: 0.05
  validate_every: 1090
