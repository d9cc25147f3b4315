# Tables 7 and 8 and Figure 3 of Escolano et al.
include: new-language.yaml
report:
  title: Inside the encoders trained on Europarl
  probes:
    - title: XNLI
      runs: [shared, shared-ru, modular-ru]
      train: ${oc.env:RAYMT_DATA,../../data}/nli/multinli_1.0_train.jsonl
      test: ${oc.env:RAYMT_DATA,../../data}/nli/xnli.test.tsv
  maps:
    - runs: [shared-ru, modular-ru]
