"""Describe, initialise, save and load a module's parameters.

In memory a module's named tensors lie end to end in one flat vector, in the order of its `Layout`.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import safe_open
from torch import Tensor

from raymt.errors import RaymtError
from raymt.files import write_bytes

EMBEDDING_TENSOR = "table"  # the stored name of an embedding module's one tensor


@dataclass(frozen=True)
class ParameterSpec:
    """One tensor: its shape, and the normal distribution that it starts from."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0
    identities: tuple[float, ...] = ()  # multiples of the identity to add to its blocks of rows
    hidden: bool = False  # whether it is the matrix of a hidden layer, which Muon can train
    row_layout: "Layout | None" = None  # if each of its rows is a set of layers, as in a generator

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Layout = dict[str, ParameterSpec]
Weights = Mapping[str, Tensor]


def embedding_layout(pieces: int, width: int) -> Layout:
    return {EMBEDDING_TENSOR: ParameterSpec((pieces, width), width**-0.5)}


def output_bias_layout(pieces: int) -> Layout:
    return {EMBEDDING_TENSOR: ParameterSpec((pieces,))}


def linear_specs(name: str, inputs: int, outputs: int) -> Layout:
    glorot = math.sqrt(2 / (inputs + outputs))
    return {
        f"{name}.weight": ParameterSpec((outputs, inputs), glorot, hidden=True),
        f"{name}.bias": ParameterSpec((outputs,)),
    }


def norm_specs(name: str, width: int) -> Layout:
    return {
        f"{name}.weight": ParameterSpec((width,), mean=1.0),
        f"{name}.bias": ParameterSpec((width,)),
    }


def size_of(layout: Layout) -> int:
    return sum(spec.size for spec in layout.values())


def hidden_matrices(layout: Layout, offset: int = 0) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the offset and shape of each hidden matrix, those inside a generator's rows too."""
    for spec in layout.values():
        if spec.hidden:
            yield offset, spec.shape
        elif spec.row_layout:
            for start in range(offset, offset + spec.size, spec.shape[-1]):
                yield from hidden_matrices(spec.row_layout, start)
        offset += spec.size


def unflatten(flat: Tensor, layout: Layout) -> dict[str, Tensor]:
    """Split a flat vector into its named tensors, which are views and not copies."""
    parts = flat.split([spec.size for spec in layout.values()])
    return {
        name: part.view(spec.shape) if spec.shape[1:] else part
        for (name, spec), part in zip(layout.items(), parts, strict=True)
    }


def draw(layout: Layout, seed: int) -> Tensor:
    """Draw random initial weights for a layout, as one flat vector."""
    generator = torch.Generator().manual_seed(seed)
    flat = torch.empty(size_of(layout))
    for name, tensor in unflatten(flat, layout).items():
        tensor.normal_(layout[name].mean, layout[name].std, generator=generator)
        multiples = layout[name].identities
        for block, multiple in enumerate(multiples):
            tensor.chunk(len(multiples))[block].diagonal().add_(multiple)
    return flat


def save_tensors(path: Path, tensors: Weights) -> None:
    """Write a safetensors file with no metadata, so that its bytes depend on the tensors alone."""
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    write_bytes(path, safetensors.numpy.save(arrays))


def load_tensors(path: Path) -> dict[str, Tensor]:
    arrays = safetensors.numpy.load(path.read_bytes())
    return {name: torch.from_numpy(np.array(array)) for name, array in arrays.items()}


def load_flat(path: Path, layout: Layout) -> Tensor:
    """Read a module's file into one flat vector, and check that it has the layout's shapes."""
    flat = torch.empty(size_of(layout))
    with safe_open(path, "pt") as file:  # which maps the file, so that only `flat` takes memory
        shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        if shapes != {name: spec.shape for name, spec in layout.items()}:
            raise RaymtError(
                f"{path} does not fit the model's settings: its tensors have other names or "
                "shapes. Restore the model's own files."
            )
        for name, place in unflatten(flat, layout).items():
            place.copy_(file.get_tensor(name))
    return flat
