# For `raymt study`: five ways to share weights among 16 languages in four families, each paired with
# English alone. The last language of each family has only 2,000 pairs.
# docs/guides/libreoffice.md prepares the data.
languages: [en, de, nl, sv, da, fr, es, it, pt, cs, pl, sl, sk, cy, br, gd, ga]
output: ../../runs/families
data:
  root: ${oc.env:LIBREOFFICE_DATA,../../runs/families-data}
  train: ["train.{lang}"]
  valid: ["valid.{lang}"]
  test: ["test.{lang}"]
  temperature: 5
tokens: 8_100_000
model: {dropout: 0.1}
train:
  directions: ["en-*", "*-en"]
  batch_tokens: 500
  bridge: none          # so that every run spends all its tokens on the same real pairs
  valid_lines: 200
cluster: {workers: 2, threads: 1}
runs:
  modular: {}
  family:
    model:
      encoder_sharing: [group, group, all]
      decoder_sharing: group
      groups:
        germanic: [de, nl, sv, da]
        romance: [fr, es, it, pt]
        slavic: [cs, pl, sl, sk]
        celtic: [cy, br, gd, ga]
  shared: {model: {architecture: shared}, data: {vocab_size: 16000}}
  adapters: {model: {encoder_sharing: all, decoder_sharing: all, adapter_width: 32}}
  cpg: {model: {architecture: cpg}}
report:
  title: Sharing by family
  tables:
    - title: Large languages
      runs: &all [modular, shared, cpg, family, adapters]
      directions: [
        en-de, en-nl, en-sv, en-fr, en-es, en-it, en-cs, en-pl, en-sl, en-cy, en-br, en-gd,
        de-en, nl-en, sv-en, fr-en, es-en, it-en, cs-en, pl-en, sl-en, cy-en, br-en, gd-en]
    - title: Small languages
      runs: *all
      directions: [en-da, en-pt, en-sk, en-ga, da-en, pt-en, sk-en, ga-en]
    - title: Zero-shot, within a family
      runs: &with_pivots [modular, shared, cpg, family, adapters, modular via en, adapters via en]
      directions: [sv-da, da-sv, es-pt, pt-es, cs-sk, sk-cs, gd-ga, ga-gd]
    - title: Zero-shot, across families
      runs: *with_pivots
      directions: [de-fr, fr-cs, cs-cy, cy-de, nl-pt, it-sk, pl-ga, br-da]
