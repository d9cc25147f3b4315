"""The GPU's kernels without a GPU: run by Triton's interpreter, and compiled for named cards."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import toy
from triton_process import needs_triton, run_in_process

from raymt.config.schema import ModelSettings
from raymt.data.batching import pad
from raymt.data.vocabulary import DEFAULT_IDS
from raymt.model.backbones.transformer import Transformer
from raymt.model.paths import agreement
from raymt.model.paths.packed import PackedPath
from raymt.model.paths.sentences import Sentences
from raymt.training.collectives import World
from raymt.training.worker import Worker

pytestmark = needs_triton

CPU = torch.device("cpu")


def gpu_path(dtype=torch.float32, **sizes):
    from raymt.model.kernels.gpu import GpuKernels

    class OnTheCpu(GpuKernels):
        def add_product(self, total, a, b):  # only CUDA multiplies 16-bit matrices into fp32
            super().add_product(total, a.float(), b.float())

    backbone = Transformer(ModelSettings(encoder_layers=1, decoder_layers=2, **sizes))
    return PackedPath(backbone, OnTheCpu(CPU, dtype))


def agree(dtype, sizes, tolerance):
    from raymt.model.kernels import gpu

    gpu._LOSS_BLOCK, gpu.LOGITS_AT_ONCE = 128, 1  # several blocks, and several chunks
    agreement._TOLERANCES[dtype := getattr(torch, dtype)] = tolerance / 10, tolerance
    problem = agreement.compare_paths(gpu_path(dtype, **sizes), 203)
    assert problem is None, problem


@pytest.mark.parametrize(
    ("dtype", "sizes", "tolerance"),
    [
        pytest.param(
            "float32", {"width": 40, "heads": 2, "feed_forward": 136}, 2e-5, marks=pytest.mark.slow
        ),
        pytest.param(
            "float32",
            {"width": 24, "heads": 2, "feed_forward": 8}
            | toy.VARIANTS["post-norm"]
            | toy.VARIANTS["relative"],
            2e-4,
            marks=pytest.mark.slow,
        ),
        # The interpreter cannot multiply bf16, so fp16 stands in for it.
        ("float16", {"width": 128, "heads": 2, "feed_forward": 64, "rotary": True}, 0.05),
    ],
)
def test_the_kernels_give_the_plain_paths_gradients(dtype, sizes, tolerance):
    run_in_process(agree, dtype, sizes, tolerance, interpret=True)


def drop():
    path, random = gpu_path(width=64, heads=1, dropout=0.3), np.random.default_rng(0)
    batches = [pad([[5] * n for n in random.integers(5, 30, 12)]) for _ in range(2)]

    def masks(members):
        padded = [batches[member] for member in members]
        sentences = Sentences(padded, DEFAULT_IDS, "encoder", members, CPU, bucketed=True)
        dropouts = agreement._read_masks(path, sentences, 0.3, 3)
        return [torch.stack(dropout.masks) for dropout in dropouts]

    (first, second), (alone,) = masks([0, 1]), masks([1])
    assert second.equal(alone)
    kept = torch.cat([first, second], 1).float()
    assert abs(kept.mean() - 0.7) < 0.01
    for axis in range(3):  # uses, tokens and columns are independent
        assert abs((kept * kept.roll(1, axis)).mean() - 0.49) < 0.01


def test_a_micro_batch_has_the_same_masks_in_any_pack():
    run_in_process(drop, interpret=True)


def compile_for(card, precision):
    from benchmarks.launches import count_kernels
    from benchmarks.stand_in import StandInDriver, emulate_gpu

    driver = StandInDriver(card)
    with tempfile.TemporaryDirectory() as scratch:
        corpus = toy.write_toy_corpus(Path(scratch))

        def step(accumulate, languages):
            train = {"accumulate": accumulate, "batch_tokens": 4000, "schedule": "sequential"}
            tree = {
                "languages": languages,
                "output": f"{scratch}/run",
                "data": {"train": [f"{corpus}/train.{{lang}}"]},
                "model": {"preset": "base", "recipe": "fast"},
                "train": train | {"precision": precision},
                "cluster": {"kernels": "torch", "pack_tokens": 1 << 16},
            }
            with emulate_gpu(None):
                worker = Worker(toy.plan_of(tree), World(torch.device("meta")))
            return count_kernels(worker, driver)

        eight, compiled = step(8, ["en", "de"]), driver.compiled.copy()
        assert 300 < eight.total() <= step(1, ["fr", "uk"]).total() <= 900
    assert driver.compiled == compiled
    assert driver.launched["backward"] == 18


@pytest.mark.slow
@pytest.mark.parametrize(("card", "precision"), [("H100", "bf16"), ("L4", "bf16"), ("T4", "fp32")])
def test_base_compiles_once_for_all_sizes_and_languages(card, precision):
    run_in_process(compile_for, card, precision)
