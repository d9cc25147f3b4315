"""Object storage: `s3://` and `gs://` URIs, which raymt reaches through a mirror on each node.

The rest of raymt reads and writes ordinary files. A URI stands for a path in the mirror (`uris`),
and files are fetched before they are read and sent after they are written (`transfers`). Those
calls do nothing for a path outside the mirror, so folders and buckets share one code path.
"""
