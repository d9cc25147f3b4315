"""Fixtures for all the tests, and the order in which pytest's processes take the tests."""

import gc
import logging
import os

import pytest
import s3
import torch
import toy
from hypothesis import settings

import raymt
from raymt.tracking.session import MLFLOW_ENVIRONMENT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

os.environ.update(MLFLOW_ENVIRONMENT)
for name in (
    "MLFLOW_TRACKING_URI",
    "RAY_ADDRESS",
    *(x for x in os.environ if x.startswith("AWS_")),
):
    os.environ.pop(name, None)
os.environ.update(s3.environment())  # so that no test can reach a real bucket
torch.set_num_threads(1)

# These start first, so that no process is left alone with a long test at the end.
LONGEST_FILES = (
    "test_cluster test_no_shared_disk test_papers test_ray_serve test_installed test_benchmarks "
    "test_studies test_tracking test_graphs test_triton test_two_nodes test_offload"
).split()


def pytest_collection_modifyitems(items):
    """Put the longest files first, and keep tests that share a module's fixture in one process."""
    place = {name: number for number, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))
    for item in items:
        fixtures = item._fixtureinfo.name2fixturedefs.values()
        if any(definitions[-1].scope == "module" for definitions in fixtures):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))


def pytest_runtest_setup():
    """Hide all that has been imported so far from the garbage collector.

    Every training run ends with a full collection, which would otherwise walk through torch and
    MLflow, and take as long as a short run itself.
    """
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    """Let the interpreter's exit collect everything, or Triton's bindings report leaks."""
    gc.unfreeze()


@pytest.fixture(scope="session", autouse=True)
def fast_start():
    """Pass `toy.FAST_START` on to the processes that the tests start."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", toy.FAST_START["PYTHONPATH"], prepend=os.pathsep)
        patch.setenv("OMP_WAIT_POLICY", toy.FAST_START["OMP_WAIT_POLICY"])
        yield


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The folder of the toy corpus, with a cache that the tests share."""
    return toy.write_toy_corpus(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A modular en, de and fr run that has learned the toy task. Tests must not change it."""
    tree = toy.config(
        corpus,
        tmp_path_factory.mktemp("runs") / "joint",
        data={"test": ["test.{lang}"]},
        train={"validate_every": 50},
        tracking={"enabled": True},
    )
    return raymt.train(tree)


@pytest.fixture
def multi30k():
    if not toy.MULTI30K.is_dir():
        pytest.skip("needs the real corpora; see docs/contributing.md")
    return toy.MULTI30K


@pytest.fixture
def said(caplog, monkeypatch):
    """Capture as caplog does, and also the public calls' messages, which go to standard error."""
    logger = logging.getLogger("raymt")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "raymt")
    return caplog
