"""Variable-length flash attention in Triton, for many short sentences. gpu.py calls it.

The method is FlashAttention-2's (Dao, 2023), but a program takes a block of packed rows and not a
block of one sentence. Sentences are far shorter than a block, so several share it, and each row is
masked to the span that the offsets give its sentence. The grid then depends on the row count alone.

Queries, keys, values and their gradients are [rows, HEADS * SIZE], with the given row strides. A
head's SIZE is PADDED to a power of two. A program has BLOCK rows, and reads STEP rows of the other
side at a time. Scores are in base 2. `position_bias` is None, or [2 * DISTANCE + 1, HEADS] with an
entry for each key position less query position, from -DISTANCE to DISTANCE.
"""

import triton
import triton.language as tl

# Programs add to this many copies of the position bias's gradient, to spread their atomic sums.
BIAS_GRAD_COPIES = tl.constexpr(32)

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_spans(rows: tl.tensor, sentence_ids: tl.tensor, offsets: tl.tensor) -> tl.tuple:
    """Return where each row's sentence starts and stops among the other side's rows."""
    entry = offsets + tl.load(sentence_ids + rows)
    return tl.load(entry), tl.load(entry + 1)


@triton.jit
def _index_head(
    rows: tl.tensor, stride: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    """Return the offsets [rows, PADDED] of one head's values in a matrix."""
    return rows.to(tl.int64)[:, None] * stride + (head * SIZE + tl.arange(0, PADDED))[None, :]


@triton.jit
def _index_bias(
    distances: tl.tensor, head: tl.tensor, HEADS: tl.constexpr, DISTANCE: tl.constexpr
) -> tl.tensor:
    """Return the offsets in `position_bias` for key positions less query positions."""
    return (tl.minimum(tl.maximum(distances, -DISTANCE), DISTANCE) + DISTANCE) * HEADS + head


@triton.jit
def _compute_scores(
    a: tl.tensor,
    b: tl.tensor,
    others: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    position_bias: tl.tensor,
    bias_offsets: tl.tensor,
) -> tl.tensor:
    """Return a @ b.T, scaled, with minus infinity where a row of b is outside the span of a's."""
    scores = tl.dot(a, tl.trans(b), input_precision="ieee") * (scale * _LOG2_E)
    if position_bias is not None:
        scores += tl.load(position_bias + bias_offsets) * _LOG2_E
    visible = (others[None, :] >= start[:, None]) & (others[None, :] < stop[:, None])
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    attended: tl.tensor,
    log_sums: tl.tensor,
    position_bias: tl.tensor,
    query_sentence_ids: tl.tensor,
    key_offsets: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CAUSAL: tl.constexpr,
    DISTANCE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Attend for a block of queries, and store each one's log-sum-exp for the backward pass."""
    head, rows = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = tl.arange(0, PADDED)[None, :] < SIZE
    q = tl.load(query + _index_head(rows, query_stride, head, SIZE, PADDED), mask, 0.0)
    start, stop = _load_spans(rows, query_sentence_ids, key_offsets)
    if CAUSAL:
        stop = tl.minimum(stop, rows + 1)
    peak = tl.full((BLOCK,), -1e30, tl.float32)  # finite, for rows that see no key in a block
    total = tl.zeros((BLOCK,), tl.float32)
    result = tl.zeros((BLOCK, PADDED), tl.float32)
    first, end = tl.min(start, 0), tl.max(stop, 0)
    while first < end:
        others = first + tl.arange(0, STEP)
        offsets = _index_head(others, key_stride, head, SIZE, PADDED)
        inside = mask & (others[:, None] < end)
        k, v = tl.load(key + offsets, inside, 0.0), tl.load(value + offsets, inside, 0.0)
        bias_offsets = _index_bias(others[None, :] - rows[:, None], head, HEADS, DISTANCE)
        scores = _compute_scores(q, k, others, start, stop, scale, position_bias, bias_offsets)
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        total = total * shrink + tl.sum(weights, 1)
        result = result * shrink[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        peak = higher
        first += STEP
    total = tl.where(total > 0, total, 1.0)  # filler rows see no key at all
    result = (result / total[:, None]).to(q.dtype)
    tl.store(attended + _index_head(rows, HEADS * SIZE, head, SIZE, PADDED), result, mask)
    tl.store(log_sums + rows * HEADS + head, peak + tl.log2(total))


@triton.jit
def _store_grad(
    grad: tl.tensor,
    destination: tl.tensor,
    bias_grad: tl.tensor,
    sin: tl.tensor,
    cos: tl.tensor,
    rows: tl.tensor,
    head: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Undo any rotary positions in a head's gradient, store it and add its rows to `bias_grad`."""
    dtype: tl.constexpr = destination.dtype.element_ty
    columns = tl.arange(0, PADDED)
    mask = columns[None, :] < SIZE
    if sin is not None:
        # A product with this matrix turns a head's halves (left, right) into (right, -left).
        shift = columns[:, None] - columns[None, :]
        swap = tl.where(shift == SIZE // 2, 1.0, tl.where(shift == -(SIZE // 2), -1.0, 0.0))
        swapped = tl.dot(grad.to(dtype), swap.to(dtype), input_precision="ieee")
        angles = rows.to(tl.int64)[:, None] * SIZE + columns[None, :]
        grad = grad * tl.load(cos + angles, mask, 0.0) + swapped * tl.load(sin + angles, mask, 0.0)
    tl.store(destination, grad.to(dtype), mask)
    tl.atomic_add(bias_grad + head * SIZE + columns, tl.sum(grad, 0), columns < SIZE, sem="relaxed")


@triton.jit(do_not_specialize=("query_rows", "key_rows"))
def backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    attended: tl.tensor,
    log_sums: tl.tensor,
    position_bias: tl.tensor,
    attended_grad: tl.tensor,
    query_grad: tl.tensor,
    key_grad: tl.tensor,
    value_grad: tl.tensor,
    query_bias_grad: tl.tensor,
    key_bias_grad: tl.tensor,
    value_bias_grad: tl.tensor,
    position_bias_grad: tl.tensor,
    sin: tl.tensor,
    cos: tl.tensor,
    query_sentence_ids: tl.tensor,
    key_sentence_ids: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    query_rows: tl.tensor,
    key_rows: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    key_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    CAUSAL: tl.constexpr,
    DISTANCE: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Write the gradients of the projections' outputs, and add to those of their biases.

    An even program takes a block of queries, and an odd one a block of keys and values. Neighbours
    read nearly the same rows at the same time, so those come from memory only once.
    """
    head, block_start = tl.program_id(0) // 2, tl.program_id(1) * BLOCK
    rows, mask = block_start + tl.arange(0, BLOCK), tl.arange(0, PADDED)[None, :] < SIZE
    if tl.program_id(0) % 2 == 0:
        if block_start < query_rows:
            offsets = _index_head(rows, query_stride, head, SIZE, PADDED)
            outputs = _index_head(rows, HEADS * SIZE, head, SIZE, PADDED)
            q = tl.load(query + offsets, mask, 0.0)
            grad = tl.load(attended_grad + outputs, mask, 0.0)
            output = tl.load(attended + outputs, mask, 0.0)
            log_sum = tl.load(log_sums + rows * HEADS + head)
            start, stop = _load_spans(rows, query_sentence_ids, key_offsets)
            if CAUSAL:
                stop = tl.minimum(stop, rows + 1)
            delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
            q_grad = tl.zeros((BLOCK, PADDED), tl.float32)
            first, end = tl.min(start, 0), tl.max(stop, 0)
            while first < end:
                others = first + tl.arange(0, STEP)
                window = _index_head(others, key_stride, head, SIZE, PADDED)
                inside = mask & (others[:, None] < end)
                k, v = tl.load(key + window, inside, 0.0), tl.load(value + window, inside, 0.0)
                entries = _index_bias(others[None, :] - rows[:, None], head, HEADS, DISTANCE)
                scores = _compute_scores(q, k, others, start, stop, scale, position_bias, entries)
                weights = tl.exp2(scores - log_sum[:, None])
                weights_grad = tl.dot(grad, tl.trans(v), input_precision="ieee")
                scores_grad = weights * (weights_grad - delta[:, None])
                q_grad += tl.dot(scores_grad.to(k.dtype), k, input_precision="ieee")
                if position_bias_grad is not None:
                    entries += tl.program_id(1) % BIAS_GRAD_COPIES * (2 * DISTANCE + 1) * HEADS
                    tl.atomic_add(
                        position_bias_grad + entries, scores_grad, weights > 0, sem="relaxed"
                    )
                first += STEP
            q_grad *= scale
            _store_grad(
                q_grad, query_grad + offsets, query_bias_grad, sin, cos, rows, head, SIZE, PADDED
            )
    elif block_start < key_rows:
        offsets = _index_head(rows, key_stride, head, SIZE, PADDED)
        k, v = tl.load(key + offsets, mask, 0.0), tl.load(value + offsets, mask, 0.0)
        start, stop = _load_spans(rows, key_sentence_ids, query_offsets)
        if CAUSAL:
            start = tl.maximum(start, rows)
        k_grad = tl.zeros((BLOCK, PADDED), tl.float32)
        v_grad = tl.zeros((BLOCK, PADDED), tl.float32)
        first, end = tl.min(start, 0), tl.max(stop, 0)
        while first < end:
            others = first + tl.arange(0, STEP)
            inside = mask & (others[:, None] < end)
            outputs = _index_head(others, HEADS * SIZE, head, SIZE, PADDED)
            q = tl.load(query + _index_head(others, query_stride, head, SIZE, PADDED), inside, 0.0)
            grad = tl.load(attended_grad + outputs, inside, 0.0)
            output = tl.load(attended + outputs, inside, 0.0)
            log_sum = tl.load(log_sums + others * HEADS + head, others < end, 0.0)
            delta = tl.sum(grad.to(tl.float32) * output.to(tl.float32), 1)
            entries = _index_bias(rows[:, None] - others[None, :], head, HEADS, DISTANCE)
            scores = _compute_scores(k, q, others, start, stop, scale, position_bias, entries)
            weights = tl.exp2(scores - log_sum[None, :])
            v_grad += tl.dot(weights.to(q.dtype), grad, input_precision="ieee")
            weights_grad = tl.dot(v, tl.trans(grad), input_precision="ieee")
            scores_grad = weights * (weights_grad - delta[None, :])
            k_grad += tl.dot(scores_grad.to(q.dtype), q, input_precision="ieee")
            first += STEP
        k_grad *= scale
        _store_grad(k_grad, key_grad + offsets, key_bias_grad, sin, cos, rows, head, SIZE, PADDED)
        _store_grad(
            v_grad, value_grad + offsets, value_bias_grad, None, None, rows, head, SIZE, PADDED
        )
