"""Self-attention with a relative position bias, for the packed path on a CPU.

Each micro-batch is padded to its longest sentence for this one operation, and torch computes it and
its gradients.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raymt.model.backbones.attention import torch_attention
from raymt.model.backbones.positions import relative_bias
from raymt.model.kernels.interface import Attention
from raymt.model.paths.sentences import Sentences


def attend_padded(
    attention: Attention[Sentences], projection: Tensor
) -> tuple[Tensor, Callable[[Tensor, Sequence[Tensor]], None]]:
    """Attend with the queries, keys and values that lie side by side in `projection`.

    The returned function takes the output's gradient, and writes those three gradients.
    """
    assert attention.position_bias
    sentences, table_grad = attention.queries, attention.position_bias.grad
    projection = projection.detach().requires_grad_()
    table = attention.position_bias.value.detach().requires_grad_(table_grad is not None)
    counts = [int(mask.sum()) for mask in sentences.masks]
    with torch.enable_grad():
        *batches, filler = projection.split([*counts, sentences.rows - sentences.count])
        parts = [
            _attend_batch(attention, batch, mask, table)
            for batch, mask in zip(batches, sentences.masks, strict=True)
        ]
        attended = torch.cat([*parts, filler.new_zeros(len(filler), parts[0].shape[1])])

    def write_grads(grad: Tensor, destinations: Sequence[Tensor]) -> None:
        leaves = [projection] if table_grad is None else [projection, table]
        grads = torch.autograd.grad(attended, leaves, grad)
        for destination, part in zip(destinations, grads[0].chunk(3, 1), strict=True):
            destination.copy_(part)
        if table_grad is not None:
            table_grad.add_(grads[1])

    return attended.detach(), write_grads


def _attend_batch(
    attention: Attention[Sentences], batch: Tensor, mask: NDArray[np.bool_], table: Tensor
) -> Tensor:
    """Attend for one micro-batch's rows, whose padded form has the mask [sentences, length]."""
    settings = attention.settings
    padded = batch.index_select(0, torch.from_numpy(np.maximum(mask.cumsum() - 1, 0)))
    query, key, value = padded.view(*mask.shape, 3, settings.heads, -1).permute(2, 0, 3, 1, 4)
    bias = relative_bias(settings, table, 0, mask.shape[1], attention.causal)
    bias = bias.masked_fill(torch.from_numpy(~mask[:, None, None, :]), -math.inf)
    attended = torch_attention(query, key, value, bias.to(batch.dtype))
    rows = attended.transpose(1, 2).reshape(mask.size, -1)
    return rows.index_select(0, torch.from_numpy(np.flatnonzero(mask)))
