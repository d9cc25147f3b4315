# For `raymt add-language`, after three.yaml. Only the English-Czech files are trained on.
include: common.yaml
languages: [en, cs]
base: ../../runs/three
output: ../../runs/add-czech
train:
  steps: 315
  bridge: pivot
  pivot_share: 0.85      # the frozen base writes the synthetic data, so it is good from the start
