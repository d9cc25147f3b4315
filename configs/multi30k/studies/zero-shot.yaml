# The IWSLT-17 table of Platanios et al., with de-fr and cs-fr held out. Two pairs with no language in
# common would leave islands (docs/guides/zero-shot.md); IWSLT-17 has none.
include: settings.yaml
tokens: 2_500_000
train:
  directions: [en-de, de-en, en-fr, fr-en, en-cs, cs-en, de-cs, cs-de]
  accumulate: 1
runs:
  shared-four-pairs: {model: {architecture: shared}}
  pairwise-four-pairs: {model: {architecture: pairwise}}
  cpg-four-pairs: {model: {architecture: cpg}}
  # Among four languages, a rank of 3 or more would restrict nothing.
  cpg-rank-2: {model: {architecture: cpg, rank: 2}}
  cpg-rank-1: {model: {architecture: cpg, rank: 1}}
report:
  title: Zero-shot translation and controlled sharing on Multi30k
  tables:
    - {title: Two pairs held out, runs: [shared-four-pairs, pairwise-four-pairs, cpg-four-pairs]}
    - {title: Controlled sharing, runs: [cpg-four-pairs, cpg-rank-2, cpg-rank-1]}
