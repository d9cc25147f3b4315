languages:
- en
- de
output: /stored/family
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
  new_pieces: {}
  max_length: 250
  max_ratio: 9.0
  temperature: 2.0
  hold_out: 0
  clean: none
base: null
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
  head_width: null
  norm: layer
  norm_placement: pre
  norm_epsilon: 1.0e-05
  activation: relu
  gated: false
  positions: sinusoidal
  position_buckets: 32
  position_distance: 128
  scale_embeddings: true
  tied_output: true
  output_bias: false
  rotary: true
  identity_init: true
  dropout: 0.0
  joint_vocabulary: false
  language_width: 8
  rank: null
  coupled: false
  encoder_sharing:
  - group
  decoder_sharing:
  - all
  groups:
    germanic:
    - en
    - de
  adapter_width: 4
train:
  steps: 500
  batch_tokens: 150
  max_padding: 0.15
  accumulate: 1
  directions: all
  schedule: rounds
  seed: 1
  lexicon_start: true
  augment: 0.0
  optimiser: muon
  learning_rate: 0.01
  warmup: 80
  decay: linear
  weight_decay: 0.05
  amsgrad: false
  clip: 1.0
  label_smoothing: 0.1
  precision: auto
  checkpoint_every: 500
  validate_every: 500
  valid_lines: 500
  valid_directions: 32
  patience: 10
  average: 3
  bridge: auto
  denoise_share: 0.2
  pivot_share: 0.4
  alignment: 0.0
  autoencode: false
  back_translate_every: 0
  init_from: auto
  modules: []
  adapter: null
  adapter_width: 64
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
  log_model: false
  register: null
