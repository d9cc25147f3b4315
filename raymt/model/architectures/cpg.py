"""The `cpg` architecture, and the layout of its generators."""

from torch import Tensor

from raymt.languages import Direction
from raymt.model.architectures.base import Architecture, Half, language_of
from raymt.model.backbones.base import Side
from raymt.model.parameters import (
    Layout,
    ParameterSpec,
    size_of,
    unflatten,
)

_GENERATOR_STD = 0.02


class Cpg(Architecture):
    """Contextual parameter generation: the layers are generated from language embeddings.

    Each language also has its own word embedding.
    """

    def untuned_half(self, side: Side, direction: Direction) -> Half:
        code = language_of(side, direction)
        context = tuple(f"language/{c}" for c in (direction if self.settings.coupled else [code]))
        return self._half(side, code, f"embedding/{code}", (f"generator/{side}",), context=context)

    def layout(self, module: str) -> Layout:
        kind, _, name = module.partition("/")
        width = self.settings.language_width
        if kind == "language":
            # Adam moves a generated weight by about the learning rate times 1 + Σ|vector|, so a
            # small vector keeps the usual learning rates right.
            return {"vector": ParameterSpec((width,), 1 / width)}
        if kind == "generator":
            inputs = 2 * width if self.settings.coupled else width
            return generator_layout(super().layout(f"{name}/"), inputs, self.settings.rank)
        return super().layout(module)

    def initial(self, module: str, seed: int) -> Tensor:
        flat = super().initial(module, seed)
        kind, _, name = module.partition("/")
        if kind == "generator":
            unflatten(flat, self.layout(module))["bias"].copy_(super().initial(f"{name}/", seed))
        return flat


def generator_layout(layers: Layout, inputs: int, rank: int | None) -> Layout:
    """Return the layout of a generator that makes `layers` from a context of `inputs` values.

    `bias` starts as ordinary layers do. A ParameterSpec cannot say that, so `Cpg.initial` fills it.
    """
    size = size_of(layers)
    layout = {
        "bias": ParameterSpec((size,), row_layout=layers),
        "weight": ParameterSpec((rank or inputs, size), _GENERATOR_STD),
    }
    if rank:
        layout["projection"] = ParameterSpec((len(layers), rank, inputs), inputs**-0.5)
    return layout
