"""Training spans two Ray nodes with a real link between them, and survives a cut in it."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import toy
from clusters import PATH, ended, kill_tree, need_namespaces, until, workers_of

import raymt
from benchmarks.link import ADDRESSES, new_link

pytestmark = pytest.mark.slow

HEAD = f"{ADDRESSES[0]}:6379"

PRIVATE_THEN_CLUSTER = """
import os, signal, sys
import raymt, raymt.api.train

before = dict(os.environ), signal.getsignal(signal.SIGTERM)
raymt.train(sys.argv[1], ["train.steps=2", "tracking.enabled=true", f"output={sys.argv[2]}"])
assert dict(os.environ) == before[0], set(os.environ.items()) ^ set(before[0].items())
assert signal.getsignal(signal.SIGTERM) == before[1]
raymt.train(sys.argv[1], [f"cluster.address={sys.argv[3]}"])
"""


@pytest.fixture
def nodes():
    """A link with a head on one side and a node on the other, and a way to start a driver."""
    need_namespaces("tc")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, new_link() as link:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, ".ray").mkdir()
        Path(home, ".ray/auth_token").write_text(b"the cluster's own".hex())
        settings = {"PATH": PATH, "HOME": home, "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
        settings |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "none"}
        settings |= {"RAY_TMPDIR": home, "RAY_worker_niceness": "0"} | toy.FAST_START
        started = []

        def start(side, *command, output=subprocess.PIPE):
            whole = [*link.inside(side), *map(str, command)]
            options = {"stdout": output, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
            started.append(subprocess.Popen(whole, env=settings, **options))
            return started[-1]

        try:
            for side, role in enumerate(["--head --include-dashboard=false", f"--address={HEAD}"]):
                sizes = f"--num-cpus=1 --num-gpus=0 --object-store-memory={2**27}"
                command = f"ray start --block {role} --node-ip-address={ADDRESSES[side]} {sizes}"
                with (log := Path(home, f"{side}.log")).open("w") as file:
                    node = start(side, *command.split(), output=file)
                until(lambda log=log, node=node: "--block" in log.read_text() or node.poll())
                assert node.poll() is None, log.read_text()
            yield link, start
        finally:
            for process in reversed(started):
                kill_tree(process)


def test_two_nodes_train_to_one_workers_bytes_through_a_cut_link(nodes, corpus, tmp_path):
    """The driver has used a private Ray before, whose token and settings must be gone."""
    link, start = nodes
    train = {"steps": 300, "checkpoint_every": 20}
    cluster = {"workers": 2, "replicas": "never"}
    tree = toy.brief(corpus, run := tmp_path / "run", train=train, cluster=cluster)
    private = tmp_path / "what?#%41 [1]" / "run"
    arguments = toy.save(tree, tmp_path / "c.yaml"), private, HEAD
    driver = start(0, sys.executable, "-c", PRIVATE_THEN_CLUSTER, *arguments)

    workers_of(run, 0, process=driver)
    link.set_up(False)
    time.sleep(1)
    before = toy.events(run, "step")
    time.sleep(4)
    assert toy.events(run, "step") == before
    assert before[-1]["step"] < 300
    link.set_up(True)
    ended(driver)

    assert len({share["node"] for share in toy.events(run, "started")[0]["workers"]}) == 2
    alone = raymt.train(tree, ["cluster.workers=1", f"output={tmp_path / 'alone'}"])
    assert toy.modules_of(run) == toy.modules_of(alone)
    assert (private.parent / "mlflow.db").exists()
