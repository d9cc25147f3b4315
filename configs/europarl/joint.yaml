# Table 2 of Escolano et al.
include: settings.yaml
runs:
  # `sequential` would give the shared model one language at a time. These are as many tokens, mixed.
  shared: {model: {architecture: shared}, train: {schedule: rounds, accumulate: 2}}
  modular: {}
report: {title: Joint training on Europarl}
