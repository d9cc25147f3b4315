"""The Transformer's ways to tell positions: sinusoids, rotary angles and T5's relative bias."""

import math
from functools import cache

import torch
from torch import Tensor

from raymt.config.schema import ModelSettings

POSITION_BIAS = "position_bias"  # the name of a half's table [buckets, heads], for all its layers


@cache  # never evicted, since CUDA graphs hold the tables' addresses
def sinusoids(length: int, width: int, device: torch.device, kind: str = "sinusoidal") -> Tensor:
    """Return position encodings [length, width]: sines, then cosines, from position 0.

    The `fairseq` kind counts from 2, and its last rate is exactly 1/10,000. `relative` gives zeros.
    """
    if kind == "relative":
        return torch.zeros(length, width, device=device)
    first, span = (2, width - 2) if kind == "fairseq" else (0, width)
    rates = 10_000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / span)
    angles = torch.arange(first, first + length)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1).float().to(device)


def position_table(
    length: int, width: int, device: torch.device, kind: str = "sinusoidal"
) -> Tensor:
    """Return the sinusoids of at least `length` positions, from a few cached sizes."""
    return sinusoids(round_table_length(length), width, device, kind)


def round_table_length(length: int) -> int:
    """Return the number of rows, always more than `length`, that `position_table` gives."""
    return max(512, 1 << length.bit_length())


def rotated(x: Tensor, start: int) -> Tensor:
    """Apply rotary positions to [rows, heads, length, size], whose first position is `start`.

    Value i of a head turns together with value i + size / 2 (Su et al. 2021).
    """
    stop = start + x.shape[2]
    sin, cos = position_table(stop, x.shape[3], x.device)[start:stop].chunk(2, 1)
    left, right = x.chunk(2, 3)
    return torch.cat([left * cos - right * sin, right * cos + left * sin], 3).to(x.dtype)


def relative_bias(
    settings: ModelSettings, table: Tensor, start: int, stop: int, causal: bool
) -> Tensor:
    """Return self-attention's bias [1, heads, queries, keys], which also hides a decoder's future.

    The queries have the positions from `start` up to `stop`, and the keys all those before `stop`.
    """
    positions = torch.arange(stop, device=table.device)
    ahead = positions - positions[start:, None]
    buckets = assign_buckets(ahead, len(table), settings.position_distance, causal)
    bias = table[buckets].permute(2, 0, 1)[None]
    return bias.masked_fill(ahead > 0, -math.inf) if causal else bias


def assign_buckets(ahead: Tensor, bucket_count: int, max_distance: int, causal: bool) -> Tensor:
    """Return the relative position bucket for each key position less query position in `ahead`.

    Near distances have a bucket each, and far ones share buckets on a logarithmic scale (Raffel et
    al. 2020), up to `max_distance`. An encoder has half of the buckets for keys on each side.
    """
    count = bucket_count if causal else bucket_count // 2
    exact, distance = count // 2, ahead.abs()
    scale = (distance.clamp_min(1) / exact).log() / math.log(max_distance / exact)
    far = (exact + (scale * (count - exact)).long()).clamp_max(count - 1)
    buckets = torch.where(distance < exact, distance, far)
    return buckets if causal else buckets + count * (ahead > 0)
