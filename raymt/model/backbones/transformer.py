"""The Transformer. By default it is pre-norm, with ReLU and sinusoidal positions.

Its settings also give the variants of the public models that raymt imports.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from raymt.model.adapters import adapters_after
from raymt.model.backbones.attention import attend, torch_attention
from raymt.model.backbones.base import Backbone, DecoderCache, HalfWeights, Side
from raymt.model.backbones.blocks import activated, feed_forward_layout, norm_layout
from raymt.model.backbones.positions import POSITION_BIAS, position_table, relative_bias, rotated
from raymt.model.dropout import Dropout
from raymt.model.parameters import Layout, ParameterSpec, linear_specs

# Under `model.identity_init`, a matrix starts as this share of its usual noise, plus these
# multiples of the identity. Cross-attention then looks for similar states and copies them, and the
# other layers change little. After the lexicon start, that is a word-by-word translation.
_IDENTITY_INIT: dict[str, tuple[float, tuple[float, ...]]] = {
    "cross_query.weight": (0.3, (0.7,)),
    "cross_memory.weight": (0.3, (0.7, 1.0)),  # keys, and then values
    "cross_out.weight": (0.3, (1.0,)),
    "self_out.weight": (0.5, ()),
    "feed_out.weight": (0.5, ()),
}


def _near_identity(name: str, spec: ParameterSpec) -> ParameterSpec:
    """Return how a layer's tensor starts under `model.identity_init`."""
    noise, identities = _IDENTITY_INIT.get(name.partition(".")[2], (1.0, ()))
    return replace(spec, std=spec.std * noise, identities=identities)


class Transformer(Backbone):
    source_matrices = ".cross_memory.weight"

    def layout(self, side: Side) -> Layout:
        settings = self.settings
        width, inner = settings.width, settings.heads * settings.head_size
        layout: Layout = {}
        for i in range(settings.depth(side)):
            layout |= norm_layout(f"{i}.self_norm", settings)
            layout |= linear_specs(f"{i}.self_in", width, 3 * inner)
            layout |= linear_specs(f"{i}.self_out", inner, width)
            if side == "decoder":
                layout |= norm_layout(f"{i}.cross_norm", settings)
                layout |= linear_specs(f"{i}.cross_query", width, inner)
                layout |= linear_specs(f"{i}.cross_memory", width, 2 * inner)
                layout |= linear_specs(f"{i}.cross_out", inner, width)
            layout |= feed_forward_layout(f"{i}.feed", settings, settings.feed_forward)
        if settings.identity_init:
            layout = {name: _near_identity(name, spec) for name, spec in layout.items()}
        if settings.positions == "relative":
            layout[POSITION_BIAS] = ParameterSpec((settings.position_buckets, settings.heads))
        return layout | (norm_layout("norm", settings) if settings.norm_placement == "pre" else {})

    def activations(self, side: Side) -> int:
        settings, width = self.settings, self.settings.width
        kept = 4 if settings.gated else 1 + (settings.activation != "relu")  # for each inner value
        layer = 10 * width + kept * settings.feed_forward + 7 * width * (side == "decoder")
        if settings.sharings and settings.adapter_width:
            layer += 3 * width + kept * settings.adapter_width
        return settings.depth(side) * layer

    def layers(
        self, half: HalfWeights, tokens: Tensor, mask: Tensor, drop: Dropout
    ) -> Iterator[Tensor]:
        sentences = len(tokens)
        key_mask = mask[:, None, None, :]
        if (bias := self._position_bias(half, 0, tokens.shape[1], causal=False)) is not None:
            bias = bias.masked_fill(~key_mask, -math.inf)
        x = drop(self._embed(half, tokens, 0))  # [sentences * length, width]
        for i in range(self.settings.encoder_layers):
            if i:
                yield x.view(*tokens.shape, -1)
            query, key, value = self._self_inputs(half, i, x, sentences, 0)
            if bias is None:
                attended = attend(query, key, value, key_mask)
            else:
                attended = torch_attention(query, key, value, bias)
            x = self._feed_forward(half, i, self._added(half, f"{i}.self", x, attended, drop), drop)
        yield self._norm(half, "norm", x, "pre").view(*tokens.shape, -1)

    def start(self, half: HalfWeights, states: Tensor, mask: Tensor) -> DecoderCache:
        memory: list[Tensor] = []
        for i in range(self.settings.decoder_layers):
            memory += self._split_heads(
                half.linear(f"{i}.cross_memory", states.flatten(0, 1)), len(mask)
            )
        return DecoderCache(mask[:, None, None, :], memory)

    def decode(
        self, half: HalfWeights, tokens: Tensor, cache: DecoderCache, drop: Dropout
    ) -> Tensor:
        start = cache.position
        bias = self._position_bias(half, start, start + tokens.shape[1], causal=True)
        x = drop(self._embed(half, tokens, start))  # [rows * length, width]
        for i in range(self.settings.decoder_layers):
            query, key, value = self._self_inputs(half, i, x, len(tokens), start)
            if start:
                keys, values = cache.past[i]
                key, value = torch.cat([keys, key], 2), torch.cat([values, value], 2)
            cache.past[i] = key, value
            if bias is None:
                attended = attend(query, key, value, None, causal=not start)
            else:
                attended = torch_attention(query, key, value, bias)
            x = self._added(half, f"{i}.self", x, attended, drop)

            # Grouped by sentence, a search's beams are just more queries of the same memory.
            inputs = half.linear(f"{i}.cross_query", self._norm(half, f"{i}.cross_norm", x, "pre"))
            (query,) = self._split_heads(inputs, len(cache.mask))
            key, value = cache.memory[2 * i : 2 * i + 2]
            x = self._added(half, f"{i}.cross", x, attend(query, key, value, cache.mask), drop)
            x = self._feed_forward(half, i, x, drop)
        cache.position += tokens.shape[1]
        return self._norm(half, "norm", x, "pre").view(*tokens.shape, -1)

    def _embed(self, half: HalfWeights, tokens: Tensor, start: int) -> Tensor:
        settings, stop = self.settings, start + tokens.shape[1]
        encodings = position_table(stop, settings.width, tokens.device, settings.positions)
        return (half.embed(tokens, settings.scale_embeddings) + encodings[start:stop]).flatten(0, 1)

    def _position_bias(
        self, half: HalfWeights, start: int, stop: int, causal: bool
    ) -> Tensor | None:
        if self.settings.positions != "relative":
            return None
        return relative_bias(self.settings, half.layers[POSITION_BIAS], start, stop, causal)

    def _norm(self, half: HalfWeights, name: str, x: Tensor, place: str | None = None) -> Tensor:
        """Apply a norm. With a `place`, only if the model has its norms there: `pre` or `post`."""
        if place not in (None, self.settings.norm_placement):
            return x
        weight, epsilon = half.layers[f"{name}.weight"], self.settings.norm_epsilon
        if self.settings.norm == "rms":
            return functional.rms_norm(x.float(), weight.shape, weight, epsilon)
        bias = half.layers[f"{name}.bias"]
        return functional.layer_norm(x.float(), weight.shape, weight, bias, epsilon)

    def _added(
        self, half: HalfWeights, name: str, x: Tensor, attended: Tensor, drop: Dropout
    ) -> Tensor:
        """Join the heads [rows, heads, length, size], and add their projection to the residual."""
        joined = attended.transpose(1, 2).reshape(len(x), -1)
        x = drop.onto(x, half.linear(f"{name}_out", joined))
        return self._norm(half, f"{name}_norm", x, "post")

    def _feed_forward(self, half: HalfWeights, layer: int, x: Tensor, drop: Dropout) -> Tensor:
        """Add a layer's feed-forward block to the residual stream, and then each of its adapters.

        An adapter always has its own norm in front. In a post-norm model, the layer's comes last.
        """
        own = f"{layer}.feed"
        for name in (own, *adapters_after(layer, half.layers)):
            normed = self._norm(half, f"{name}_norm", x, "pre" if name == own else None)
            inner = activated(half.linear(f"{name}_in", normed), self.settings)
            x = drop.onto(x, half.linear(f"{name}_out", inner))
        return self._norm(half, f"{own}_norm", x, "post")

    def _self_inputs(
        self, half: HalfWeights, layer: int, x: Tensor, rows: int, start: int
    ) -> list[Tensor]:
        """Return a layer's queries, keys and values for self-attention, from position `start`."""
        inputs = half.linear(f"{layer}.self_in", self._norm(half, f"{layer}.self_norm", x, "pre"))
        query, key, value = self._split_heads(inputs, rows)
        if self.settings.rotary:
            query, key = rotated(query, start), rotated(key, start)
        return [query, key, value]

    def _split_heads(self, x: Tensor, rows: int) -> list[Tensor]:
        """Split [rows * length, n * heads * size] into n of [rows, heads, length, size]."""
        size = self.settings.head_size
        parts = x.view(rows, -1, x.shape[1] // size, size).split(self.settings.heads, 2)
        return [part.transpose(1, 2) for part in parts]
