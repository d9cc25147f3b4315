"""The packed path: the Transformer over [tokens, width] rows, with no padding and no autograd.

It computes what transformer.py does. Each operation returns its result and a function for its
backward pass, which adds the weights' gradients straight to their fp32 buffers. Autograd would
cost the host more time than launching the kernels does.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from raymt.model.adapters import adapters_after
from raymt.model.backbones.base import Backbone
from raymt.model.backbones.blocks import activated
from raymt.model.backbones.positions import POSITION_BIAS, position_table
from raymt.model.dropout import Dropout
from raymt.model.kernels.interface import Attention, Backward, Kernels, NormBackward
from raymt.model.parameters import EMBEDDING_TENSOR
from raymt.model.paths.plain import DecoderBackward, EncoderBackward, TrainingPath
from raymt.model.paths.sentences import PackedRows, Sentences, to_device
from raymt.model.paths.weights import FlatHalf, Parameter

# An attention or feed-forward block. It takes its name and its normed input, and returns its
# output before the last linear layer's bias.
Block = Callable[[str, Tensor], tuple[Tensor, Backward]]


class PackedPath(TrainingPath):
    """Runs all the micro-batches of a pack at once, through one device's kernels."""

    name = "packed"

    def __init__(self, backbone: Backbone, kernels: Kernels[Any, Any]) -> None:
        super().__init__(backbone, kernels.device, kernels.dtype)
        self.kernels, self.bucketed = kernels, kernels.bucketed

    def prepare(self, half: FlatHalf, decoding: bool) -> None:
        half.parameters(self.dtype)
        if decoding:
            half.output.parameters(self.dtype)

    def states_shape(self, source: Sentences) -> tuple[int, ...]:
        return source.rows, self.backbone.settings.width

    def encode(
        self, half: FlatHalf, source: PackedRows, dropouts: Sequence[Dropout]
    ) -> tuple[Tensor, EncoderBackward]:
        stack = _Stack(self, half, source, dropouts, causal=False)
        blocks: dict[str, Block] = {"self": stack.self_attention, "feed": stack.feed_forward}
        return stack.run(blocks, self.backbone.settings.encoder_layers)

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
        outputs, backward = self.run_decoder_layers(
            half, states, source, target, dropouts, states_need_grad
        )
        projection, bias = get_output_layer(half, self.dtype)
        loss, grad = self.kernels.loss(outputs, projection, target, smoothing, scale, bias)
        return loss, lambda: backward(grad)

    def run_decoder_layers(
        self,
        half: FlatHalf,
        states: Tensor,
        source: PackedRows,
        target: PackedRows,
        dropouts: Sequence[Dropout],
        states_need_grad: bool,
    ) -> tuple[Tensor, Callable[[Tensor], Tensor | None]]:
        """Return the outputs [rows, width], and a function from their gradient to the states'."""
        stack = _Stack(self, half, target, dropouts, causal=True)
        states_grad = torch.zeros_like(states, dtype=torch.float32) if states_need_grad else None
        blocks: dict[str, Block] = {
            "self": stack.self_attention,
            "cross": lambda name, x: stack.cross_attention(name, x, source, states, states_grad),
            "feed": stack.feed_forward,
        }
        outputs, stack_backward = stack.run(blocks, self.backbone.settings.decoder_layers)

        def backward(grad: Tensor) -> Tensor | None:
            stack_backward(grad)
            return None if states_grad is None else states_grad.to(self.dtype)

        return outputs, backward

    def sentence_means(self, states: Tensor, source: Sentences) -> Tensor:
        sums = torch.zeros(len(source.lengths) + 1, states.shape[1], device=self.device)
        sums = sums.index_add(0, source.indices.sentence_ids, states.float())[
            :-1
        ]  # less the filler rows
        return sums / to_device(source.lengths, self.device)[:, None]


def get_output_layer(half: FlatHalf, dtype: torch.dtype) -> tuple[Parameter, Parameter | None]:
    """Return a decoder's output projection, and its bias if it has one."""
    module = half.output_bias
    bias = module.parameters(torch.float32)[EMBEDDING_TENSOR] if module else None
    return half.output.parameters(dtype)[EMBEDDING_TENSOR], bias


class _Stack:
    """One forward and backward pass through an encoder's or a decoder's layers."""

    def __init__(
        self,
        path: PackedPath,
        half: FlatHalf,
        sentences: PackedRows,
        dropouts: Sequence[Dropout],
        causal: bool,
    ) -> None:
        self._kernels, self._settings = path.kernels, path.backbone.settings
        self._layers = half.parameters(path.dtype)
        self._embedding = half.embedding.parameters(torch.float32)[EMBEDDING_TENSOR]
        self._sentences = sentences
        self._masks = path.kernels.masks(dropouts, sentences, self._settings.width)
        angles = self._rotary_angles() if self._settings.rotary else None
        position_bias = self._layers.get(POSITION_BIAS)
        self._self_attention = Attention(
            self._settings, sentences, sentences, causal, angles, position_bias
        )

    def run(self, blocks: dict[str, Block], depth: int) -> tuple[Tensor, EncoderBackward]:
        """Embed the tokens and run `depth` layers of `blocks`. Return the output and its backward.

        A block's last bias, its dropout and its residual sum are fused with the norm that follows.
        """
        kernels, layers, sentences = self._kernels, self._layers, self._sentences
        settings, longest = self._settings, sentences.max_length
        sinusoids = position_table(longest, settings.width, kernels.device, settings.positions)
        scale = math.sqrt(settings.width) if settings.scale_embeddings else 1.0
        residual, embed_backward = kernels.embed(
            self._embedding, sinusoids, sentences, next(self._masks), scale
        )
        first_backward = None
        if settings.norm_placement == "pre":
            residual, x, first_backward = self._add_norm(residual, None, "0.self_norm")
        else:
            x = residual.to(kernels.dtype)
        tape = []
        for name, block, norm, is_post in self._steps(blocks, depth):
            x, block_backward = block(name, x)
            branch = x, layers[f"{name}_out.bias"], next(self._masks)
            residual, x, norm_backward = self._add_norm(residual, branch, norm)
            residual = x.float() if is_post else residual
            tape.append((block_backward, norm_backward, is_post))

        def backward(grad: Tensor) -> None:
            residual_grad = None
            while tape:  # each block's activations are freed as soon as it is done
                block_backward, norm_backward, is_post = tape.pop()
                if is_post and residual_grad is not None:  # the norm's output was the residual too
                    grad, residual_grad = (residual_grad + grad).to(grad.dtype), None
                residual_grad, grad = norm_backward(grad, residual_grad)
                grad = block_backward(grad)
            assert residual_grad is not None
            if first_backward:
                embed_backward(first_backward(grad, residual_grad)[0])
            else:
                embed_backward(residual_grad + grad)

        return x, backward

    def _steps(self, blocks: dict[str, Block], depth: int) -> list[tuple[str, Block, str, bool]]:
        """Return each block with its name, the norm after it, and whether that is a post-norm.

        A post-norm's output replaces the residual, and a pre-norm's is only the next block's input.
        """
        post, steps = self._settings.norm_placement == "post", []
        for i in range(depth):
            adapters = adapters_after(i, self._layers)
            own = {f"{i}.{kind}": block for kind, block in blocks.items()}
            own |= dict.fromkeys(adapters, self.feed_forward)
            following = [*list(own)[1:], f"{i + 1}.self" if i + 1 < depth else ""]
            for (name, block), after in zip(own.items(), following, strict=True):
                if post and after not in adapters:
                    closed = f"{i}.feed" if name in adapters else name
                    steps.append((name, block, f"{closed}_norm", True))
                else:
                    steps.append((name, block, f"{after}_norm" if after else "norm", False))
        return steps

    def _add_norm(
        self, residual: Tensor, branch: Any, norm: str
    ) -> tuple[Tensor, Tensor, NormBackward]:
        weight, bias = self._layers[f"{norm}.weight"], self._layers.get(f"{norm}.bias")
        return self._kernels.add_norm(residual, branch, weight, bias, self._settings.norm_epsilon)

    def _apply_linear(self, name: str, x: Tensor, relu: bool = False) -> tuple[Tensor, Backward]:
        weight, bias = self._layers[f"{name}.weight"], self._layers[f"{name}.bias"]
        return self._kernels.linear(x, weight, bias, relu)

    def feed_forward(self, name: str, x: Tensor) -> tuple[Tensor, Backward]:
        """Run a feed-forward block. Only a plain ReLU is fused with its linear layers."""
        kernels, settings = self._kernels, self._settings
        in_bias, out_weight = self._layers[f"{name}_in.bias"], self._layers[f"{name}_out.weight"]
        is_fused = settings.activation == "relu" and not settings.gated
        inner, in_backward = self._apply_linear(f"{name}_in", x, relu=is_fused)
        if is_fused:

            def fused_backward(grad: Tensor) -> Tensor:
                kernels.add_weight_grad(grad, inner, out_weight)
                return in_backward(
                    kernels.backpropagate_relu(grad, out_weight.cast, inner, in_bias)
                )

            return kernels.product(inner, out_weight.cast.T), fused_backward
        with torch.enable_grad():
            result = activated(inner.requires_grad_(), settings)
        output, out_backward = kernels.linear(result.detach(), out_weight)

        def backward(grad: Tensor) -> Tensor:
            (inner_grad,) = torch.autograd.grad(result, inner, out_backward(grad))
            kernels.add_bias_grad(inner_grad, in_bias.grad, None)
            return in_backward(inner_grad)

        return output, backward

    def self_attention(self, name: str, x: Tensor) -> tuple[Tensor, Backward]:
        kernels, layers = self._kernels, self._layers
        projection, in_backward = self._apply_linear(f"{name}_in", x)
        attended, attention_backward = kernels.attend(
            self._self_attention, [projection], [layers[f"{name}_in.bias"]]
        )
        output, out_backward = kernels.linear(attended, layers[f"{name}_out.weight"])
        return output, lambda grad: in_backward(*attention_backward(out_backward(grad)))

    def _rotary_angles(self) -> tuple[Tensor, Tensor]:
        """Return the sines and cosines [rows, head size] of each row's position."""
        size, sentences = self._settings.head_size, self._sentences
        table = position_table(sentences.max_length, size, self._kernels.device)
        halves = table.view(-1, 2, 1, size // 2).transpose(0, 1).expand(-1, -1, 2, -1)
        sin, cos = halves.index_select(1, sentences.indices.positions).flatten(2)
        return sin, cos

    def cross_attention(
        self, name: str, x: Tensor, source: PackedRows, states: Tensor, states_grad: Tensor | None
    ) -> tuple[Tensor, Backward]:
        """Attend to the encoder's states. All layers add their gradient to one `states_grad`."""
        kernels, layers = self._kernels, self._layers
        memory, _ = self._apply_linear(f"{name}_memory", states)
        query, query_backward = self._apply_linear(f"{name}_query", x)
        attended, attention_backward = kernels.attend(
            Attention(self._settings, self._sentences, source),
            [query, memory],
            [layers[f"{name}_query.bias"], layers[f"{name}_memory.bias"]],
        )
        output, out_backward = kernels.linear(attended, layers[f"{name}_out.weight"])

        def backward(grad: Tensor) -> Tensor:
            query_grad, memory_grad = attention_backward(out_backward(grad))
            memory_weight = layers[f"{name}_memory.weight"]
            kernels.add_weight_grad(memory_grad, states, memory_weight)
            if states_grad is not None:
                kernels.add_product(states_grad, memory_grad, memory_weight.cast)
            return query_backward(query_grad)

        return output, backward
