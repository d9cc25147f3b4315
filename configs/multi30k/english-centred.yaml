# English-German and English-French alone, so that German-French is zero-shot across two islands.
# The default bridge ends the run with a short phase on synthetic German-French pairs.
# For the paper's collapse, add: model.recipe=papers train.bridge=none output=runs/collapse
include: three.yaml
output: ../../runs/english-centred
data:
  train:
    - {path: "train.{lang}.gz", languages: [en, de]}
    - {path: "train.{lang}.gz", languages: [en, fr]}
train: {steps: 700}
