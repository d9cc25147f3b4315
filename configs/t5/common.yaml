# The data that the T5 configs share. This file is only included. prepare.py makes runs/t5.
# t5-small cannot write English, so Czech as a source is paired with its German, French and Romanian.
languages: [en, de, fr, ro, cs]
data:
  train:
    - {path: "${oc.env:RAYMT_DATA,../../data}/multi30k/train.{lang}.gz", languages: [en, cs]}
    - ../../runs/t5/translated.{pair}.{lang}
  valid: # Multi30k has no Romanian
    - path: "${oc.env:RAYMT_DATA,../../data}/multi30k/val.{lang}.gz"
      languages: [en, de, fr, cs]
  test:
    - path: "${oc.env:RAYMT_DATA,../../data}/multi30k/test_2016_flickr.{lang}.gz"
      languages: [en, de, fr, cs]
train:
  directions: [en-cs, cs-de, cs-fr, cs-ro]
  steps: 400
  batch_tokens: 1000
  warmup: 30
  validate_every: 200
  checkpoint_every: 50
  valid_lines: 200
