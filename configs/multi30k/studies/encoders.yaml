# Tables 7 and 8 and Figure 3 of Escolano et al. docs/reference/papers.md says where the files come from.
include: new-language.yaml
report:
  title: Inside the encoders trained on Multi30k
  note: The Ukrainian text is machine-translated, and SICK's French is at least partly so.
  probes:
    - title: XNLI
      runs: [shared, modular]
      train: ${oc.env:RAYMT_DATA,../../../data}/nli/mnli.dev_matched.jsonl.gz
      test: ${oc.env:RAYMT_DATA,../../../data}/nli/xnli.test.tsv.gz
    - title: SICK
      runs: [shared, modular]
      train: ${oc.env:RAYMT_DATA,../../../data}/nli/sick.en-fr-nl.tsv.gz
      test: ${.train}     # its `split` column tells the two apart
    - {title: Captions, runs: [shared-uk, modular-uk]}
  maps:
    - runs: [shared-uk, modular-uk]
