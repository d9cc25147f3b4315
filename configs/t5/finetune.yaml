# For `raymt finetune`: the usual way, for comparison. All of t5-small is trained on the same data,
# with new pieces for Czech, whose letters it lacks.
include: common.yaml
base: ../../runs/t5/t5-small-with-prompts
output: ../../runs/t5-finetune
data: {new_pieces: {cs: 2000}}
train: {learning_rate: 0.01}
