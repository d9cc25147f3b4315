"""`train.precision: auto` on CPUs with and without native bf16. The CPU's flags are patched."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch
import toy

import raymt
from raymt.cluster.checks import device as device_checks
from raymt.cluster.checks.probes import NOT_APPLICABLE
from raymt.cluster.precision import resolve_precision
from raymt.model import device
from raymt.planning.run_config import read_run_config
from raymt.storage.run_folder import read_run

NATIVE_FLAGS, OTHER_FLAGS = "avx2 avx512f avx512_bf16 sha_ni", "avx2 avx512f"

type Tree = dict[str, Any]
type SetFlags = Callable[[str], None]


@pytest.fixture
def set_cpu_flags(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> SetFlags:
    monkeypatch.setattr(device, "_CPU_INFO", path := tmp_path / "cpuinfo")

    def write_flags(flags: str) -> None:
        path.write_text(f"processor\t: 0\nflags\t\t: {flags}\n")

    write_flags(NATIVE_FLAGS)
    return write_flags


@pytest.fixture
def tree(corpus: Path, tmp_path: Path, set_cpu_flags: SetFlags) -> Tree:
    train = {"precision": "auto", "steps": 2, "warmup": 1, "checkpoint_every": 1}
    return toy.brief(
        corpus, tmp_path / "run", languages=["en", "de"], model={"width": 128}, train=train
    )


def get_resolved_precision(tree: Tree, *overrides: str) -> str:
    return resolve_precision(read_run_config(None, tree, overrides)).config.train.precision


def train_and_get_precision(tree: Tree, *overrides: str) -> str:
    return read_run(raymt.train(tree, overrides).folder).config.train.precision


@pytest.mark.parametrize(
    ("flags", "overrides", "expected"),
    [
        (NATIVE_FLAGS, "", "bf16"),
        ("avx2 amx_bf16 amx_tile", "", "bf16"),
        (NATIVE_FLAGS, "cluster.workers=2", "bf16"),
        (OTHER_FLAGS, "", "auto"),
        (NATIVE_FLAGS, "train.precision=fp32", "fp32"),
        (OTHER_FLAGS, "train.precision=bf16", "bf16"),
        (NATIVE_FLAGS, "model.backbone=lstm", "auto"),
        (NATIVE_FLAGS, "model.width=64", "auto"),
        (NATIVE_FLAGS, "cluster.pack_tokens=0", "auto"),
        (NATIVE_FLAGS, "cluster.device=cuda", "auto"),
        (NATIVE_FLAGS, "cluster.address=127.0.0.1:1", "auto"),
    ],
)
def test_the_precision_of_a_new_run(
    tree: Tree, set_cpu_flags: SetFlags, flags: str, overrides: str, expected: str
) -> None:
    set_cpu_flags(flags)
    assert get_resolved_precision(tree, *overrides.split()) == expected


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "auto"), (False, "bf16")])
def test_an_automatic_device_is_resolved_first(
    tree: Tree, monkeypatch: pytest.MonkeyPatch, has_gpu: bool, expected: str
) -> None:
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    assert get_resolved_precision(tree, "cluster.device=auto") == expected


def test_a_system_without_cpuinfo_uses_fp32(tree: Tree, tmp_path: Path) -> None:
    (tmp_path / "cpuinfo").unlink()
    assert get_resolved_precision(tree) == "auto"


def test_a_new_run_trains_in_bf16_and_resumes_in_it(tree: Tree, tmp_path: Path) -> None:
    toy.interrupt(tree, after=1)
    assert "precision: bf16" in (tmp_path / "run/config.yaml").read_text()
    assert train_and_get_precision(tree) == "bf16"
    for precision in ("bf16", "fp32"):
        raymt.train(tree, [f"train.precision={precision}", f"output={tmp_path / precision}"])
    modules = toy.modules_of(tmp_path / "run")
    assert toy.modules_of(tmp_path / "bf16") == modules != toy.modules_of(tmp_path / "fp32")


def test_a_stored_auto_stays_fp32_until_it_is_overridden(
    tree: Tree, set_cpu_flags: SetFlags, said: pytest.LogCaptureFixture
) -> None:
    set_cpu_flags(OTHER_FLAGS)
    assert train_and_get_precision(tree) == "auto"
    set_cpu_flags(NATIVE_FLAGS)
    assert train_and_get_precision(tree, "train.steps=3") == "auto"
    assert train_and_get_precision(tree, "train.steps=4", "train.precision=bf16") == "bf16"
    assert "train.precision was auto and is now bf16" in said.text
    assert get_resolved_precision(tree, "train.steps=5") == "bf16"


def test_a_bf16_run_continues_in_fp32_on_a_cpu_without_it(
    tree: Tree, set_cpu_flags: SetFlags, said: pytest.LogCaptureFixture
) -> None:
    assert train_and_get_precision(tree) == "bf16"
    set_cpu_flags(OTHER_FLAGS)
    for overrides in ([], ["decode.beam=2"]):  # no steps remain
        assert train_and_get_precision(tree, *overrides) == "bf16"
    assert "no native bf16" not in said.text
    assert get_resolved_precision(tree, "train.steps=3", "train.precision=bf16") == "bf16"
    assert "much slower. Set train.precision=fp32" in said.text
    assert train_and_get_precision(tree, "train.steps=3") == "auto"
    assert "so it continues in fp32" in said.text
    set_cpu_flags(NATIVE_FLAGS)
    assert get_resolved_precision(tree, "train.steps=4") == "auto"


def test_plan_forecasts_the_selected_precision(tree: Tree, set_cpu_flags: SetFlags) -> None:
    bf16, fp32 = (raymt.plan(tree, [f"train.precision={name}"]) for name in ("bf16", "fp32"))
    assert raymt.plan(tree) == bf16 != fp32
    set_cpu_flags(OTHER_FLAGS)
    assert raymt.plan(tree) == fp32


@pytest.mark.parametrize(
    ("flags", "precision", "expected"),
    [
        (NATIVE_FLAGS, "auto", "of the exact one."),
        (OTHER_FLAGS, "auto", f"{NOT_APPLICABLE}train.precision=auto selects fp32 here."),
        (OTHER_FLAGS, "bf16", "training will be slow. Set train.precision=fp32."),
    ],
)
def test_doctor_checks_the_selected_precision(
    tree: Tree,
    set_cpu_flags: SetFlags,
    monkeypatch: pytest.MonkeyPatch,
    flags: str,
    precision: str,
    expected: str,
) -> None:
    set_cpu_flags(flags)
    # A child process would read the real flags.
    monkeypatch.setattr(device_checks, "run_apart", lambda probes: [p.run() for p in probes])
    checks = raymt.doctor(tree, [f"train.precision={precision}"])["checks"]
    (check,) = (check for check in checks if check["name"] == "bf16")
    assert check["ok"]
    assert check["detail"].endswith(expected)
