# The setting of Escolano et al., section 4.1. docs/reference/papers.md says where the files come from, and
# what differs. These studies have only been run for a few steps, on small made-up files.
languages: [en, de, es, fr]
output: ../../runs/europarl
data:
  root: ${oc.env:RAYMT_DATA,../../data}/europarl
  train: ["{pair}.txt.zip"]      # de-en, de-es, de-fr, en-es, en-fr and es-fr
  valid: ["newstest2012.{lang}"]
  test: ["newstest2013.{lang}"]
model: {preset: base, recipe: papers}
train: {steps: 200_000, schedule: sequential, bridge: none}    # an update is 32,000 tokens of one direction
