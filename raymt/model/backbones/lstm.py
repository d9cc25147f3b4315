"""A bidirectional LSTM encoder and an LSTM decoder with attention, on torch's fused kernels.

The decoder's first layer makes the attention's query, and the later layers read its result. No
layer feeds back into an earlier one, so each runs over a whole sentence in one call.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from raymt.model.backbones.attention import torch_attention
from raymt.model.backbones.base import Backbone, DecoderCache, HalfWeights, Side
from raymt.model.dropout import Dropout
from raymt.model.parameters import Layout, ParameterSpec, linear_specs, norm_specs

_PARTS = ("input_weight", "hidden_weight", "input_bias", "hidden_bias")


class Lstm(Backbone):
    source_matrices = "key.weight"

    def layout(self, side: Side) -> Layout:
        width = self.settings.width
        layout: Layout = {}
        if side == "encoder":
            for i in range(self.settings.encoder_layers):
                layout |= _cell_specs(f"{i}.forward", 2 * width if i else width, width)
                layout |= _cell_specs(f"{i}.backward", 2 * width if i else width, width)
            return layout | linear_specs("out", 3 * width, width) | norm_specs("norm", width)
        for i in range(self.settings.decoder_layers):
            layout |= _cell_specs(str(i), 2 * width if i else width, width)
        layout |= linear_specs("query", width, width) | linear_specs("key", width, width)
        return layout | linear_specs("out", 2 * width, width) | norm_specs("norm", width)

    def activations(self, side: Side) -> int:
        if side == "encoder":
            return self.settings.encoder_layers * 20 * self.settings.width
        return self.settings.decoder_layers * 14 * self.settings.width

    def layers(
        self, half: HalfWeights, tokens: Tensor, mask: Tensor, drop: Dropout
    ) -> Iterator[Tensor]:
        # Reversing each sentence in place keeps padding last, with no packing and no device wait.
        columns = torch.arange(tokens.shape[1], device=tokens.device)
        mirror = torch.where(mask, mask.sum(1, keepdim=True) - 1 - columns, columns)[:, :, None]
        x = embedded = drop(half.embed(tokens))
        for i in range(self.settings.encoder_layers):
            if i:
                yield x
            forward, _ = _run_layer(half, f"{i}.forward", x, None)
            backward, _ = _run_layer(half, f"{i}.backward", x.take_along_dim(mirror, 1), None)
            x = drop(torch.cat([forward, backward.take_along_dim(mirror, 1)], 2))
        yield half.norm("norm", half.linear("out", torch.cat([x, embedded], 2)))

    def start(self, half: HalfWeights, states: Tensor, mask: Tensor) -> DecoderCache:
        memory = [half.linear("key", states)[:, None], states[:, None]]
        return DecoderCache(mask[:, None, None, :], memory)

    def decode(
        self, half: HalfWeights, tokens: Tensor, cache: DecoderCache, drop: Dropout
    ) -> Tensor:
        x, cache.past[0] = _run_layer(half, "0", drop(half.embed(tokens)), cache.past.get(0))
        query = half.linear("query", x).reshape(len(cache.mask), 1, -1, x.shape[2])
        key, value = cache.memory
        context = torch_attention(query, key, value, cache.mask).reshape(x.shape)
        for i in range(1, self.settings.decoder_layers):
            inputs = drop(torch.cat([x, context], 2))
            deeper, cache.past[i] = _run_layer(half, str(i), inputs, cache.past.get(i))
            x = x + deeper
        return half.norm("norm", half.linear("out", drop(torch.cat([x, context], 2))))


def _cell_specs(name: str, inputs: int, units: int) -> Layout:
    std = (3 * units) ** -0.5
    gates = 4 * units
    specs = [
        ParameterSpec((gates, inputs), std),
        ParameterSpec((gates, units), std),
        ParameterSpec((gates,)),
        ParameterSpec((gates,)),
    ]
    return {f"{name}.{part}": spec for part, spec in zip(_PARTS, specs, strict=True)}


def _run_layer(
    half: HalfWeights, name: str, x: Tensor, state: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Run one LSTM layer over x [rows, length, inputs]. Return its outputs and its new state.

    A state is the hidden and cell values, each [rows, units]. The layer runs in fp32, since under
    autocast cuDNN uses fp16, whose gradients vanish without a loss scale.
    """
    weights, x = [half.layers[f"{name}.{part}"] for part in _PARTS], x.float()
    if state is None:
        state = (x.new_zeros(len(x), weights[1].shape[1]),) * 2
    with torch.autocast(x.device.type, enabled=False), warnings.catch_warnings():
        # cuDNN copies the weights out of the module's vector, which costs little, and warns of it.
        warnings.filterwarnings("ignore", "RNN module weights are not part")
        outputs, hidden, cell = torch.lstm(
            x,
            [part[None] for part in state],
            weights,
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=False,
            batch_first=True,
        )
    return outputs, (hidden[0], cell[0])
