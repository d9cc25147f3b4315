languages:
- en
- fr
output: /stored/interrupted
data:
  train:
  - path: train.{lang}
    languages: []
    weight: 1.0
    fraction: 1.0
    encoding: utf-8
    format: auto
    columns: {}
    codes: {}
    references: []
  valid: []
  test: []
  mono: []
  root: /stored/data
  cache: /stored/cache
  vocab_size: 4000
  vocab_type: bpe
  max_length: 250
  max_ratio: 9.0
  temperature: 2.0
  hold_out: 10
base: /stored/modular
model:
  architecture: modular
  backbone: transformer
  preset: tiny
  recipe: fast
  encoder_layers: 1
  decoder_layers: 1
  width: 24
  heads: 2
  feed_forward: 24
  rotary: true
  identity_init: true
  dropout: 0.2
  joint_vocabulary: false
  language_width: 8
  rank: null
  coupled: false
train:
  steps: 200
  batch_tokens: 150
  accumulate: 1
  directions: all
  schedule: rounds
  seed: 1
  lexicon_start: true
  augment: 0.0
  optimiser: muon
  learning_rate: 0.01
  warmup: 20
  decay: linear
  weight_decay: 0.05
  amsgrad: true
  clip: 1.0
  label_smoothing: 0.1
  precision: auto
  checkpoint_every: 500
  validate_every: 20
  valid_lines: 500
  valid_directions: 32
  patience: 10
  average: 2
  bridge: pivot
  denoise_share: 0.2
  pivot_share: 0.4
  alignment: 0.0
  autoencode: false
  back_translate_every: 0
  init_from: auto
  modules: []
decode:
  beam: 5
  length_penalty: 1.0
  no_repeat: 0
cluster:
  workers: 1
  min_workers: null
  threads: 1
  replicas: auto
  offload: none
  scratch: null
  pack_tokens: auto
  kernels: auto
  device: cpu
  address: null
  wait: 30.0
  timeout: 600.0
  restarts: 3
tracking:
  uri: null
  experiment: raymt
  enabled: false
