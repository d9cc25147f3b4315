"""The pool of actors keeps order, bounds its memory and survives deaths, on a real Ray."""

import os
import signal
import time
from contextlib import closing

import pytest
from clusters import alive, until

from raymt.cluster.ray_startup import connected_ray
from raymt.errors import RaymtError

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def mapped():
    """Return a function that maps chunks on a new pool. This Ray's GPU is only a resource."""

    def run(create, chunks, count=2, resources=None, wait=180):
        from raymt.cluster.actor_pool import ActorPool

        with closing(ActorPool(create, count, resources or {"CPU": 1}, wait)) as pool:
            yield from pool.map(chunks)

    with connected_ray(None, cpus=2, gpus=1):
        yield run


def test_order_is_kept_and_a_slow_chunk_does_not_let_the_rest_pile_up(mapped, tmp_path):
    def square(number):
        """The first chunk ends only after the other worker has done all that may be read."""
        (tmp_path / str(number)).touch()
        while number == 0 and not (tmp_path / "7").exists():
            time.sleep(0.01)
        time.sleep(0.5 * (number == 0))
        return number * number

    read = []
    results = mapped(lambda: square, (read.append(n) or n for n in range(40)))
    assert next(results) == (0, 0)
    assert len(read) == 8
    assert list(results) == [(n, n * n) for n in range(1, 40)]


def test_an_only_worker_is_replaced_on_its_gpu_and_its_chunk_is_redone(mapped, tmp_path, said):
    def work(number):
        if number == 1 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"]

    results = dict(mapped(lambda: work, range(3), 1, {"CPU": 1, "GPU": 1}))
    assert list(results) == [0, 1, 2]
    assert results[0] != results[1] == results[2]
    assert all(gpu for _, gpu in results.values())
    assert "A worker died, so 1 will be done again" in said.text
    until(lambda: not alive(results[2][0]))


def test_the_others_go_on_if_a_worker_cannot_be_replaced(mapped, tmp_path, said):
    def create():
        if (tmp_path / "died").exists():
            raise RaymtError("The model is gone.")
        return work

    def work(number):
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return number

    def chunks():
        yield 0
        until(lambda: (tmp_path / "died").exists())
        deadline = time.monotonic() + 180
        while "cannot be replaced" not in said.text and time.monotonic() < deadline:
            time.sleep(0.05)
            yield 1
        yield 2

    results = [result for _, result in mapped(create, chunks())]
    assert (results[0], results[-1]) == (0, 2)
    assert "so 1 go on. On the node " in said.text


def test_a_chunk_that_kills_every_worker_is_named(mapped, monkeypatch):
    monkeypatch.setattr("raymt.cluster.actor_pool._TRIES", 2)
    with pytest.raises(RaymtError, match=r"died 2 times on line 9 .* lower --workers"):
        list(mapped(lambda: lambda _: os._exit(1), ["line 9"], 1))


def test_an_exception_is_reported_without_rays_traceback(mapped):
    with pytest.raises(RaymtError, match=r"^A worker failed on 0 \(ZeroDivisionError[^\n]*$"):
        list(mapped(lambda: lambda number: 1 / number, [1, 0], 1))


def test_a_cluster_that_is_too_small_is_an_error(mapped):
    with pytest.raises(RaymtError, match=r"room for \d of 3 worker.* has 2 CPU in all\. Lower"):
        list(mapped(lambda: str, [1], 3, wait=0))
