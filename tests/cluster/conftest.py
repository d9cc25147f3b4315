"""A run on a private Ray that several tests examine, since each such run takes half a minute."""

import os
import subprocess
import sys

import pytest
import toy
from clusters import ISOLATED, TRACER, has_namespaces, sharded_config

PROGRAM = "import sys, ray, raymt; raymt.train(sys.argv[1])"  # Ray first, as a user might


@pytest.fixture(scope="session")
def two_workers(corpus, tmp_path_factory):
    """Train, score and track on two workers, and return the folder that holds all of it.

    It has `config.yaml`, `run` and, where strace and network namespaces work, `trace`. Mark a test
    that uses it with `xdist_group("two_workers")`, so that only one process pays for it.
    """
    folder = tmp_path_factory.mktemp("two-workers")
    scored = {"data": {"valid": ["valid.{lang}"]}, "decode": {"beam": 1}}
    tree = toy.overlay(sharded_config(corpus, folder / "run", 2), scored)
    config = toy.save(tree | {"tracking": {"enabled": True}}, folder / "config.yaml")
    # Nothing but the product may quieten them: MLflow also goes quiet when it sees pytest or CI.
    bare = {"PATH": os.environ["PATH"], "HOME": str(folder), "LANG": "C.UTF-8"} | toy.FAST_START
    tracer = [*ISOLATED, *TRACER, "-o", folder / "trace"] if has_namespaces("strace") else []
    subprocess.run([*tracer, sys.executable, "-c", PROGRAM, config], env=bare, check=True)
    return folder
