"""GPU workers score and report their faults, on a real Ray whose GPU is only a resource."""

import os
import threading
import time
import uuid
from unittest import mock

import pytest
import torch
import toy
from clusters import alive, until

import raymt
from raymt.cluster import driver
from raymt.cluster.attempt import Attempt
from raymt.cluster.ray_startup import connected_ray
from raymt.evaluation import evaluator
from raymt.storage.run_folder import locked
from raymt.training.collectives import World
from raymt.training.trainer import train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ray():
    with connected_ray(None, cpus=2, gpus=1):
        import ray

        yield ray


def failure_of(ray, task, run, workers, resources):
    from raymt.cluster.supervisor import run_attempt

    attempt = Attempt(run, uuid.uuid4().hex, ray.cloudpickle.dumps(task), workers, resources, 600)
    with locked(run, 0):
        return run_attempt(attempt, threading.Event())


def test_the_final_scores_are_translated_on_a_gpu_worker(ray, corpus, tmp_path, monkeypatch):
    def on_the_cpu(plan, config):
        train(plan, World(torch.device("cpu")), None, threading.Event())

    def run(name, device):
        changes = {"data": {"test": ["test.{lang}"], "cache": str(tmp_path / f"{name}-cache")}}
        tree = toy.brief(corpus, tmp_path / name, languages=["en", "de"], **changes)
        return raymt.train(tree, [f"cluster.device={device}", "decode.beam=1"])

    monkeypatch.setattr(driver, "launch", on_the_cpu)
    monkeypatch.setattr(evaluator, "ModelEngine", here := mock.Mock(wraps=evaluator.ModelEngine))
    remote = run("remote", "auto")
    assert here.call_count == 0
    assert len(remote.scores) == 2
    assert run("here", "cpu").scores == remote.scores
    assert here.call_count == 2


def test_the_driver_scores_once_the_gpu_worker_is_lost(ray):
    from raymt.cluster.resources import gpu_worker

    driver = os.getpid()
    with gpu_worker({"CPU": 1, "GPU": 1}, wait=30) as run:
        assert run(lambda: [os.environ["CUDA_VISIBLE_DEVICES"]]) != [""]
        assert run(lambda: ["here"] if os.getpid() == driver else os._exit(1)) == ["here"]
        assert run(lambda: [os.getpid()]) == [driver]


def test_an_nccl_error_is_reported_although_the_workers_hang(ray, tmp_path):
    def hang(world, stop):
        """Rank 1's watchdog has seen an error, and neither rank's collective ever returns."""
        from raymt.cluster import ray_train

        (tmp_path / f"{os.getpid()}.pid").touch()
        assert os.environ["TORCH_NCCL_RETHROW_CUDA_ERRORS"] == "0"
        if world.rank == 1:
            ray_train._nccl_error = lambda device: "COMM_ERROR"
        time.sleep(600)

    failure = failure_of(ray, hang, tmp_path, 2, {"CPU": 1})
    assert failure.cause.startswith("NCCL failed on worker 1 (process ")
    assert "NCCL_SOCKET_IFNAME" in failure.cure
    assert not failure.final
    workers = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert len(workers) == 2
    until(lambda: not any(map(alive, workers)), 30)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_worker_whose_torch_cannot_use_its_gpu_says_so_and_is_not_retried(ray, tmp_path):
    failure = failure_of(ray, print, tmp_path, 1, {"CPU": 1, "GPU": 1})
    assert "sees no GPU. Install a CUDA build of torch" in failure.cause
    assert failure.final
