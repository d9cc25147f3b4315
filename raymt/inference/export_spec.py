"""Describe a Transformer's encoder and decoder in CTranslate2's terms."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from raymt.config.schema import ModelSettings
from raymt.errors import RaymtError
from raymt.model.adapters import adapters_after
from raymt.model.backbones.base import HalfWeights, Side
from raymt.model.backbones.blocks import feed_forward_layout
from raymt.model.backbones.positions import POSITION_BIAS, sinusoids

_NEVER = -1e4  # the bias of a piece that no translation may hold
_IDLE_WIDTH = 16  # of the feed-forward part of a layer that does nothing
_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "gelu_tanh": "GELUTanh", "swish": "SWISH"}


def transformer_spec(
    specs: Any,
    settings: ModelSettings,
    halves: tuple[HalfWeights, HalfWeights],
    positions: int,
    banned: list[int],
) -> Any:
    """Return a spec with all its weights. `specs` is the module `ctranslate2.specs`.

    It has encodings for so many `positions`, and never writes the `banned` pieces.
    """
    encoder, decoder = halves
    spec = specs.TransformerSpec(
        _half_spec(specs, "encoder", encoder, settings, positions),
        _half_spec(specs, "decoder", decoder, settings, positions),
    )
    # A shared model ends its source in the target's tag, which here takes the row of EOS.
    embedding = encoder.embedding.clone()
    embedding[encoder.ids.eos_id] = encoder.embedding[encoder.ids.source_eos_id]
    spec.encoder.embeddings[0].weight = embedding.numpy()
    bias = torch.zeros(len(decoder.output)) if decoder.output_bias is None else decoder.output_bias
    spec.decoder.embeddings.weight = decoder.embedding.numpy()
    spec.decoder.projection.weight = decoder.output.numpy()
    spec.decoder.projection.bias = bias.index_fill(0, torch.tensor(banned), _NEVER).numpy()
    spec.config.layer_norm_epsilon = settings.norm_epsilon
    return spec


def _half_spec(
    specs: Any, side: Side, half: HalfWeights, settings: ModelSettings, positions: int
) -> Any:
    """Return the spec of an encoder's or a decoder's layers."""
    stack = _plain_layers(half, side, settings)
    build = specs.TransformerEncoderSpec if side == "encoder" else specs.TransformerDecoderSpec
    options = {
        "pre_norm": settings.norm_placement == "pre",
        "activation": specs.Activation[_ACTIVATIONS[settings.activation]],
        "relative_attention_bias": settings.positions == "relative",
        "ffn_glu": settings.gated,
        "rms_norm": settings.norm == "rms",
        "head_dim": settings.head_width,
    }
    spec = build(len(stack), settings.heads, **options)
    if settings.rotary:  # a rotary_dim of 0 is all of a head
        options |= {"rotary_dim": 0, "rotary_interleave": False}
        spec.layer[1:] = build(len(stack) - 1, settings.heads, **options).layer
    spec.scale_embeddings = settings.scale_embeddings
    if settings.positions != "relative":  # CTranslate2's own encodings count positions from 1
        table = sinusoids(positions, settings.width, torch.device("cpu"), settings.positions)
        spec.position_encodings.encodings = table.numpy()
    if settings.norm_placement == "pre":
        _norm(spec.layer_norm, dict(half.layers), "norm")
    for layer, tensors in zip(spec.layer, stack, strict=True):
        _fill_layer(layer, tensors)
        if settings.positions == "relative":
            attention = layer.self_attention
            attention.relative_attention_bias = half.layers[POSITION_BIAS].numpy()
            attention.relative_attention_max_distance = np.int32(settings.position_distance)
    return spec


def _plain_layers(
    half: HalfWeights, side: Side, settings: ModelSettings
) -> list[dict[str, Tensor]]:
    """Return a half as layers that CTranslate2 has, each with its tensors.

    In a pre-norm model, a block whose weights are all zero adds nothing. So an adapter becomes a
    layer of its own, with such attention. And a rotary model gets a whole such layer in front,
    because CTranslate2 adds no sinusoids if the first layer is rotary.
    """

    def tensors(prefix: str, renamed: str = "") -> dict[str, Tensor]:
        own = (name for name in half.layers if name.startswith(prefix))
        return {renamed + name.removeprefix(prefix): half.layers[name] for name in own}

    idle = {name: torch.zeros_like(tensor) for name, tensor in tensors("0.").items()}
    narrow = feed_forward_layout("feed", settings, _IDLE_WIDTH)
    idle |= {name: torch.zeros(spec.shape) for name, spec in narrow.items()}
    stack = [idle] if settings.rotary else []
    for i in range(settings.depth(side)):
        stack.append(tensors(f"{i}."))
        stack += [idle | tensors(f"{name}_", "feed_") for name in adapters_after(i, half.layers)]
    if settings.norm_placement == "post" and len(stack) > settings.depth(side):
        raise RaymtError(
            "CTranslate2 cannot express adapters or rotary positions in a post-norm model, since "
            "every extra layer there would add a norm. So this direction cannot be exported. "
            "`raymt serve` and `raymt translate` run the model itself."
        )
    return stack


def _fill_layer(spec: Any, tensors: dict[str, Tensor]) -> None:
    blocks: dict[str, tuple[Any, tuple[str, ...]]] = {"self": (spec.self_attention, ("in", "out"))}
    if hasattr(spec, "attention"):
        blocks["cross"] = spec.attention, ("query", "memory", "out")
    for block, (attention, names) in blocks.items():
        _norm(attention.layer_norm, tensors, f"{block}_norm")
        for linear, name in zip(attention.linear, names, strict=True):
            _linear([linear], tensors, f"{block}_{name}")
    _norm(spec.ffn.layer_norm, tensors, "feed_norm")
    gated = [spec.ffn.linear_0_noact] if hasattr(spec.ffn, "linear_0_noact") else []
    _linear([spec.ffn.linear_0, *gated], tensors, "feed_in")
    _linear([spec.ffn.linear_1], tensors, "feed_out")


def _linear(specs: list[Any], tensors: dict[str, Tensor], name: str) -> None:
    """Divide a linear layer's outputs among one spec or two."""
    weights, biases = (tensors[f"{name}.{end}"].chunk(len(specs)) for end in ("weight", "bias"))
    for spec, weight, bias in zip(specs, weights, biases, strict=True):
        spec.weight, spec.bias = weight.numpy(), bias.numpy()


def _norm(spec: Any, tensors: dict[str, Tensor], name: str) -> None:
    spec.gamma = tensors[f"{name}.weight"].numpy()
    if f"{name}.bias" in tensors:
        spec.beta = tensors[f"{name}.bias"].numpy()
