# For `raymt add-language`, after upper.yaml. Lower Sorbian has data with German alone, so the
# directions between the two Sorbian languages are zero-shot.
include: common.yaml
languages: [de, dsb]
base: ../../runs/upper-sorbian
output: ../../runs/sorbian
data: {clean: [overlap]}  # the training file has nearly all of the validation and test pairs
train:
  steps: 480
  validate_every: 600
  bridge: pivot
  pivot_share: 0.85      # the frozen base writes the synthetic data, so it is good from the start
cluster: {workers: 1}
