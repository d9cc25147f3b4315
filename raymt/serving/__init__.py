"""The translation server, which speaks LibreTranslate's protocol. It needs the `serve` extra.

A request passes through these files, in this order:

    server.py        the process of `raymt serve`: its socket, uvicorn, and draining on a signal
    connections.py   the header timeout and the connection limit
    app.py           `create_app`, which puts the application together from `settings.py`
    gate.py          refuses a request that is too large or too many, and counts all of them
    routes.py        LibreTranslate's routes; `protocol.py` has their fields and answers
    service.py       gives the request a thread, and stops it if its client leaves
    translation.py   runs the text pipeline in that thread; `detection.py` finds the source language
    batcher.py       joins the searches of all threads into batches, and runs them in turn
    engine.py        loads modules on demand, and encodes a source once; both use `cache.py`

Beside them:

    versions.py      watches for a new version of the model; `copies.py` keeps each one's files
    downloads.py     the links to translated files, which `kept_files.py` holds
    operations.py    /health, /ready and /metrics; `metrics.py` defines what is measured
    api_docs.py      /docs
    page/            the page at /
    ray_serve.py     the same application on Ray Serve
"""
