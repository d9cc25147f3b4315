# English, German, French and Czech, in all 12 directions. Fetch the data first:
#   raymt data download multi30k
include: common.yaml     # the data
languages: [en, de, fr, cs]
output: ../../runs/joint
model: {architecture: modular, preset: tiny}
train:
  steps: 1200            # under three passes over each language; remove this for eight
  validate_every: 1200
cluster: {workers: 2}
