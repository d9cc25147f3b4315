# Table 3 of Escolano et al. Ukrainian stands in for Russian: another script, with English data alone.
# Put MultiScript30k's train.uk.gz, val.uk.gz and test_2016_flickr.uk.gz beside Multi30k's files.
include: joint.yaml
runs:
  shared-uk:
    languages: [en, de, fr, cs, uk]
    model: {architecture: shared}
    data:
      train:
        - {path: "train.{lang}.gz", languages: [en, de, fr, cs]}
        - {path: "train.{lang}.gz", languages: [en, uk]}
    train: {accumulate: 1}
  modular-uk: {base: modular, languages: [en, uk]}
  cpg-uk: {base: cpg, languages: [en, uk]}
  bilingual-uk: {languages: [en, uk], model: {architecture: pairwise}}
report:
  title: A new language on Multi30k
  note: >-
    The Ukrainian text is machine-translated (NLLB-200, from MultiScript30k), the test set too.
    Scores into Ukrainian show agreement with that model, and scores from it are on its output.
    Every run has the same budget, so shared-uk spends a seventh of it on English and Ukrainian,
    and the others all of it; modular-uk and cpg-uk also have a base.
  tables:
    - title: Ukrainian
      runs: [shared-uk, modular-uk, cpg-uk, bilingual-uk, modular-uk via en]
      directions: ["*-uk", "uk-*"]
    - title: The first four languages, in the shared model
      runs: [shared, shared-uk]
      directions: &first [en-de, en-fr, en-cs, de-en, de-fr, de-cs, fr-en, fr-de, fr-cs, cs-en, cs-de, cs-fr]
    - {title: The first four languages in the modular model, runs: [modular, modular-uk], directions: *first}
