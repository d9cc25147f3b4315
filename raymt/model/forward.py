"""The forward pass of an encoder and a decoder on padded tokens, for training and translating."""

from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from raymt.data.vocabulary import DEFAULT_IDS
from raymt.model.backbones.base import Backbone, HalfWeights
from raymt.model.dropout import NO_DROPOUT, Dropout


def native_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 for a GPU that computes in it, and otherwise fp32."""
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if native else torch.float32


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype of matrix products for `train.precision`: `auto` is bf16 if a GPU has it."""
    if precision == "auto":
        return native_dtype(device)
    return torch.bfloat16 if precision == "bf16" else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[None]:
    """Run matrix multiplications in `dtype`, whatever a caller's own autocast says."""
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def encode(
    backbone: Backbone, encoder: HalfWeights, source: Tensor, drop: Dropout = NO_DROPOUT
) -> Tensor:
    """Encode a padded source [sentences, length] into states [sentences, length, width]."""
    return deque(encoder_layers(backbone, encoder, source, drop), maxlen=1).pop()


def encoder_layers(
    backbone: Backbone, encoder: HalfWeights, source: Tensor, drop: Dropout = NO_DROPOUT
) -> Iterator[Tensor]:
    """Yield each encoder layer's output. The last is what `encode` returns."""
    ids = encoder.ids
    inputs = source.masked_fill(source == ids.eos_id, ids.source_eos_id)
    return backbone.layers(encoder, inputs, source != ids.pad_id, drop)


def decode(
    backbone: Backbone,
    decoder: HalfWeights,
    states: Tensor,
    source_mask: Tensor,
    target: Tensor,
    drop: Dropout = NO_DROPOUT,
) -> Tensor:
    """Decode a padded target [sentences, length] with teacher forcing.

    Return outputs [sentences * length, width], each of which has seen the target up to the token
    before it. `source_mask` is [sentences, source length], and false at padding.
    """
    start = torch.full_like(target[:, :1], decoder.ids.decoder_bos_id)
    inputs = torch.cat([start, target[:, :-1]], 1)
    cache = backbone.start(decoder, states, source_mask)
    return backbone.decode(decoder, inputs, cache, drop).flatten(0, 1)


def mean_state(states: Tensor, tokens: Tensor, pad_id: int = DEFAULT_IDS.pad_id) -> Tensor:
    """Return each sentence's mean state [sentences, width], leaving out the padding."""
    mask = (tokens != pad_id)[:, :, None]
    return (states.float() * mask).sum(1) / mask.sum(1)
