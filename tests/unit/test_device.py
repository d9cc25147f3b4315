"""Choosing a device with an old driver, counting cores under a quota, and tuning an old glibc."""

import ctypes
import logging
import os
import platform
import resource
from types import SimpleNamespace
from unittest import mock

import pytest
import ranks
import torch
import toy

import raymt
from raymt import RaymtError
from raymt.messages import warn_once
from raymt.model import device

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12040). Please update it."


@pytest.fixture
def old_driver(monkeypatch):
    """A CUDA build of torch as it answers on such a machine: NVML counts, and the runtime fails."""
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(TOO_OLD)))
    warn_once.cache_clear()


def test_an_old_driver_is_named_when_a_gpu_is_asked_for(old_driver, trained, corpus, tmp_path):
    message = r"driver on your system is too old \(found version 12040\)\. .*580 or later"
    with pytest.raises(RaymtError, match=message):
        raymt.Translator(trained, device="cuda")
    for workers in (1, 2):
        cluster = {"device": "cuda", "workers": workers}
        with pytest.raises(RaymtError, match=message):
            raymt.train(toy.brief(corpus, tmp_path / "run", cluster=cluster))


def test_auto_warns_of_an_old_driver_once_and_takes_the_cpu(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("raymt"), "propagate", True)
    assert [device.choose_device("auto").type, device.usable_gpus("auto")] == ["cpu", 0]
    (warning,) = caplog.messages
    assert "too old" in warning
    assert warning.endswith("Using the CPU.")


V1 = "cpu/{}cpu.cfs_quota_us", "cpu/{}cpu.cfs_period_us"


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/job", {"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/a", {V1[0].format(""): "150000"}, 3),
        ("2:cpu:/job\n0::/", {V1[0].format("job/"): "300000", V1[0].format(""): "-1"}, 6),
        ("2:cpu:/", {V1[0].format(""): "-1"}, 64),
    ],
)
def test_cores_keep_to_the_cgroups_quota(tmp_path, monkeypatch, own, files, expected):
    periods = {V1[1].format(folder): "50000" for folder in ("", "job/")}
    for name, text in {"own": own, **periods, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(device, "_CGROUPS", tmp_path)
    monkeypatch.setattr(device, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert device.cores() == expected

    # Translating and scoring take torch's own count, which is the machine's.
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", lowered := mock.Mock())
    device.choose_device("cpu")
    assert lowered.call_args == (mock.call(expected) if expected < 64 else None)


def faults_under_an_old_glibc(world):
    """Count the page faults of a 64 MiB block that is used again, if kept and then if not."""
    libc, size = ctypes.CDLL(None), 64 << 20
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    libc.prctl(41, 1, 0, 0, 0)  # no huge pages, so that a fault is 4 KiB

    def mallopt(option, value):
        return 0 if option == -3 and value > 32 << 20 else libc.mallopt(option, value)

    def faults(size):
        for _ in range(2):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            ctypes.memset(block := libc.malloc(size), 1, size)
            libc.free(block)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with mock.patch.object(ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=mallopt)):
        device.keep_freed_memory()
        kept = faults(size)
        device.keep_freed_memory(1 << 22)
        return kept, faults(2 * size)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_kept_where_glibc_refuses_the_threshold():
    ((kept, returned),) = ranks.on_ranks(1, faults_under_an_old_glibc)
    assert kept < 100
    assert returned > 1000
