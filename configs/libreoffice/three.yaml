# English, German and French from LibreOffice's interface and help, as its translators wrote them.
# prepare.py makes the data, and docs/guides/libreoffice.md has every step. If you keep the data
# elsewhere, set LIBREOFFICE_DATA to the absolute path of its folder.
languages: [en, de, fr]
output: ../../runs/libreoffice
data:
  root: ${oc.env:LIBREOFFICE_DATA,../../runs/libreoffice-data}
  train: ["train.{lang}"]
  valid: ["valid.{lang}"]
  test: ["test.{lang}"]
train:
  steps: 1200
  batch_tokens: 1000
  validate_every: ${train.steps}      # only at the end
