"""Resolve `train.precision: auto` for CPU workers on this machine.

The result replaces `auto` in the run's config, so it is stored with the other settings. A run that
still has `auto` is resolved by each worker: bf16 on a GPU that supports it, and otherwise fp32.
"""

import dataclasses
import logging
from contextlib import suppress

import torch

from raymt.cluster.checks.preflight import is_local
from raymt.config.schema import Config, Precision
from raymt.errors import RaymtError
from raymt.model.device import cpu_supports_bf16
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import RunConfig
from raymt.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

_MIN_BF16_WIDTH = 128  # the smallest model.width at which bf16 was measured to be faster


def resolve_precision(run: RunConfig) -> RunConfig:
    """Return the run with the precision that local CPU workers use. Other runs are unchanged."""
    cluster, train = run.config.cluster, run.config.train
    if not is_local(cluster) or cluster.uses_gpus(torch.cuda.is_available()):
        return run
    precision = choose_cpu_precision(run)
    if precision == train.precision:
        if precision == "bf16" and not cpu_supports_bf16() and _has_remaining_steps(run):
            log.warning(
                "train.precision is bf16, but this CPU has no native bf16, so training will be "
                "much slower. Set train.precision=fp32."
            )
        return run
    if precision == "bf16":
        log.info("This CPU has native bf16, so train.precision=auto selects bf16.")
    else:
        log.warning(
            "The run was saved with train.precision=bf16, but this CPU has no native bf16, so it "
            "continues in fp32. To switch back on another machine, set train.precision=bf16."
        )
    config = dataclasses.replace(run.config, train=dataclasses.replace(train, precision=precision))
    return dataclasses.replace(run, config=config)


def choose_cpu_precision(run: RunConfig) -> Precision:
    """Return the run's `train.precision` for workers on this machine's CPU.

    An explicit precision is kept. A new run gets bf16 where that is faster. A resumed run keeps its
    stored precision, unless that is bf16 and this CPU would have to emulate it.
    """
    precision = run.config.train.precision
    if run.inherits_precision:
        is_emulated = precision == "bf16" and not cpu_supports_bf16()
        # Unlike fp32, `auto` still gives bf16 if the run later moves to a GPU.
        return "auto" if is_emulated and _has_remaining_steps(run) else precision
    if precision == "auto" and _benefits_from_bf16(run.config) and cpu_supports_bf16():
        return "bf16"
    return precision


def _benefits_from_bf16(config: Config) -> bool:
    """Return whether the model trains on the packed path, and is wide enough to gain from bf16."""
    return (
        config.model.backbone == "transformer"
        and config.cluster.pack_tokens != 0
        and config.model.width >= _MIN_BF16_WIDTH
    )


def _has_remaining_steps(run: RunConfig) -> bool:
    """Return whether the command will train, so that a finished run keeps its stored precision."""
    with suppress(RaymtError):  # the caller reports a run that cannot be resumed
        if Resumption(run).looks_finished():
            return False
    return max(RunFolder(run.folder).saved_steps(), default=0) < run.config.train.steps
