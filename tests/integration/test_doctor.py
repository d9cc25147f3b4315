"""`raymt doctor` on one machine. test_cluster.py runs it on two nodes."""

import json
import os
import resource
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import toy
from clusters import alive, until

import raymt
from raymt import RaymtError
from raymt.cluster.checks import device as device_checks
from raymt.cluster.checks.probes import Probe, run_apart
from raymt.config.schema import ClusterSettings, ModelSettings, TrainSettings

CPU = torch.device("cpu")
PLAIN = ["cluster.pack_tokens=0"]


def by_name(result):
    assert all(check.keys() == {"name", "ok", "detail"} for check in result["checks"])
    return {check["name"]: check for check in result["checks"]}


def failures(result):
    return {name: check["detail"] for name, check in by_name(result).items() if not check["ok"]}


def test_a_sound_config_passes_and_leaves_nothing_behind(corpus, tmp_path):
    tree = toy.config(corpus, tmp_path / "runs/new", data={"cache": None})
    checks = by_name(raymt.doctor(tree, ["train.precision=bf16"]))
    assert failures({"checks": checks.values()}) == {}
    ran = {name for name, check in checks.items() if "Does not apply: " not in check["detail"]}
    assert ran == {"bf16", "kernels", "open_files", "data", "output"}
    assert checks.keys() - ran == {"driver", "deepspeed", "ctranslate2", "collective"}
    assert os.listdir(tmp_path) == []


def test_the_command_names_each_failure_and_its_cure(corpus, tmp_path):
    (tmp_path / "file").touch()
    tree = toy.config(corpus, tmp_path / "file/run", data={"test": ["missing.{lang}"]})
    done = toy.cli(
        *("doctor", toy.save(tree, tmp_path / "c.yaml"), *PLAIN, "--json"),
        expect=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    found = failures(json.loads(done.stdout))
    assert found.keys() == {"open_files", "data", "output"}
    assert "ulimit -n" in found["open_files"]
    assert "missing.en" in found["data"]
    assert "Set `output`" in found["output"]


def test_an_output_or_a_cache_that_training_would_refuse_fails(corpus, trained, tmp_path):
    (tmp_path / "notes").touch()
    for changes, name, message in [
        ([f"output={tmp_path}"], "output", "is not a run folder"),
        ([f"output={trained.folder}", "train.seed=9"], "output", "Cannot resume"),
        ([f"data.cache={tmp_path / 'notes'}"], "data", "Set `data.cache`"),
    ]:
        found = failures(raymt.doctor(toy.config(corpus, tmp_path / "run"), PLAIN + changes))
        assert found.keys() == {name}
        assert message in found[name]
    with pytest.raises(RaymtError, match="Give the config first"):
        raymt.doctor(overrides=["output=x"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"en": b"", "de": b""}, "has no text"),
        ({"en": b"a\nb\n", "de": b"a\nb\n"}, "no training text in fr"),
        ({"en": b"a\nb\n", "de": b"a\n", "fr": b"a\nb\n"}, "lines"),
    ],
)
def test_data_that_training_would_refuse_fails(tmp_path, files, message):
    for code, text in files.items():
        (tmp_path / f"train.{code}").write_bytes(text)
    tree = toy.config(tmp_path, tmp_path / "run", data={"valid": []})
    assert message in failures(raymt.doctor(tree, [*PLAIN, "cluster.device=cpu"]))["data"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_is_asked_for_and_absent_fails(corpus, tmp_path):
    found = failures(raymt.doctor(toy.config(corpus, tmp_path), [*PLAIN, "cluster.device=cuda"]))
    assert found.keys() == {"driver"}
    assert "cluster.device=cpu" in found["driver"]


def test_a_crash_or_a_hang_fails_one_check_and_leaves_no_process(tmp_path):
    hanging = partial(os.system, f"sleep 300 & echo $! >{tmp_path}/pid; wait")
    tests = {"crash": os.abort, "hang": hanging, "error": partial(int, "x"), "fine": os.getcwd}
    started = time.monotonic()
    probes = [Probe(n, test, "Cure.", 2 if n == "hang" else 60) for n, test in tests.items()]
    crash, hang, error, fine = run_apart(probes)
    assert time.monotonic() - started < 30
    assert (crash.ok, hang.ok, error.ok, fine.ok) == (False, False, False, True)
    assert crash.detail == "The check crashed (Aborted). Cure."
    assert hang.detail == "The check did not finish in 2 s. Cure."
    assert error.detail.startswith("ValueError: ")
    until(lambda: not alive(int((tmp_path / "pid").read_text())), 10)


def test_the_fast_path_is_checked_with_the_adapters_of_the_base(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(device_checks, "run_apart", lambda probes: [p.run() for p in probes])
    monkeypatch.setattr(device_checks, "check_fast_path", lambda *given: f"width {given[-1]}")
    base = Path(__file__).parents[1] / "stored/format-2/derived/domain"
    tree = toy.config(corpus, tmp_path / "run", base=str(base), languages=["en", "de"])
    assert "width 4" in failures(raymt.doctor(tree, ["cluster.device=cpu"]))["kernels"]


def test_a_fast_path_that_disagrees_fails(monkeypatch):
    monkeypatch.setattr(device_checks, "run_apart", lambda probes: [p.run() for p in probes])
    monkeypatch.setattr(device_checks, "check_fast_path", lambda *_: "the loss differs by 9%")
    settings = ModelSettings(), TrainSettings(), ClusterSettings(device="cpu")
    (failed,) = (check for check in device_checks.check_device(*settings) if not check.ok)
    assert failed.name == "kernels"
    assert "the loss differs by 9%" in failed.detail
    assert "cluster.pack_tokens=0" in failed.detail


def test_the_model_that_tries_ctranslate2_translates():
    assert device_checks._ctranslate2(CPU).endswith("translates on cpu.")


@pytest.mark.slow
def test_with_no_config_it_starts_workers_on_this_machine(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "CXX": "false"}
    done = toy.cli("doctor", "cluster.kernels=deepspeed", *PLAIN, expect=1, env=environment)
    lines = {line.split()[1]: line for line in done.stdout.splitlines()}
    assert lines["collective"].startswith("ok ")
    assert "gave the right values" in lines["collective"]
    assert "set cluster.kernels=torch" in lines["deepspeed"]
    assert done.stdout.endswith("Failed: deepspeed.\n")
