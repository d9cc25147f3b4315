"""Check on a small batch that the packed path gives the plain path's loss and gradients."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from raymt.data.batching import pad
from raymt.data.token_store import Ints
from raymt.data.vocabulary import DEFAULT_IDS, FIRST_TAG
from raymt.model.adapters import adapter_layout
from raymt.model.backbones.base import SIDES, Backbone, Side
from raymt.model.dropout import Dropout
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.parameters import Layout, draw, embedding_layout, output_bias_layout, unflatten
from raymt.model.paths.packed import PackedPath
from raymt.model.paths.plain import PlainPath, TrainingPath
from raymt.model.paths.sentences import Sentences
from raymt.model.paths.weights import FlatHalf, FlatWeights, Parameter

# Two micro-batches: the lengths of each source and target. Some cross a kernel's block.
_LENGTHS = {"encoder": ([5, 9, 0, 14], [70, 33]), "decoder": ([7, 1, 11, 14], [66, 40])}
# The most that a loss and a gradient may differ from the plain path's in fp32, as a share of it.
# Rounding can switch a ReLU on or off, so gradients need more room than the type itself would.
_TOLERANCES = {torch.float32: (1e-3, 0.03), torch.bfloat16: (0.01, 0.15)}
_NARROW = 64  # below this width, fewer values average the rounding out


@fastest_matmul()
def compare_paths(
    packed: PackedPath, pieces: int, adapter_width: int = 0, is_replayed: bool = False
) -> str | None:
    """Return how the packed path differs from the plain one, or None if they agree.

    Both run a small random batch with the same dropout masks, in a vocabulary of size `pieces`.
    With an `adapter_width`, an adapter follows each half's first layer. If `packed` `is_replayed`,
    it first captures its graphs with other weights, text, seeds, vocabulary size and loss scale.
    """
    backbone, device = packed.backbone, packed.device
    random, rate = np.random.default_rng(0), backbone.settings.dropout

    def draw_batches(side: Side, vocabulary: int) -> list[Ints]:
        return [
            pad([random.integers(FIRST_TAG, vocabulary, length).tolist() for length in lengths])
            for lengths in _LENGTHS[side]
        ]

    def pack(batches: Sequence[Ints], side: Side, bucketed: bool) -> Sentences:
        seeds = random.integers(1 << 32, size=len(batches)).tolist()
        return Sentences(batches, DEFAULT_IDS, side, seeds, device, bucketed)

    def draw_half(side: Side, vocabulary: int) -> FlatHalf:
        seed = int(random.integers(1 << 32))
        return _random_half(backbone, side, vocabulary, adapter_width, device, seed)

    if is_replayed:
        halves = [draw_half(side, pieces - 1) for side in SIDES]
        texts = [pack(draw_batches(side, pieces - 1)[::-1], side, True) for side in SIDES]
        _forward_backward(packed, halves, texts, [t.create_dropouts(rate) for t in texts], 1.0)

    batches = [draw_batches(side, pieces) for side in SIDES]
    texts = [pack(*pair, packed.bucketed) for pair in zip(batches, SIDES, strict=True)]
    source, target = texts
    scale = 1 / target.count
    depths = backbone.settings.encoder_layers, backbone.settings.decoder_layers
    dropouts = [
        _read_masks(packed, source, rate, 1 + 2 * depths[0] + bool(adapter_width)),
        _read_masks(packed, target, rate, 1 + 3 * depths[1] + bool(adapter_width)),
    ]
    kept = torch.cat(
        [mask.flatten() for side in dropouts for dropout in side for mask in dropout.masks]
    )
    dropped = 1 - kept.float().mean().item()
    if abs(dropped - rate) > 3 / math.sqrt(len(kept)):
        return f"its dropout has a rate of {dropped:.3f}, and not {rate:g}"

    fast = [draw_half(side, pieces) for side in SIDES]
    slow = [_with_new_buffers(half) for half in fast]
    found = _forward_backward(packed, fast, texts, [t.create_dropouts(rate) for t in texts], scale)
    plain = PlainPath(backbone, device, torch.float32)
    expected = 0.0
    for one_source, one_target, *masks in zip(*batches, *dropouts, strict=True):
        texts = [pack([one_source], "encoder", False), pack([one_target], "decoder", False)]
        expected += _forward_backward(plain, slow, texts, [[dropout] for dropout in masks], scale)

    loss_tolerance, tolerance = _TOLERANCES.get(packed.dtype, _TOLERANCES[torch.bfloat16])
    if backbone.settings.width < _NARROW and packed.dtype == torch.bfloat16:
        tolerance *= 2
    if not abs(found - expected) <= loss_tolerance * expected:
        return f"its loss is {found:.6g}, where the plain path's is {expected:.6g}"
    for side, ours, theirs in zip(SIDES, map(_grads, fast), map(_grads, slow), strict=True):
        for name, grad in theirs.items():
            error = ((ours[name] - grad).norm() / grad.norm().clamp_min(1e-6)).item()
            if not error <= tolerance:
                return f"its gradient of the {side}'s {name} is off by {error:.0%}"
    return None


def _forward_backward(
    path: TrainingPath,
    halves: Sequence[FlatHalf],
    texts: Sequence[Sentences],
    dropouts: Sequence[Sequence[Dropout]],
    scale: float,
) -> float:
    """Run both halves forward and backward, fill their gradient buffers and return the loss."""
    (encoder, decoder), (source, target) = halves, texts
    states, encoder_backward = path.encode(encoder, source, dropouts[0])
    loss, backward = path.decode(decoder, states, source, target, dropouts[1], True, 0.1, scale)
    states_grad = backward()
    assert states_grad is not None
    encoder_backward(states_grad)
    return loss.item()


class _FixedDropout(Dropout):
    """Gives the plain path the masks that the packed one used for a micro-batch."""

    def __init__(self, rate: float, masks: Sequence[Tensor], padding: Tensor) -> None:
        super().__init__(rate)
        self.masks, self._places, self._unused = masks, ~padding.flatten(), iter(masks)

    def __call__(self, x: Tensor) -> Tensor:
        factors = torch.ones_like(x)
        factors[self._places] = next(self._unused) / (1 - self.rate)
        return x * factors

    def onto(self, residual: Tensor, x: Tensor) -> Tensor:
        return residual + self(x)


def _read_masks(
    packed: PackedPath, sentences: Sentences, rate: float, uses: int
) -> list[_FixedDropout]:
    """Read the kernels' masks, by having them drop from a matrix of ones."""
    kernels, width = packed.kernels, packed.backbone.settings.width
    zeros = torch.zeros(sentences.rows, width, device=packed.device)
    nothing = Parameter(zeros[0], zeros[0], None)
    masks = kernels.masks(sentences.create_dropouts(rate), sentences, width)
    counts = [int(mask.sum()) for mask in sentences.masks]
    kept = []
    for _ in range(uses):
        branch = torch.ones_like(zeros, dtype=packed.dtype), nothing, next(masks)
        total = kernels.add_norm(zeros, branch, nothing, nothing, 1e-5)[0]
        kept.append((total[: sentences.count] != 0).split(counts))
    return [
        _FixedDropout(rate, own, torch.from_numpy(~mask).to(packed.device))
        for own, mask in zip(zip(*kept, strict=True), sentences.masks, strict=True)
    ]


def _random_half(
    backbone: Backbone, side: Side, pieces: int, adapter_width: int, device: torch.device, seed: int
) -> FlatHalf:
    """Draw a half with random biases and norms too, since zeros and ones would hide mistakes."""

    def weights(layout: Layout) -> FlatWeights:
        varied = {name: dataclasses.replace(s, std=s.std or 0.1) for name, s in layout.items()}
        values = draw(varied, seed).to(device)
        return FlatWeights(layout, values, torch.zeros_like(values))

    width, layouts = backbone.settings.width, [backbone.layout(side)]
    if adapter_width:
        layouts.append(adapter_layout("adapter", [0], backbone.settings, adapter_width))
    embedding = weights(embedding_layout(pieces, width))
    has_bias = backbone.settings.output_bias and side == "decoder"
    bias = weights(output_bias_layout(pieces)) if has_bias else None
    return FlatHalf(tuple(map(weights, layouts)), embedding, embedding, bias)


def _with_new_buffers(half: FlatHalf) -> FlatHalf:
    def renewed(part: FlatWeights) -> FlatWeights:
        return FlatWeights(part.layout, part.values, torch.zeros_like(part.values))

    embedding, bias = renewed(half.embedding), half.output_bias and renewed(half.output_bias)
    return FlatHalf(tuple(map(renewed, half.layers)), embedding, embedding, bias)


def _grads(half: FlatHalf) -> dict[str, Tensor]:
    parts = *half.layers, half.embedding
    bias = half.output_bias.grad if half.output_bias else None
    return {
        k: v for p in parts if p.grad is not None for k, v in unflatten(p.grad, p.layout).items()
    } | ({} if bias is None else {"output bias": bias})
