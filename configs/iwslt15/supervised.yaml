# The IWSLT-15 table of Platanios et al. docs/reference/papers.md says where the files come from, and what
# differs. This study has only been run for a few steps, on small made-up files.
languages: [en, cs, de, fr, th, vi]
output: ../../runs/iwslt15
data:
  root: ${oc.env:RAYMT_DATA,../../data}/iwslt15
  train: ["{pair}/train.tags.{pair}.{lang}"]      # en-cs, en-de, en-fr, en-th and en-vi
  valid: ["{pair}/IWSLT15.TED.dev2010.{pair}.{lang}.xml"]
  test: ["{pair}/IWSLT15.TED.tst2013.{pair}.{lang}.xml"]
model: {backbone: lstm, preset: base, recipe: papers}
train: {bridge: none}
runs:
  pairwise: {model: {architecture: pairwise}}
  shared: {model: {architecture: shared, joint_vocabulary: false}}
  cpg: {model: {architecture: cpg}}
  cpg-autoencode: {model: {architecture: cpg}, train: {autoencode: true}}
report: {title: IWSLT-15}
