# Table 4 of Escolano et al. Every module that a pair uses is trained further on that pair alone.
include: new-language.yaml
tokens: 500_000
train: {learning_rate: 0.0008, accumulate: 2}
runs:
  shared-tuned-uk: {base: shared-uk, languages: [en, uk]}
  modular-tuned-uk: {base: modular-uk, languages: [en, uk]}
  shared-tuned-de: {base: shared-uk, languages: [en, de]}
  modular-tuned-de: {base: modular-uk, languages: [en, de]}
report:
  title: Fine-tuning on Multi30k
  note: The Ukrainian text is machine-translated (NLLB-200, from MultiScript30k), the test set too.
  tables:
    - {title: "Shared: the two pairs", runs: &shared [shared-uk, shared-tuned-uk, shared-tuned-de], directions: &pairs [en-uk, uk-en, en-de, de-en]}
    - {title: "Shared: the other English directions", runs: *shared, directions: &others [en-fr, fr-en, en-cs, cs-en]}
    - {title: "Modular: the two pairs", runs: &modular [modular-uk, modular-tuned-uk, modular-tuned-de], directions: *pairs}
    - {title: "Modular: the other English directions", runs: *modular, directions: *others}
