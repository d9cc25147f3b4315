# The IWSLT-17 table of Platanios et al., with de-nl and it-ro held out. docs/reference/papers.md says where
# the files come from, and what differs. It has only been run for a few steps, on small made-up files.
languages: [en, de, it, nl, ro]      # English first, so that the pairwise models pivot through it
output: ../../runs/iwslt17
data:
  root: ${oc.env:RAYMT_DATA,../../data}/iwslt17
  train:     # listed one by one, since {pair} would also find the held-out pairs and the reversed copies
    - {path: "train.tags.de-en.{lang}", languages: [de, en]}
    - {path: "train.tags.de-it.{lang}", languages: [de, it]}
    - {path: "train.tags.de-ro.{lang}", languages: [de, ro]}
    - {path: "train.tags.en-it.{lang}", languages: [en, it]}
    - {path: "train.tags.en-nl.{lang}", languages: [en, nl]}
    - {path: "train.tags.en-ro.{lang}", languages: [en, ro]}
    - {path: "train.tags.it-nl.{lang}", languages: [it, nl]}
    - {path: "train.tags.nl-ro.{lang}", languages: [nl, ro]}
  valid:
    - {path: "IWSLT17.TED.dev2010.de-en.{lang}.xml", languages: [de, en]}
    - {path: "IWSLT17.TED.dev2010.de-it.{lang}.xml", languages: [de, it]}
    - {path: "IWSLT17.TED.dev2010.de-ro.{lang}.xml", languages: [de, ro]}
    - {path: "IWSLT17.TED.dev2010.en-it.{lang}.xml", languages: [en, it]}
    - {path: "IWSLT17.TED.dev2010.en-nl.{lang}.xml", languages: [en, nl]}
    - {path: "IWSLT17.TED.dev2010.en-ro.{lang}.xml", languages: [en, ro]}
    - {path: "IWSLT17.TED.dev2010.it-nl.{lang}.xml", languages: [it, nl]}
    - {path: "IWSLT17.TED.dev2010.nl-ro.{lang}.xml", languages: [nl, ro]}
  test:      # each file is a direction's source, and the reverse direction's reference
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [de, en], codes: {de: de-en.de, en: en-de.en}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [de, it], codes: {de: de-it.de, it: it-de.it}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [de, ro], codes: {de: de-ro.de, ro: ro-de.ro}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [en, it], codes: {en: en-it.en, it: it-en.it}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [en, nl], codes: {en: en-nl.en, nl: nl-en.nl}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [en, ro], codes: {en: en-ro.en, ro: ro-en.ro}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [it, nl], codes: {it: it-nl.it, nl: nl-it.nl}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [nl, ro], codes: {nl: nl-ro.nl, ro: ro-nl.ro}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [de, nl], codes: {de: de-nl.de, nl: nl-de.nl}}
    - {path: "IWSLT17.TED.tst2017.mltlng.{lang}.xml", languages: [it, ro], codes: {it: it-ro.it, ro: ro-it.ro}}
model: {backbone: lstm, preset: base, recipe: papers}
train: {bridge: none}
runs:
  pairwise: {model: {architecture: pairwise}}
  shared: {model: {architecture: shared, joint_vocabulary: false}}
  cpg-8: {model: {architecture: cpg}}
  cpg-8-rank-4: {model: {architecture: cpg, rank: 4}}
  cpg-64-rank-8: {model: {architecture: cpg, language_width: 64, rank: 8}}
report: {title: IWSLT-17}
