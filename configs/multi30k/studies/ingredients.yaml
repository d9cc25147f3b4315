# What each ingredient of the `fast` recipe is worth: one pass over English-German, with each left out.
include: ../common.yaml
languages: [en, de]
output: ../../../runs/ingredients
train: {directions: [en-de], steps: 400, warmup: 40}
runs:
  fast: {}
  no-lexicon-start: {train: {lexicon_start: false}}
  no-identity-init: {model: {identity_init: false}}
  no-muon: {train: {optimiser: adamw, learning_rate: 0.004}}
  no-rotary: {model: {rotary: false}}
  no-augmentation: {train: {augment: 0}}
  papers: {model: {recipe: papers}, train: {learning_rate: 0.004}}
report: {title: The ingredients of the fast recipe}
