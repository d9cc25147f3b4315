"""The checks of one machine's device: driver, bf16, DeepSpeed, kernels, CTranslate2, open files."""

import dataclasses
import logging
import resource
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from raymt.cluster.checks.probes import NOT_APPLICABLE, Check, Probe, run_apart, skipped
from raymt.config.schema import (
    ClusterSettings,
    DataSettings,
    ModelSettings,
    Precision,
    TrainSettings,
)
from raymt.errors import RaymtError
from raymt.inference.export import ctranslate2, open_translator
from raymt.model.device import choose_device, cpu_supports_bf16, usable_gpus
from raymt.model.forward import compute_dtype
from raymt.model.parameters import ParameterSpec
from raymt.training.collectives import World
from raymt.training.fast_path import check_fast_path, get_pool_factory
from raymt.training.optimisers import TorchAdamW, choose_adamw

log = logging.getLogger(__name__)

NAMES = ("driver", "bf16", "deepspeed", "kernels", "ctranslate2", "open_files")
BUILD_SECONDS = 300.0  # for the checks that compile

_WORKER_FILES = 900  # five memory maps for each of 128 open corpora, and the libraries' own
_PEER_FILES = 8  # sockets and shared memory, for each other worker

_DRIVER_CURE = (
    "Check that nvidia-smi works and that torch is built for this GPU, or set cluster.device=cpu."
)
_BF16_CURE = "Set train.precision=fp32."
_DEEPSPEED_CURE = (
    "Install g++ and, for GPUs, a CUDA toolkit of torch's version, or set cluster.kernels=torch."
)
_KERNELS_CURE = (
    "Install a Triton that matches torch, a C compiler and Python's headers, or set "
    "cluster.pack_tokens=0 for the plain path."
)
_EXPORT_CURE = "Reinstall CTranslate2, or translate exports with the device cpu."


def check_device(
    model: ModelSettings,
    train: TrainSettings,
    cluster: ClusterSettings,
    vocabulary: int = DataSettings.vocab_size,
    base_adapter: int = 0,
    cpu_precision: Precision | None = None,
) -> list[Check]:
    """Run the checks in `NAMES` on the device that `cluster.device` gives on this machine.

    This process never touches the GPU. If the driver fails, the rest are checked on the CPU.
    `base_adapter` is the width of the widest adapter that the run's base has. `cpu_precision`
    replaces `train.precision` if the device is a CPU.
    """
    driver = skipped("driver", "cluster.device is cpu")
    if cluster.device != "cpu":
        (driver,) = run_apart(
            [Probe("driver", partial(_check_driver, cluster.device), _DRIVER_CURE)]
        )
    on_gpu = driver.ok and not driver.detail.startswith(NOT_APPLICABLE)
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    if cpu_precision and not on_gpu:
        train = dataclasses.replace(train, precision=cpu_precision)
    building = partial(Probe, seconds=BUILD_SECONDS)
    adapter = max(model.adapter_width, train.adapter_width if train.adapter else 0, base_adapter)
    kernels = partial(_check_kernels, model, vocabulary, adapter, train.precision, device)
    probes = [
        Probe("bf16", partial(_check_bf16, train.precision, device), _BF16_CURE),
        building("deepspeed", partial(_check_deepspeed, train, cluster, device), _DEEPSPEED_CURE),
        building("kernels", kernels, _KERNELS_CURE),
        Probe("ctranslate2", partial(_ctranslate2, device), _EXPORT_CURE),
    ]
    reasons = _reasons_to_skip(model, train, cluster, on_gpu)
    if "deepspeed" not in reasons:
        log.info("Loading DeepSpeed, which takes a minute or two to build the first time")
    checks = [driver, _check_open_files(cluster.workers)]
    checks += [skipped(name, reason) for name, reason in reasons.items()]
    checks += run_apart([probe for probe in probes if probe.name not in reasons])
    return sorted(checks, key=lambda check: NAMES.index(check.name))


def _reasons_to_skip(
    model: ModelSettings, train: TrainSettings, cluster: ClusterSettings, on_gpu: bool
) -> dict[str, str]:
    """Return the checks that do not apply to these settings, each with the reason."""
    auto = cluster.kernels == "auto"
    cases = [
        ("bf16", train.precision == "fp32", "train.precision is fp32"),
        (
            "bf16",
            train.precision == "auto" and not on_gpu,
            "train.precision=auto selects fp32 here",
        ),
        ("deepspeed", cluster.kernels == "torch", "cluster.kernels is torch"),
        ("deepspeed", auto and not on_gpu, "a CPU uses torch's optimiser"),
        ("deepspeed", auto and train.amsgrad, "AMSGrad uses torch's optimiser"),
        ("kernels", model.backbone == "lstm", "the LSTM takes the plain path"),
        ("kernels", cluster.pack_tokens == 0, "cluster.pack_tokens is 0, the plain path"),
        ("ctranslate2", not find_spec("ctranslate2"), "CTranslate2 is not installed"),
        ("ctranslate2", not on_gpu, "no GPU is in use"),
    ]
    return {name: reason for name, holds, reason in cases if holds}


def _check_driver(setting: str) -> str:
    """Check that torch sees a GPU and computes correctly on it. `setting` is `cluster.device`."""
    if not usable_gpus("cuda"):
        if not (torch.version.cuda or torch.version.hip) and any(Path("/dev").glob("nvidia[0-9]*")):
            raise RaymtError(
                f"This machine has an NVIDIA GPU, but torch {torch.__version__} is built for CPUs. "
                "Install a CUDA build of torch, or set cluster.device=cpu."
            )
        if setting == "cuda":
            raise RaymtError(f"torch {torch.__version__} sees no GPU here. {_DRIVER_CURE}")
        return f"{NOT_APPLICABLE}torch {torch.__version__} sees no GPU."
    device = choose_device("cuda")
    if (error := _product_error(device, torch.float32)) > 0.01:
        raise RaymtError(f"A matrix product on the GPU is off by {error:.0%}. {_DRIVER_CURE}")
    return f"torch {torch.__version__} computes on {torch.cuda.get_device_name(device)}."


def _check_bf16(precision: str, device: torch.device) -> str:
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        if precision == "auto":
            return f"{NOT_APPLICABLE}this GPU has no bf16, so it trains in fp32."
        raise RaymtError(f"{torch.cuda.get_device_name(device)} has no bf16. {_BF16_CURE}")
    if not (error := _product_error(device, torch.bfloat16)) < 0.02:
        raise RaymtError(f"A matrix product in bf16 is off by {error:.0%}. {_BF16_CURE}")
    detail = f"A matrix product in bf16 is within {error:.1%} of the exact one."
    if device.type == "cpu" and not cpu_supports_bf16():
        return f"{detail} This CPU has no native bf16, so training will be slow. {_BF16_CURE}"
    return detail


def _product_error(device: torch.device, dtype: torch.dtype) -> float:
    """Return the relative error of a matrix product, against one in fp64 on the CPU."""
    left, right = torch.randn(2, 256, 256, dtype=torch.float64)
    found = left.to(device, dtype) @ right.to(device, dtype)
    exact = left @ right
    return float(((found.cpu() - exact).norm() / exact.norm()).nan_to_num(1.0))


def _check_deepspeed(train: TrainSettings, cluster: ClusterSettings, device: torch.device) -> str:
    """Build DeepSpeed's AdamW, and compare one of its updates with torch's."""
    deepspeed, _ = choose_adamw("deepspeed", train, World(device), cluster.offload != "none")
    layout = {"weight": ParameterSpec((1000,))}
    start, grad = torch.randn(2, 1000, device="cpu" if deepspeed.on_host else device)
    results = []
    for optimiser in (deepspeed, TorchAdamW(train)):
        weights, sizes = start.clone(), optimiser.state_sizes(layout)
        state = {name: weights.new_zeros(size) for name, size in sizes.items()}
        optimiser.update(layout, weights, grad.clone(), state, 0, 0.01)
        results.append(weights)
    if not torch.allclose(results[0], results[1], atol=1e-5):
        raise RaymtError(
            f"{deepspeed.name} disagrees with torch's AdamW. Set cluster.kernels=torch."
        )
    return f"{deepspeed.name} is built, and its update agrees with torch's."


def _check_kernels(
    model: ModelSettings, vocabulary: int, adapter_width: int, precision: str, device: torch.device
) -> str:
    dtype = compute_dtype(precision, choose_device(str(device)))
    arguments = model, vocabulary, device, dtype, adapter_width
    if problem := check_fast_path(*arguments):
        raise RaymtError(f"The fast path cannot be used: {problem.rstrip('.')}. {_KERNELS_CURE}")
    agreement = f"The fast path's loss and gradients agree with the plain path's, on {device.type}."
    if not (create_pool := get_pool_factory(device)):
        return agreement
    if problem := check_fast_path(*arguments, create_pool):
        raise RaymtError(
            f"CUDA graphs cannot be used, because {problem.rstrip('.')}. Training will "
            "launch its kernels eagerly, which is slower. Try a newer driver and torch."
        )
    return f"{agreement} So do those of its CUDA graphs."


def _ctranslate2(device: torch.device) -> str:
    """Translate one token with a one-layer model of constant weights."""
    width, pieces = 8, ["<unk>", "<s>", "</s>"]
    ones = partial(np.ones, dtype=np.float32)
    spec = ctranslate2().specs.TransformerSpec.from_config((1, 1), 1)
    encoder, decoder = spec.encoder.layer[0], spec.decoder.layer[0]
    blocks = [(layer.self_attention, (3, 1)) for layer in (encoder, decoder)]
    for block, widths in (*blocks, (decoder.attention, (1, 2, 1))):
        for linear, times in zip(block.linear, widths, strict=True):
            linear.weight = ones((times * width, width))
    for feed in (encoder.ffn, decoder.ffn):
        feed.linear_0.weight = feed.linear_1.weight = ones((width, width))
    normed = [spec.encoder, spec.decoder, encoder.ffn, decoder.ffn, decoder.attention]
    for block in (*normed, encoder.self_attention, decoder.self_attention):
        block.layer_norm.gamma = block.layer_norm.beta = ones(width)
    for embedding in (spec.encoder.embeddings[0], spec.decoder.embeddings, spec.decoder.projection):
        embedding.weight = ones((len(pieces), width))
    spec.register_source_vocabulary(pieces)
    spec.register_target_vocabulary(pieces)
    spec.validate()
    with tempfile.TemporaryDirectory() as folder:
        spec.save(folder)
        open_translator(Path(folder), device).translate_batch([pieces], max_decoding_length=2)
    return f"CTranslate2 {ctranslate2().__version__} translates on {device.type}."


def _check_open_files(workers: int) -> Check:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = _WORKER_FILES + _PEER_FILES * (workers - 1)
    if limit == resource.RLIM_INFINITY:
        return Check("open_files", True, "There is no limit on open files.")
    found = f"A process may open {limit:,} files, and a worker needs up to {needed:,}."
    cure = " Run `ulimit -n 65536` before raymt or `ray start`, or raise the container's nofile."
    return Check("open_files", limit >= needed, found if limit >= needed else found + cure)
