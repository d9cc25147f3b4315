# For `raymt add-language`. Czech gets its own vocabulary, encoder and decoder, and t5-small is frozen.
include: common.yaml
base: ../../runs/t5/t5-small
output: ../../runs/t5-add-czech
train: {learning_rate: 0.005}
