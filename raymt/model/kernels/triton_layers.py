"""Triton kernels for the embedding, norms, dropout, the ReLU and the loss. gpu.py calls them.

Matrices are contiguous, and their row counts are multiples of every tile's. A tile has ROWS rows
and COLUMNS columns, of which the first WIDTH hold data. An argument that is None is compiled away.
Loops with bounds that are known only at run time use `while`, which Triton's interpreter can run.
"""

import os

import triton
import triton.language as tl

from raymt.model.paths.sentences import HASH_INCREMENT

# Fused multiply-adds stop being the default in Triton 3.10, and 3.9 warns unless this is set.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")

HASH_RANGE = 1 << 24

_HASH_INCREMENT = tl.constexpr(HASH_INCREMENT)
_ANY_DROPOUT = ("counter", "threshold")


@triton.jit
def _dropout_factors(
    rows: tl.tensor,
    columns: tl.tensor,
    keys: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
) -> tl.tensor:
    """Return 0 or `kept_scale` for each value of a tile, by MurmurHash3's 32-bit finaliser."""
    steps = (counter + columns).to(tl.uint32) * _HASH_INCREMENT
    bits = tl.load(keys + rows).to(tl.uint32)[:, None] + steps[None, :]
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return tl.where((bits >> 8).to(tl.int32) >= threshold, kept_scale, 0.0)


@triton.jit
def _standardise(
    x: tl.tensor, mask: tl.tensor, epsilon: tl.tensor, WIDTH: tl.constexpr, CENTRED: tl.constexpr
) -> tl.tuple:
    """Return the rows with a mean square of 1, and the factor that scaled each.

    A layer norm's rows are CENTRED first, and an RMS norm's are not.
    """
    centred = x
    if CENTRED:
        centred = tl.where(mask, x - tl.sum(x, 1)[:, None] / WIDTH, 0.0)
    factor = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + epsilon)[:, None]
    return centred * factor, factor


@triton.jit(do_not_specialize=_ANY_DROPOUT)
def embed(
    result: tl.tensor,
    embedding: tl.tensor,
    tokens: tl.tensor,
    sinusoids: tl.tensor,
    positions: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    mask = columns[None, :] < WIDTH
    pieces = tl.load(tokens + rows).to(tl.int64)[:, None]
    x = tl.load(embedding + pieces * WIDTH + columns[None, :], mask) * scale
    x += tl.load(sinusoids + tl.load(positions + rows)[:, None] * WIDTH + columns[None, :], mask)
    x *= _dropout_factors(rows, columns, keys, counter, threshold, kept_scale)
    tl.store(result + rows[:, None] * WIDTH + columns[None, :], x, mask)


@triton.jit(do_not_specialize=_ANY_DROPOUT)
def embed_backward(
    grad: tl.tensor,
    embedding_grad: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    keys: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Add each row's gradient to its token's embedding. A filler row's gradient is zero."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    pieces = tl.load(tokens + rows).to(tl.int64)[:, None]
    mask = columns[None, :] < WIDTH
    x = tl.load(grad + rows[:, None] * WIDTH + columns[None, :], mask, 0.0).to(tl.float32) * scale
    x *= _dropout_factors(rows, columns, keys, counter, threshold, kept_scale)
    tl.atomic_add(embedding_grad + pieces * WIDTH + columns[None, :], x, mask, sem="relaxed")


@triton.jit(do_not_specialize=_ANY_DROPOUT)
def add_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    keys: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    """Store total = residual + dropout(branch + branch_bias), and normed = norm(total)."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)
    line = columns[None, :]
    offsets, mask = rows[:, None] * WIDTH + line, line < WIDTH
    x = tl.load(residual + offsets, mask, 0.0)
    if branch is not None:
        y = tl.load(branch + offsets, mask, 0.0).to(tl.float32)
        y += tl.load(branch_bias + line, mask, 0.0)
        x += y * _dropout_factors(rows, columns, keys, counter, threshold, kept_scale)
        tl.store(total + offsets, x, mask)
    unit, _ = _standardise(x, mask, epsilon, WIDTH, CENTRED)
    result = unit * tl.load(weight + line, mask, 0.0)
    if CENTRED:
        result += tl.load(bias + line, mask, 0.0)
    tl.store(normed + offsets, result.to(normed.dtype.element_ty), mask)


@triton.jit(do_not_specialize=_ANY_DROPOUT)
def add_norm_backward(
    normed_grad: tl.tensor,
    total_grad: tl.tensor,
    total: tl.tensor,
    weight: tl.tensor,
    residual_grad: tl.tensor,
    branch_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    branch_bias_grad: tl.tensor,
    epsilon: tl.tensor,
    keys: tl.tensor,
    counter: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    SUMMED: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    """Take SUMMED rows back through `add_norm`, and add to the three vectors' gradients."""
    columns = tl.arange(0, COLUMNS)
    line = columns[None, :]
    mask = line < WIDTH
    gain = tl.load(weight + line, mask, 0.0)
    weight_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    bias_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    branch_sum = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SUMMED, ROWS):
        rows = tl.program_id(0).to(tl.int64) * SUMMED + start + tl.arange(0, ROWS)
        offsets = rows[:, None] * WIDTH + line
        x = tl.load(total + offsets, mask, 0.0)
        grad = tl.load(normed_grad + offsets, mask, 0.0).to(tl.float32)
        if total_grad is not None:
            skip_grad = tl.load(total_grad + offsets, mask, 0.0).to(tl.float32)
        unit, factor = _standardise(x, mask, epsilon, WIDTH, CENTRED)
        weight_sum += grad * unit
        bias_sum += grad
        grad *= gain
        removed = unit * tl.sum(grad * unit, 1)[:, None]
        if CENTRED:
            removed += tl.sum(grad, 1)[:, None]
        grad = (grad - removed / WIDTH) * factor
        if total_grad is not None:
            grad += skip_grad
        tl.store(residual_grad + offsets, grad.to(residual_grad.dtype.element_ty), mask)
        if branch_bias_grad is not None:
            grad *= _dropout_factors(rows, columns, keys, counter, threshold, kept_scale)
            branch_sum += grad
            tl.store(branch_grad + offsets, grad.to(branch_grad.dtype.element_ty), mask)
    inside = columns < WIDTH
    tl.atomic_add(weight_grad + columns, tl.sum(weight_sum, 0), inside, sem="relaxed")
    if CENTRED:
        tl.atomic_add(bias_grad + columns, tl.sum(bias_sum, 0), inside, sem="relaxed")
    if branch_bias_grad is not None:
        tl.atomic_add(branch_bias_grad + columns, tl.sum(branch_sum, 0), inside, sem="relaxed")


@triton.jit
def bias_backward(
    grad: tl.tensor,
    activated: tl.tensor,
    bias_grad: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Take `grad` back through a ReLU in place, if there was one, and add its rows together."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    offsets, mask = rows[:, None] * WIDTH + columns[None, :], columns[None, :] < WIDTH
    values = tl.load(grad + offsets, mask, 0.0).to(tl.float32)
    if activated is not None:
        values = tl.where(tl.load(activated + offsets, mask, 0.0).to(tl.float32) > 0, values, 0.0)
        tl.store(grad + offsets, values.to(grad.dtype.element_ty), mask)
    tl.atomic_add(bias_grad + columns, tl.sum(values, 0), columns < WIDTH, sem="relaxed")


@triton.jit
def relu_backward(
    grad: tl.tensor,
    weight: tl.tensor,
    activated: tl.tensor,
    result: tl.tensor,
    bias_grad: tl.tensor,
    WIDTH: tl.constexpr,
    INNER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Store grad @ weight where `activated` is positive, and add the rows to `bias_grad`.

    `grad` is [rows, WIDTH], `weight` [WIDTH, INNER], and `activated` and `result` [rows, INNER].
    The product advances by DEPTH columns of `grad` at a time.
    """
    rows = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    mask = columns[None, :] < INNER
    product = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, DEPTH):
        summed = start + tl.arange(0, DEPTH)
        a = tl.load(grad + rows[:, None] * WIDTH + summed[None, :], summed[None, :] < WIDTH, 0.0)
        inside = mask & (summed[:, None] < WIDTH)
        b = tl.load(weight + summed[:, None] * INNER + columns[None, :], inside, 0.0)
        product = tl.dot(a, b, product)
    offsets = rows[:, None] * INNER + columns[None, :]
    values = tl.where(
        tl.load(activated + offsets, mask, 0.0) > 0, product.to(grad.dtype.element_ty), 0.0
    )
    tl.store(result + offsets, values.to(result.dtype.element_ty), mask)
    tl.atomic_add(
        bias_grad + columns, tl.sum(values.to(tl.float32), 0), columns < INNER, sem="relaxed"
    )


@triton.jit
def cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    scalars: tl.tensor,
    stride: tl.tensor,
    smoothing: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Store a row's negative log-likelihood, and overwrite its logits with their gradient.

    `scalars` holds the loss scale, the vocabulary's size and its padding id, which differ between
    the replays of a CUDA graph. Those of a row's `stride` columns past the vocabulary get zeros.
    """
    row = tl.program_id(0).to(tl.int64)
    row_logits, label = logits + row * stride, tl.load(labels + row)
    scale = tl.load(scalars)
    pieces, pad_id = tl.load(scalars + 1).to(tl.int32), tl.load(scalars + 2).to(tl.int32)
    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.full((), 0.0, tl.float32)
    chosen = tl.zeros((BLOCK,), tl.float32)
    block = tl.full((), 0, tl.int32)
    while block * BLOCK < stride:
        columns = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(row_logits + columns, columns < stride, 0.0).to(tl.float32)
        x = tl.where(columns < pieces, x, float("-inf"))
        higher = tl.maximum(peak, tl.max(x, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher), 0)
        chosen += tl.where(columns == label, x, 0.0)
        peak = higher
        block += 1
    log_total = peak + tl.log(total)
    tl.store(losses + row, tl.where(label != pad_id, log_total - tl.sum(chosen, 0), 0.0))
    weight = tl.where(label != pad_id, scale, 0.0)
    while block > 0:
        block -= 1
        columns = block * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(row_logits + columns, columns < stride, 0.0).to(tl.float32)
        expected = tl.where(columns == label, 1 - smoothing, 0.0) + smoothing / pieces
        grad = tl.where(columns < pieces, (tl.exp(x - log_total) - expected) * weight, 0.0)
        tl.store(row_logits + columns, grad.to(logits.dtype.element_ty), columns < stride)
