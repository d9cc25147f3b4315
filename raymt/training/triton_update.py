"""Triton kernels that update several modules of one layout at once. device_update.py calls them.

A program takes one chunk of one module. `modules` has a row for each module, with the addresses of
its weights, gradient and momentum. `chunks` has a row for each chunk, as `device_update.Chunk`
describes it. `buffer` has the chunks of all the modules, arranged in batches.
"""

import triton
import triton.language as tl

_WEIGHTS, _GRAD, _MOMENTUM = map(tl.constexpr, range(3))
_MODULE_COLUMNS, _CHUNK_COLUMNS = tl.constexpr(3), tl.constexpr(6)


@triton.jit
def _load_address(modules: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    address = tl.load(modules + tl.program_id(1) * _MODULE_COLUMNS + COLUMN)
    return address.to(tl.pointer_type(tl.float32))


@triton.jit
def _index_chunk(chunks: tl.tensor, is_skipped: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Return the chunk's offsets in the module, in its state and in the buffer, and two masks.

    The first has the chunk's values, and the second is the same, or empty if the step is skipped.
    """
    chunk, lanes = chunks + tl.program_id(0) * _CHUNK_COLUMNS, tl.arange(0, BLOCK)
    start, length = tl.load(chunk), tl.load(chunk + 1)
    batch_start, batch_size, offset = tl.load(chunk + 2), tl.load(chunk + 3), tl.load(chunk + 4)
    buffer_start = batch_start * tl.num_programs(1) + batch_size * tl.program_id(1) + offset
    is_updated = lanes < length * (1 - tl.load(is_skipped).to(tl.int64))
    in_state = batch_start + offset + lanes
    return start + lanes, in_state, buffer_start + lanes, lanes < length, is_updated


@triton.jit(do_not_specialize_on_alignment=("norms",))
def gather_gradients(
    modules: tl.tensor,
    chunks: tl.tensor,
    buffer: tl.tensor,
    norms: tl.tensor,
    is_skipped: tl.tensor,
    clip: tl.tensor,
    MOMENTUM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Copy clipped gradients to `buffer`, or zeros if the step is skipped.

    With a MOMENTUM, advance the modules' momentum, and copy Nesterov's look-ahead instead.
    """
    in_module, in_state, in_buffer, mask, is_updated = _index_chunk(chunks, is_skipped, BLOCK)
    norm = tl.load(norms + tl.program_id(1))
    grad = tl.load(_load_address(modules, _GRAD) + in_module, is_updated, 0.0)
    if norm > clip:  # which is false for NaN
        grad *= clip / norm
    if MOMENTUM is not None:
        addresses = _load_address(modules, _MOMENTUM) + in_state
        momentum = tl.load(addresses, is_updated, 0.0)
        momentum += (1 - MOMENTUM) * (grad - momentum)
        tl.store(addresses, momentum, is_updated)
        grad += MOMENTUM * (momentum - grad)
    tl.store(buffer + in_buffer, grad.to(buffer.dtype.element_ty), mask)


@triton.jit
def apply_directions(
    modules: tl.tensor,
    chunks: tl.tensor,
    buffer: tl.tensor,
    factors: tl.tensor,
    rate: tl.tensor,
    is_skipped: tl.tensor,
    weight_decay: tl.tensor,
    scale: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Decay the weights and move them against the directions in `buffer`, unless skipped.

    A direction is multiplied by `rate`, `scale`, its module's entry in `factors` if given, and the
    square root of its chunk's `longer_side`.
    """
    in_module, _in_state, in_buffer, _in_chunk, mask = _index_chunk(chunks, is_skipped, BLOCK)
    longer_side = tl.load(chunks + tl.program_id(0) * _CHUNK_COLUMNS + 5).to(tl.float32)
    learning_rate = tl.load(rate)
    size = learning_rate * scale * tl.sqrt(longer_side)
    if factors is not None:
        size *= tl.load(factors + tl.program_id(1))
    addresses = _load_address(modules, _WEIGHTS) + in_module
    direction = tl.load(buffer + in_buffer, mask, 0.0).to(tl.float32)
    decayed = tl.load(addresses, mask, 0.0) * (1 - learning_rate * weight_decay)
    tl.store(addresses, decayed - size * direction, mask)
