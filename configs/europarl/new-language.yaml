# Tables 3 and 6 of Escolano et al., and the last column of Table 2.
include: joint.yaml
runs:
  shared-ru:
    languages: [en, de, es, fr, ru]
    model: {architecture: shared}
    train: {schedule: rounds, accumulate: 2, batch_tokens: 3200}
    data:
      train:
        - {path: "{pair}.txt.zip", languages: [en, de, es, fr]}
        - &yandex {path: "corpus.en_ru.1m.{lang}", languages: [en, ru]}
  modular-ru: {base: modular, languages: [en, ru], data: {train: [*yandex]}}
  bilingual-ru: {languages: [en, ru], model: {architecture: pairwise}, data: {train: [*yandex]}}
report:
  title: Adding Russian to Europarl
  tables:
    - {title: Every direction, runs: [shared-ru, modular-ru, shared]}
    - {title: Russian and English, runs: [bilingual-ru, shared-ru, modular-ru], directions: [ru-en, en-ru]}
