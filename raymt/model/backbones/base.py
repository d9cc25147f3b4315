"""The interface of a backbone, which is the stack of layers in an encoder and a decoder.

A backbone holds no weights. They are handed to each call, so that they may be shared or generated.
To add one, subclass `Backbone` and list it in `_BACKBONES` in architectures/base.py.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from raymt.config.schema import ModelSettings
from raymt.data.vocabulary import SpecialIds
from raymt.model.dropout import Dropout
from raymt.model.kernels.cpu_matmul import linear
from raymt.model.loss import logits_of
from raymt.model.parameters import EMBEDDING_TENSOR, Layout, Weights

Side = Literal["encoder", "decoder"]
SIDES: tuple[Side, Side] = ("encoder", "decoder")


def cast_module(tensors: Weights, dtype: torch.dtype) -> Weights:
    """Cast a module's linear layers or its embedding, so that many halves can share one copy."""
    cast = dict(tensors)
    for name, weight in tensors.items():
        if weight.dim() == 2 and name == EMBEDDING_TENSOR:
            cast[name] = weight.to(dtype)
        elif weight.dim() == 2 and name.endswith(".weight"):
            bias = name.removesuffix("weight") + "bias"
            cast |= {name: weight.to(dtype), bias: tensors[bias].to(dtype)}
    return cast


@dataclass(frozen=True)
class HalfWeights:
    """The weights of one encoder or decoder, and its special token ids."""

    layers: Weights
    embedding: Tensor  # [vocabulary, width]
    output: Tensor  # [vocabulary, width], a decoder's projection to logits; may be the embedding
    ids: SpecialIds
    output_bias: Tensor | None = None  # [vocabulary]

    def cast(self, dtype: torch.dtype) -> "HalfWeights":
        """Cast layers that were generated. Stored modules are cast once, by `cast_module`."""
        return replace(self, layers=cast_module(self.layers, dtype))

    def embed(self, tokens: Tensor, scaled: bool = True) -> Tensor:
        """Look up tokens' embeddings in fp32. If `scaled`, multiply them by the width's root."""
        scale = math.sqrt(self.embedding.shape[1]) if scaled else 1.0
        return functional.embedding(tokens, self.embedding).float() * scale

    def log_probs(self, outputs: Tensor) -> Tensor:
        """Turn a decoder's outputs [rows, width] into log-probabilities, with no gradient."""
        return logits_of(outputs, self.output, self.output_bias).log_softmax(1, dtype=torch.float32)

    def linear(self, name: str, x: Tensor) -> Tensor:
        return linear(x, self.layers[f"{name}.weight"], self.layers[f"{name}.bias"])

    def norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.layers[f"{name}.weight"], self.layers[f"{name}.bias"]
        return functional.layer_norm(x.float(), weight.shape, weight, bias)


@dataclass
class DecoderCache:
    """What a decoder keeps between positions. A sentence's beams share its `memory`."""

    mask: Tensor  # [sentences, 1, 1, source length], false at padding
    memory: list[Tensor]  # each [sentences, ...]
    past: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # [sentences * beam, ...]
    position: int = 0

    def keep_beams(self, rows: Tensor) -> None:
        """Select and reorder the hypotheses, by their rows."""
        self.past = {
            layer: (a.index_select(0, rows), b.index_select(0, rows))
            for layer, (a, b) in self.past.items()
        }

    def keep_sentences(self, rows: Tensor) -> None:
        """Drop the source side of every sentence that is not in `rows`."""
        self.mask = self.mask.index_select(0, rows)
        self.memory = [tensor.index_select(0, rows) for tensor in self.memory]


class Backbone(ABC):
    """The layers of an encoder and a decoder, as functions of the weights that they are given."""

    source_matrices: str  # ends the names of the decoder's matrices that read the encoder's states

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings

    @abstractmethod
    def layout(self, side: Side) -> Layout:
        """Return the names, shapes and initial distributions of one side's tensors."""

    @abstractmethod
    def activations(self, side: Side) -> int:
        """Estimate how many values a half keeps for each token's backward pass."""

    def operations(self, side: Side, sources: float, targets: float, pieces: int) -> float:
        """Count the floating-point operations of a half's linear layers in one forward pass.

        `sources` and `targets` count tokens, and `pieces` is the size of the target vocabulary.
        """
        on_sources, others = self._matrix_sizes[side]
        if side == "encoder":
            return 2 * sources * others
        return 2 * (sources * on_sources + targets * (others + pieces * self.settings.width))

    @cached_property
    def _matrix_sizes(self) -> dict[Side, list[int]]:
        """For each side, the size of its `source_matrices` and that of its other matrices."""
        sizes = {side: [0, 0] for side in SIDES}
        for side in SIDES:
            for name, spec in self.layout(side).items():
                if len(spec.shape) == 2:
                    sizes[side][not name.endswith(self.source_matrices)] += spec.size
        return sizes

    @abstractmethod
    def layers(
        self, half: HalfWeights, tokens: Tensor, mask: Tensor, drop: Dropout
    ) -> Iterator[Tensor]:
        """Encode tokens [sentences, length], and yield each layer's output.

        `mask` is false at padding. The last output is the states [sentences, length, width].
        """

    @abstractmethod
    def start(self, half: HalfWeights, states: Tensor, mask: Tensor) -> DecoderCache:
        """Return a fresh decoder cache for the encoder's states and their padding mask."""

    @abstractmethod
    def decode(
        self, half: HalfWeights, tokens: Tensor, cache: DecoderCache, drop: Dropout
    ) -> Tensor:
        """Decode tokens [sentences * beam, length] into outputs [sentences * beam, length, width].

        It extends the cache. Training gives every position at once to a fresh cache, and a search
        gives one at a time.
        """
