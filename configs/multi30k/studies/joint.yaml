# Table 2 of Escolano et al., and the supervised tables of Platanios et al.
include: settings.yaml
runs:
  # A weight that every direction uses sees four directions' tokens in a step, so smaller steps,
  # and more of them, suit it better. `shared-large-steps` has the modular model's.
  shared: {model: {architecture: shared}, train: {accumulate: 1}}
  shared-large-steps: {model: {architecture: shared}}
  modular: {}
  cpg: {model: {architecture: cpg}, train: {accumulate: 1}}
  pairwise: {model: {architecture: pairwise}}
report:
  title: Joint training on Multi30k
  tables:
    - {title: Four architectures, runs: [shared, modular, pairwise, cpg]}
    - {title: The size of a step, runs: [shared, shared-large-steps]}
