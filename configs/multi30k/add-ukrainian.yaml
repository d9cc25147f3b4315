# As add-czech.yaml, for a language in another script.
# Put MultiScript30k's train.uk.gz, val.uk.gz and test_2016_flickr.uk.gz beside Multi30k's files.
# They are machine translations (NLLB-200), the test set too.
include: add-czech.yaml
languages: [en, uk]
output: ../../runs/add-ukrainian
