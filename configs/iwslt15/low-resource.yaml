# The same table's second half: a tenth of the pairs, with the rest as monolingual text.
include: supervised.yaml
data:
  train: [{path: "{pair}/train.tags.{pair}.{lang}", fraction: 0.1}]
runs:
  pairwise-tenth: {model: {architecture: pairwise}}
  shared-tenth: {model: {architecture: shared, joint_vocabulary: false}}
  cpg-tenth: {model: {architecture: cpg}}
  cpg-autoencode-tenth: {model: {architecture: cpg}, train: {autoencode: true}}
report: {title: IWSLT-15 with a tenth of the pairs}
