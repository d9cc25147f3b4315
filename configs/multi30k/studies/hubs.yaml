# Table 5 of Escolano et al.: parallel data with English alone, and with English and German.
# The bridge's tasks count towards the budget, so those runs see fewer real pairs.
include: joint.yaml
runs:
  shared-one-hub:
    model: {architecture: shared}
    train: {directions: &one [en-de, de-en, en-fr, fr-en, en-cs, cs-en], accumulate: 1}
  modular-one-hub: {train: {directions: *one}}
  bridged-one-hub: {train: {directions: *one, bridge: pivot}}
  shared-two-hubs:
    model: {architecture: shared}
    train:
      directions: &two [en-de, de-en, en-fr, fr-en, en-cs, cs-en, de-fr, fr-de, de-cs, cs-de]
      accumulate: 1
  modular-two-hubs: {train: {directions: *two}}
  bridged-two-hubs: {train: {directions: *two, bridge: pivot}}
report:
  title: One hub language and two on Multi30k
  tables:
    - {title: One hub, runs: [shared-one-hub, modular-one-hub, bridged-one-hub, modular-one-hub via en]}
    - {title: Two hubs, runs: [shared-two-hubs, modular-two-hubs, bridged-two-hubs, modular-two-hubs via en]}
    - {title: Two hubs against all pairs, runs: [modular, modular-two-hubs]}
