# The base that Czech and Ukrainian are added to: English, German and French, in all six directions.
include: common.yaml
languages: [en, de, fr]
output: ../../runs/three
train:
  steps: 800
  validate_every: ${train.steps}      # only at the end
