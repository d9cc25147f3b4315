"""The interface between a training step and the model, and its plain implementation.

The plain path runs one padded micro-batch at a time under autograd. It serves every backbone, and
is the reference for the packed path in packed.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from raymt.data.vocabulary import SpecialIds
from raymt.model.backbones.base import Backbone, HalfWeights
from raymt.model.device import count_allocated_bytes
from raymt.model.dropout import Dropout
from raymt.model.forward import autocast, decode, encode, mean_state
from raymt.model.loss import smoothed_loss_gradient
from raymt.model.parameters import EMBEDDING_TENSOR
from raymt.model.paths.sentences import Sentences, to_device
from raymt.model.paths.weights import FlatHalf

# These add the weights' gradients to their buffers.
EncoderBackward = Callable[[Tensor], None]  # takes the states' gradient
DecoderBackward = Callable[[], Tensor | None]  # returns the states' gradient, if it was asked for


class TrainingPath(ABC):
    """Runs a pack forward and backward. `dropouts` has one entry for each micro-batch."""

    name: str
    bucketed = False  # whether its `Sentences` need filler rows
    capture_error: str | None = None  # why it no longer replays CUDA graphs, if it once did

    def __init__(self, backbone: Backbone, device: torch.device, dtype: torch.dtype) -> None:
        self.backbone, self.device, self.dtype = backbone, device, dtype

    def count_allocated_bytes(self) -> int:
        """Return a byte count that a forward pass raises by the size of its activations."""
        return count_allocated_bytes(self.device)

    def prepare(self, half: FlatHalf, decoding: bool) -> None:  # noqa: B027
        """Cast the weights that a half's packs share, so that they do not count as activations."""

    @abstractmethod
    def states_shape(self, source: Sentences) -> tuple[int, ...]:
        """Return the shape of the encoder's states, which the receiving worker has to know."""

    @abstractmethod
    def encode(
        self, half: FlatHalf, source: Sentences, dropouts: Sequence[Dropout]
    ) -> tuple[Tensor, EncoderBackward]:
        """Return the encoder's states, and the function for its backward pass."""

    @abstractmethod
    def decode(
        self,
        half: FlatHalf,
        states: Tensor,
        source: Sentences,
        target: Sentences,
        dropouts: Sequence[Dropout],
        states_need_grad: bool,
        smoothing: float,
        scale: float,
    ) -> tuple[Tensor, DecoderBackward]:
        """Return the summed negative log-likelihood, and the function for the backward pass.

        Its gradients are those of `scale` times the loss with the label smoothing `smoothing`.
        """

    @abstractmethod
    def sentence_means(self, states: Tensor, source: Sentences) -> Tensor:
        """Return the mean of each sentence's states, as [sentences, width] in fp32."""


class PlainPath(TrainingPath):
    """Runs one padded micro-batch under autograd."""

    name = "plain"

    def states_shape(self, source: Sentences) -> tuple[int, ...]:
        return *source.padded[0].shape, self.backbone.settings.width

    def encode(
        self, half: FlatHalf, source: Sentences, dropouts: Sequence[Dropout]
    ) -> tuple[Tensor, EncoderBackward]:
        with autocast(self.device, self.dtype):
            states = encode(self.backbone, _weights(half, source.ids), _padded(source), *dropouts)
        states = states.to(self.dtype).contiguous()
        return states.detach(), states.backward

    def decode(
        self,
        half: FlatHalf,
        states: Tensor,
        source: Sentences,
        target: Sentences,
        dropouts: Sequence[Dropout],
        states_need_grad: bool,
        smoothing: float,
        scale: float,
    ) -> tuple[Tensor, DecoderBackward]:
        states = states.detach().requires_grad_(states_need_grad)
        source_mask, labels = _padded(source) != source.ids.pad_id, _padded(target)
        weights, bias = _weights(half, target.ids), half.output_bias
        with autocast(self.device, self.dtype):
            outputs = decode(self.backbone, weights, states, source_mask, labels, *dropouts)
            loss, grad = smoothed_loss_gradient(
                *(outputs.detach(), weights.output, weights.output.grad, labels.flatten()),
                *(target.ids.pad_id, smoothing, scale),
                *((bias.values, bias.grad) if bias else ()),
            )

        def backward() -> Tensor | None:
            if outputs.requires_grad:  # it does not if only the output layer is trained
                outputs.backward(grad)
            return None if states.grad is None else states.grad.contiguous()

        return loss, backward

    def sentence_means(self, states: Tensor, source: Sentences) -> Tensor:
        return mean_state(states, _padded(source), source.ids.pad_id)


def _weights(half: FlatHalf, ids: SpecialIds) -> HalfWeights:
    embedding, output = (part.leaves[EMBEDDING_TENSOR] for part in (half.embedding, half.output))
    return HalfWeights(half.leaves, embedding, output, ids)


def _padded(sentences: Sentences) -> Tensor:
    (tokens,) = sentences.padded
    return to_device(tokens, sentences.device)
