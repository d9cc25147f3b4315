# The modular model at three learning rates, each with three seeds: nine runs in all.
# This study is an example of a sweep. It has no published figures.
include: settings.yaml
tokens: 1_000_000
seeds: [1, 2, 3]
sweep:
  train.learning_rate: [0.004, 0.002, 0.008]     # the first is the baseline, and the other studies' rate
runs:
  modular-short: {}
report: {title: The learning rate on Multi30k}
