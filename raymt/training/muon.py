"""Muon's arithmetic: find a module's hidden matrices, and orthogonalise their updates.

Muon (Jordan et al. 2024) replaces a matrix's momentum with a nearly orthogonal matrix of the same
singular vectors, so that an update moves the weights about equally in all directions.
"""

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from raymt.model.kernels.cpu_matmul import batched_product
from raymt.model.parameters import Layout, hidden_matrices, size_of

# Each Newton-Schulz step maps a singular value s to a·s + b·s³ + c·s⁵. Its polynomial is the one
# nearest to 1 on the range that the step before leaves (Amsel et al. 2025), so three steps do the
# work of the usual five.
_STEPS = [(7.238, -19.625, 13.792), (3.57, -2.881, 0.626), (2.393, -1.7, 0.398)]
_VALUES_AT_ONCE = 1 << 25  # in one batch of matrices, which bounds the working memory


@dataclass(frozen=True)
class Partition:
    """A module's flat vector, divided into hidden matrices and everything else."""

    # Batches of equal matrices: their shape, and each one's offset in the vector.
    batches: list[tuple[tuple[int, int], list[int]]]
    others: list[slice]  # the stretches between the matrices

    @classmethod
    def of(cls, layout: Layout) -> "Partition":
        offsets: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        others, end = [], 0
        for offset, (rows, columns) in hidden_matrices(layout):
            offsets[rows, columns].append(offset)
            others.append(slice(end, offset))
            end = offset + rows * columns
        others.append(slice(end, size_of(layout)))
        batches = [
            (shape, same[first : first + most])
            for shape, same in offsets.items()
            for most in [max(1, _VALUES_AT_ONCE // (shape[0] * shape[1]))]
            for first in range(0, len(same), most)
        ]
        return cls(batches, [part for part in others if part.stop > part.start])


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each of [n, rows, columns] near 1, computing in `dtype`."""
    tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x: Tensor = (matrices / norms.clamp_min(1e-20)).to(dtype)
    for number, (a, b, c) in enumerate(_STEPS):
        gram = batched_product(x.mT, x) if tall else batched_product(x, x.mT)
        factor = batched_product(gram, gram.mT)
        if number == 0:
            # The eighth root of Σs⁸ bounds the largest singular value far better than the norm
            # does, and so saves a step.
            bound = torch.linalg.vector_norm(factor, dim=(1, 2), keepdim=True, dtype=torch.float32)
            shrink = 1 / (1.01 * bound.clamp_min(1e-20) ** 0.25)
            factor.mul_(c * shrink**5).addcmul_(gram, b * shrink**3)
            factor.diagonal(0, 1, 2).add_(a * shrink[:, 0])
        else:
            factor.mul_(c).add_(gram, alpha=b).diagonal(0, 1, 2).add_(a)
        x = batched_product(x, factor) if tall else batched_product(factor, x)
    return x
