"""Label-smoothed cross-entropy, in chunks of positions so that all logits never exist at once.

`outputs` are [positions, width], `projection` is the output layer [vocabulary, width], and
`targets` are [positions]. A `bias` is [vocabulary]. Positions whose target is `pad_id` count for
nothing.
"""

import torch
from torch import Tensor

from raymt.model.kernels.cpu_matmul import LOG2_E, add_product, by_numpy, product

# The logits that are held at once: about what a CPU's cache takes, or enough to keep a GPU busy.
_CHUNK = {"cpu": 1 << 20, "cuda": 1 << 26}
_FEWEST_ROWS = 256
_TINY = 1e-30


def _chunks(outputs: Tensor, projection: Tensor) -> list[slice]:
    rows = max(_FEWEST_ROWS, _CHUNK[outputs.device.type] // len(projection))
    return [slice(start, start + rows) for start in range(0, len(outputs), rows)]


def logits_of(outputs: Tensor, projection: Tensor, bias: Tensor | None) -> Tensor:
    logits = product(outputs, projection.T)
    return logits if bias is None else logits.add_(bias)


@torch.no_grad()
def negative_log_likelihood(
    outputs: Tensor, projection: Tensor, targets: Tensor, pad_id: int, bias: Tensor | None = None
) -> Tensor:
    """Return the negative log-likelihood of the targets, summed and without smoothing."""
    total = torch.zeros((), device=outputs.device)
    for rows in _chunks(outputs, projection):
        logits = logits_of(outputs[rows], projection, bias).float()
        total += torch.nn.functional.cross_entropy(
            logits, targets[rows], ignore_index=pad_id, reduction="sum"
        )
    return total


@torch.no_grad()
def smoothed_loss_gradient(
    outputs: Tensor,
    projection: Tensor,
    projection_grad: Tensor | None,
    targets: Tensor,
    pad_id: int,
    smoothing: float,
    scale: float,
    bias: Tensor | None = None,
    bias_grad: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the summed negative log-likelihood, and the outputs' gradient.

    The gradient is that of `scale` times the smoothed loss. The logits' gradient is the softmax
    less the smoothed target, so each chunk is used at once and dropped. The projection's gradient
    is added to `projection_grad`, which is None if it is frozen, and so is the bias's.
    """
    mask = (targets != pad_id)[:, None]
    weights = mask * scale
    likelihood = torch.empty(len(targets), 1, device=outputs.device)
    outputs_grad = torch.empty_like(outputs)
    for rows in _chunks(outputs, projection):
        labels = targets[rows, None]
        grad, total = _exponentials(outputs[rows], projection, bias)  # [rows, pieces]
        chosen = grad.gather(1, labels)
        likelihood[rows] = chosen / total
        grad.scatter_(1, labels, chosen - (1 - smoothing) * total)
        outputs_grad[rows] = product(grad, projection) * (weights[rows] / total)
        if projection_grad is not None:
            add_product(projection_grad, grad.T, outputs[rows] * (weights[rows] / total))
        if bias_grad is not None:
            bias_grad += (grad * (weights[rows] / total)).sum(0, dtype=torch.float32)
    # The smoothing is the same for every piece, so it needs no pass over the logits.
    outputs_grad -= smoothing * weights * projection.mean(0, dtype=torch.float32)
    if projection_grad is not None:
        projection_grad -= smoothing / len(projection) * (outputs * weights).sum(0)
    if bias_grad is not None:
        bias_grad -= smoothing / len(projection) * weights.sum()
    return -(likelihood.clamp_min(_TINY).log() * mask).sum(), outputs_grad


def _exponentials(
    outputs: Tensor, projection: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    """Return the softmax times each row's total, and the totals. Dividing later saves a pass."""
    if outputs.is_cpu and outputs.dtype == torch.bfloat16:
        return torch.softmax(logits_of(outputs, projection, bias), 1), 1.0  # which sums in fp32
    if not by_numpy(outputs):
        logits = logits_of(outputs, projection, bias).float()
        return torch.softmax(logits, 1, out=logits), 1.0
    logits = logits_of(outputs * LOG2_E, projection, None if bias is None else bias * LOG2_E)
    logits.sub_(logits.amax(1, keepdim=True)).exp2_()
    return logits, logits.sum(1, keepdim=True)
