"""What raymt keeps on disk. docs/reference/formats.md describes the files.

run_folder    every path in a run folder, its record `run.json`, and its lock
events        the run's log, `events.jsonl`
model_folder  a trained model: its manifest, its files, and the directions it serves
snapshot      a checkpoint's files, gathered into a model folder while training goes on
export_folder an export for CTranslate2: its record, and the one direction that it serves
bucket_run    a run folder's copy in a bucket
bucket_model  a model in a bucket, downloaded into a cache
history       the data, settings and scores of each run that led to a model
model_card    a model's README.md
inspection    the results of `raymt info` and `raymt diff`
merging       one model folder from several
"""
