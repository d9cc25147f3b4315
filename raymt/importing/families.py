"""The families of public models: each one's settings, and the names of its weights."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from raymt.config.trees import Tree
from raymt.errors import RaymtError

Config = Mapping[str, Any]  # a model's config.json

_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "swish": "swish",
    "silu": "swish",
}


@dataclass(frozen=True)
class Family:
    """How one family's models are read.

    `weights` gives the source's tensors that make up each of ours, one after another. In a name,
    {side} is encoder or decoder, {i} the layer, and {last} the number of its last block.
    """

    name: str
    settings: Callable[[Config], Tree]
    weights: Mapping[str, tuple[str, ...]]
    # Whether it scales attention's scores and its embeddings where raymt does. If not, the factors
    # are moved into the weights.
    scales_as_raymt: bool = True
    has_biases: bool = True


def _activation(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise RaymtError(f"raymt has no activation '{name}', so it cannot import this model.")
    return _ACTIVATIONS[name]


def _like_bart(config: Config) -> Tree:
    for key in ("attention_heads", "ffn_dim"):
        if config[f"encoder_{key}"] != config[f"decoder_{key}"]:
            raise RaymtError(
                f"raymt cannot import a model whose encoder_{key} is not the decoder's."
            )
    return {
        "encoder_layers": config["encoder_layers"],
        "decoder_layers": config["decoder_layers"],
        "width": config["d_model"],
        "heads": config["encoder_attention_heads"],
        "feed_forward": config["encoder_ffn_dim"],
        "activation": _activation(config["activation_function"]),
        "scale_embeddings": config["scale_embedding"],
    }


def _m2m(config: Config) -> Tree:
    return _like_bart(config) | {"positions": "fairseq"}


def _marian(config: Config) -> Tree:
    return _like_bart(config) | {"norm_placement": "post", "output_bias": True}


def _t5(config: Config) -> Tree:
    kind = config.get("feed_forward_proj", "relu")
    return {
        "encoder_layers": config["num_layers"],
        "decoder_layers": config.get("num_decoder_layers") or config["num_layers"],
        "width": config["d_model"],
        "heads": config["num_heads"],
        "head_width": config["d_kv"],
        "feed_forward": config["d_ff"],
        "norm": "rms",
        "norm_epsilon": config.get("layer_norm_epsilon", 1e-6),
        "activation": _activation("gelu_new" if kind == "gated-gelu" else kind.split("-")[-1]),
        "gated": kind.startswith("gated-"),
        "positions": "relative",
        "position_buckets": config.get("relative_attention_num_buckets", 32),
        "position_distance": config.get("relative_attention_max_distance", 128),
        # The first T5 divides its outputs by the root of the width, and not its embeddings. With
        # the tables divided by that root, it is the same as a model that scales its embeddings.
        "scale_embeddings": config.get(
            "scale_decoder_outputs", config.get("tie_word_embeddings", True)
        ),
    }


def _under(prefix: str, table: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    return {ours: tuple(prefix + name for name in theirs.split()) for ours, theirs in table.items()}


_BART = _under(
    "{side}.layers.{i}.",
    {
        "self_norm": "self_attn_layer_norm",
        "self_in": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_out": "self_attn.out_proj",
        "cross_norm": "encoder_attn_layer_norm",
        "cross_query": "encoder_attn.q_proj",
        "cross_memory": "encoder_attn.k_proj encoder_attn.v_proj",
        "cross_out": "encoder_attn.out_proj",
        "feed_norm": "final_layer_norm",
        "feed_in": "fc1",
        "feed_out": "fc2",
    },
) | {"norm": ("{side}.layer_norm",)}

_T5 = _under(
    "{side}.block.{i}.layer.",
    {
        "self_norm": "0.layer_norm",
        "self_in": "0.SelfAttention.q 0.SelfAttention.k 0.SelfAttention.v",
        "self_out": "0.SelfAttention.o",
        "cross_norm": "1.layer_norm",
        "cross_query": "1.EncDecAttention.q",
        "cross_memory": "1.EncDecAttention.k 1.EncDecAttention.v",
        "cross_out": "1.EncDecAttention.o",
        "feed_norm": "{last}.layer_norm",
        "feed_in": "{last}.DenseReluDense.wi",
        "gated_feed_in": "{last}.DenseReluDense.wi_0 {last}.DenseReluDense.wi_1",
        "feed_out": "{last}.DenseReluDense.wo",
        "position_bias": "0.SelfAttention.relative_attention_bias",
    },
) | {"norm": ("{side}.final_layer_norm",)}

# By the `model_type` in config.json. NLLB has that of M2M-100.
_FAMILIES = {
    "m2m_100": Family("M2M-100 or NLLB", _m2m, _BART),
    "marian": Family("Marian", _marian, _BART),
    "t5": Family("T5", _t5, _T5, scales_as_raymt=False, has_biases=False),
}


def family_of(config: Config, name: str) -> Family:
    """Return the family of the model called `name`, or refuse it."""
    if (kind := str(config.get("model_type"))) not in _FAMILIES:
        raise RaymtError(
            f"{name} is a model of the type '{kind[:60]}', which raymt cannot import. It imports "
            "M2M-100 and NLLB (m2m_100), Marian (marian) and T5 (t5)."
        )
    return _FAMILIES[kind]
