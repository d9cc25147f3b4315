"""One side of some micro-batches, packed end to end without padding."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from raymt.data.token_store import Ints
from raymt.data.vocabulary import SpecialIds
from raymt.model.backbones.base import Side
from raymt.model.dropout import Dropout

SMALLEST_BUCKET = 128  # rows; the GPU kernels rely on whole blocks
# `offsets` has up to two entries more than there are rows. Four keep each field 16-byte aligned.
_EXTRA_COLUMNS = 4
# A GPU kernel hashes a row's key plus a multiple of this constant for each value that it may drop.
HASH_INCREMENT = 0x61C88647
# So the rows of a micro-batch get disjoint ranges of one sequence, which starts at its seed.
_KEY_INCREMENT = np.uint32(HASH_INCREMENT * 131_071 % (1 << 32))


def bucket(tokens: int, sizes_per_octave: int = 16) -> int:
    """Round a row count up to one of a few sizes, so that few CUDA graphs serve all packs."""
    step = max(SMALLEST_BUCKET, (1 << tokens.bit_length() - 1) // sizes_per_octave)
    return -(-tokens // step) * step


def pin_for(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return an array as a host tensor that `device` can copy asynchronously."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to the device, without waiting for the device."""
    return pin_for(array, device).to(device, non_blocking=True)


class RowIndices(NamedTuple):
    """All that a kernel reads about a pack's text, as int32 vectors [rows] on the device."""

    inputs: Tensor  # the token that each row embeds
    labels: Tensor  # the token that a decoder predicts at each row
    positions: Tensor  # of each row in its sentence
    sentence_ids: Tensor
    dropout_keys: Tensor  # from which a GPU kernel hashes each row's masks
    offsets: Tensor  # sentence n has the rows from entry n up to entry n + 1

    @classmethod
    def get_shape(cls, rows: int) -> tuple[int, int]:
        """Return the shape of the matrix that holds all fields for `rows` rows."""
        return len(cls._fields), rows + _EXTRA_COLUMNS

    @classmethod
    def from_matrix(cls, matrix: Tensor) -> "RowIndices":
        inputs, labels, positions, sentence_ids, dropout_keys, _ = matrix[:, :-_EXTRA_COLUMNS]
        return cls(inputs, labels, positions, sentence_ids, dropout_keys, matrix[-1])


class PackedRows(Protocol):
    """The part of `Sentences` that GPU kernels use. A CUDA graph has one at fixed addresses."""

    @property
    def rows(self) -> int: ...

    @property
    def max_length(self) -> int: ...

    @property
    def indices(self) -> RowIndices: ...


class Sentences:
    """The source or target sentences of a pack, with one row for each token.

    Creating one does all of the host's work and does not touch the device, so an input process can
    do it. If it is `bucketed`, filler rows follow the last sentence. They hold the padding token,
    belong to an extra sentence of length zero, and add nothing to any loss or gradient.
    """

    def __init__(
        self,
        padded: Sequence[Ints],
        ids: SpecialIds,
        side: Side,
        seeds: Sequence[int],
        device: torch.device,
        bucketed: bool,
    ) -> None:
        """Pack micro-batches [sentences, length] as the input of a half with these `ids`.

        `seeds` has each micro-batch's dropout seed.
        """
        self.ids, self.seeds, self.device = ids, seeds, device
        masks = [tokens != ids.pad_id for tokens in padded]
        self._batch_sizes = [len(mask) for mask in masks]
        self.lengths = lengths = np.concatenate([np.add.reduce(mask, 1) for mask in masks])
        ends = lengths.cumsum()
        self.max_length = int(np.maximum.reduce(lengths))
        self.count = count = int(ends[-1])  # tokens, without padding or filler
        self.rows = bucket(count) if bucketed else count

        self._matrix = matrix = np.empty(RowIndices.get_shape(self.rows), np.int32)
        inputs, labels, positions, sentence_ids, dropout_keys = matrix[:-1, :count]
        matrix[:2, count:], matrix[2:, count:], matrix[3, count:] = ids.pad_id, 0, len(lengths)
        starts, row_numbers, first = ends - lengths, np.arange(count, dtype=np.int32), 0
        key_offsets, keys = (
            row_numbers.view(np.uint32) * _KEY_INCREMENT,
            dropout_keys.view(np.uint32),
        )
        for tokens, mask, seed in zip(padded, masks, seeds, strict=True):
            unpadded = tokens[mask]
            rows = slice(first, first := first + len(unpadded))
            labels[rows] = unpadded
            np.add(key_offsets[: len(unpadded)], seed % (1 << 32), out=keys[rows])
        if side == "encoder":
            inputs[:] = labels
            inputs[ends - 1] = ids.source_eos_id
        else:
            inputs[1:] = labels[:-1]
            inputs[starts] = ids.decoder_bos_id
        np.subtract(row_numbers, starts.repeat(lengths), out=positions)
        sentence_ids[:] = row_numbers[: len(lengths)].repeat(lengths)
        matrix[-1, : len(lengths)], matrix[-1, len(lengths) :] = starts, count

    def create_dropouts(self, rate: float) -> list[Dropout]:
        """Return a new Dropout for each micro-batch."""
        return [Dropout(rate, seed) for seed in self.seeds]

    def get_index_matrix(self, rows: int) -> NDArray[np.int32]:
        """Return the fields of `RowIndices` on the host, with filler up to `rows` rows."""
        if rows == self.rows:
            return self._matrix
        return np.pad(self._matrix, [(0, 0), (0, rows - self.rows)], "edge")

    @cached_property
    def indices(self) -> RowIndices:
        return RowIndices.from_matrix(to_device(self._matrix, self.device))

    @cached_property
    def masks(self) -> list[NDArray[np.bool_]]:
        """For each micro-batch, a matrix [sentences, length] that is false at padding."""
        by_batch = np.split(self.lengths, np.cumsum(self._batch_sizes)[:-1])
        return [np.arange(lengths.max()) < lengths[:, None] for lengths in by_batch]

    @cached_property
    def padded(self) -> list[Ints]:
        """Each micro-batch's tokens [sentences, length]."""
        batches, tokens = [], self._matrix[RowIndices._fields.index("labels")]
        for mask in self.masks:
            batches.append(np.full(mask.shape, self.ids.pad_id, np.int64))
            batches[-1][mask], tokens = np.split(tokens, [mask.sum()])
        return batches
