# CPG beside the shared model under the `fast` recipe, at equal tokens: on all the pairs, and on a tenth.
include: ../common.yaml
languages: [en, de, fr]
output: ../../../runs/fast-cpg
tokens: 1_200_000
train: {valid_lines: 100, max_padding: 0.05}     # the limit that its published figures had
runs:
  shared: {model: {architecture: shared}}
  cpg: {model: {architecture: cpg}}
  shared-tenth:
    model: {architecture: shared}
    data: &tenth {train: [{path: "train.{lang}.gz", fraction: 0.1}]}
  cpg-tenth: {model: {architecture: cpg}, data: *tenth}
report:
  title: CPG and the shared model, with the fast recipe
  tables:
    - {title: All the pairs, runs: [shared, cpg]}
    - {title: A tenth of the pairs, runs: [shared-tenth, cpg-tenth]}
