"""Choose how many tokens a pack may hold, from the memory that there is for activations."""

import os

from raymt.model.backbones.base import SIDES
from raymt.model.backbones.transformer import Transformer
from raymt.planning.placement import LARGEST_WAVE, WAVES_IN_FLIGHT
from raymt.planning.plan import TrainPlan

# In tokens. Larger packs are no faster.
_LARGEST_PACK = {"cpu": 1 << 13, "cuda": 1 << 16}
_CPU_SHARE = 1 / 8  # of the machine's memory, which other workers use too


def expected_pack_tokens(plan: TrainPlan, value_bytes: int, on_gpus: bool) -> int:
    """Return the pack limit that a new run would get, or 0 if its backbone is never packed.

    A GPU is assumed to have room for the largest pack, since `raymt plan` may not see one.
    """
    backbone, asked = plan.architecture.backbone, plan.cluster.pack_tokens
    if not isinstance(backbone, Transformer):
        return 0
    if asked != "auto":
        return asked
    if on_gpus:
        return _LARGEST_PACK["cuda"]
    return pack_limit(backbone, value_bytes, cpu_room(), "cpu")


def pack_limit(backbone: Transformer, value_bytes: int, room: float, kind: str) -> int:
    """Return the largest power of two of tokens whose activations fit in `room` bytes.

    A worker may hold several encoders' activations while it runs a decoder. `kind` is the device's
    type, `cpu` or `cuda`.
    """
    encoder, decoder = map(backbone.activations, SIDES)
    values_per_token = LARGEST_WAVE * WAVES_IN_FLIGHT * encoder + decoder
    tokens = max(1, int(room / value_bytes / values_per_token))
    power_of_two = 1 << (tokens.bit_length() - 1)
    return min(_LARGEST_PACK[kind], power_of_two)


def cpu_room() -> float:
    """Return the bytes that a CPU worker may use for activations.

    This must not depend on the number of workers. If it did, so would the packs, and with them the
    rounding of the gradients.
    """
    return _CPU_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
