# Table 4 of Escolano et al., which gives no length or rate for fine-tuning.
include: new-language.yaml
train: {steps: 10_000, warmup: 1000}
runs:
  shared-tuned-ru: &ru {base: shared-ru, languages: [en, ru], data: {train: ["corpus.en_ru.1m.{lang}"]}}
  modular-tuned-ru: {<<: *ru, base: modular-ru}
  shared-tuned-de: &de {base: shared-ru, languages: [en, de], data: {train: [de-en.txt.zip]}}
  modular-tuned-de: {<<: *de, base: modular-ru}
report:
  title: Fine-tuning on Europarl and Yandex
  tables:
    - {title: Shared, runs: [shared-ru, shared-tuned-ru, shared-tuned-de], directions: ["*-en", "en-*"]}
    - {title: Modular, runs: [modular-ru, modular-tuned-ru, modular-tuned-de], directions: ["*-en", "en-*"]}
