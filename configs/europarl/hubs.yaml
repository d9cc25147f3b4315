# Table 5 of Escolano et al.: parallel data with English alone, and with one more language.
include: settings.yaml
runs:
  modular-en:
    train: {directions: &en [en-de, de-en, en-es, es-en, en-fr, fr-en]}
  modular-en-de:
    train: {directions: &de [en-de, de-en, en-es, es-en, en-fr, fr-en, de-es, es-de, de-fr, fr-de]}
  modular-en-es:
    train: {directions: &es [en-de, de-en, en-es, es-en, en-fr, fr-en, de-es, es-de, es-fr, fr-es]}
  modular-en-fr:
    train: {directions: &fr [en-de, de-en, en-es, es-en, en-fr, fr-en, de-fr, fr-de, es-fr, fr-es]}
  shared-en: {model: {architecture: shared}, train: {directions: *en, schedule: rounds, accumulate: 2}}
  shared-en-de: {model: {architecture: shared}, train: {directions: *de, schedule: rounds, accumulate: 2}}
  shared-en-es: {model: {architecture: shared}, train: {directions: *es, schedule: rounds, accumulate: 2}}
  shared-en-fr: {model: {architecture: shared}, train: {directions: *fr, schedule: rounds, accumulate: 2}}
report:
  title: Hub languages on Europarl
  tables:
    - {title: English, runs: [shared-en, modular-en]}
    - {title: English and German, runs: [shared-en-de, modular-en-de]}
    - {title: English and Spanish, runs: [shared-en-es, modular-en-es]}
    - {title: English and French, runs: [shared-en-fr, modular-en-fr]}
