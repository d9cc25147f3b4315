# What the Multi30k studies have in common. They share one output, so each run is trained once.
include: ../common.yaml
languages: [en, de, fr, cs]
output: ../../../runs/multi30k
tokens: 4_000_000
parallel: 2
model: {recipe: papers}      # the studies test the papers' claims, so they train as the papers did
train: {batch_tokens: 500, accumulate: 2, learning_rate: 0.004, bridge: none, valid_lines: 200}
