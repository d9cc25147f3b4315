"""The norm and the feed-forward block of a Transformer, which its adapters have too."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from raymt.config.schema import ModelSettings
from raymt.model.parameters import Layout, linear_specs, norm_specs

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "swish": functional.silu,
}


def norm_layout(name: str, settings: ModelSettings) -> Layout:
    """Return a norm's tensors. An RMS norm has no bias."""
    layout = norm_specs(name, settings.width)
    return layout if settings.norm == "layer" else {f"{name}.weight": layout[f"{name}.weight"]}


def feed_forward_layout(name: str, settings: ModelSettings, inner: int) -> Layout:
    """Return a feed-forward block's tensors. If gated, `in` gives the gate and then the values."""
    return (
        norm_layout(f"{name}_norm", settings)
        | linear_specs(f"{name}_in", settings.width, inner * (1 + settings.gated))
        | linear_specs(f"{name}_out", inner, settings.width)
    )


def activated(x: Tensor, settings: ModelSettings) -> Tensor:
    """Apply the activation to the output of a feed-forward block's first linear layer.

    A plain ReLU works in place.
    """
    if settings.activation == "relu" and not settings.gated:
        return x.relu_()
    if not settings.gated:
        return _ACTIVATIONS[settings.activation](x)
    gate, values = x.chunk(2, -1)
    return _ACTIVATIONS[settings.activation](gate) * values
