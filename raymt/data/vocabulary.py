"""Train and use SentencePiece vocabularies, with byte fallback so that no character is lost."""

import hashlib
import io
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import sentencepiece

from raymt.errors import RaymtError

_MOST_PIECES = 10_000_000
_FEWEST_IN_A_BATCH = 16  # lines; a batch starts a thread, which costs more than a few lines do
_LINES_A_THREAD = 500
_TRAINING_CHUNK = 1000  # characters; SentencePiece would drop a longer line


@dataclass(frozen=True)
class SpecialIds:
    """The ids of a vocabulary's special tokens. Halves and batches carry their vocabulary's.

    A half that is told the target language also has `tag_id`, the id of that language's tag. An
    imported model's half may have a `prompt`, which starts each of its sentences.
    """

    pad_id: int
    unk_id: int
    bos_id: int
    eos_id: int
    tag_id: int | None = None
    prompt: tuple[int, ...] = ()

    @property
    def source_eos_id(self) -> int:
        """The id that an encoder reads at the end of a sentence: the tag, or else EOS."""
        return self.eos_id if self.tag_id is None else self.tag_id

    @property
    def decoder_bos_id(self) -> int:
        """The id that a decoder starts from: the tag, or else BOS."""
        return self.bos_id if self.tag_id is None else self.tag_id


# The ids of every vocabulary that raymt trains. Target-language tags, if any, follow them in the
# languages' order.
DEFAULT_IDS = SpecialIds(pad_id=0, unk_id=1, bos_id=2, eos_id=3)
FIRST_TAG = 4


class Vocabulary:
    """A SentencePiece model. `content` is its file's bytes."""

    def __init__(self, content: bytes) -> None:
        self.content = content
        self.hash = hashlib.sha256(content).hexdigest()
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=content)
        self.special_ids = SpecialIds(
            pad_id=self._pieces.pad_id(),
            unk_id=self._pieces.unk_id(),
            bos_id=self._pieces.bos_id(),
            eos_id=self._pieces.eos_id(),
        )

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        return cls(path.read_bytes())

    def __len__(self) -> int:
        return int(self._pieces.get_piece_size())

    def encode(self, lines: Sequence[str], threads: int | None = None) -> list[list[int]]:
        """Return each line's piece ids, with no BOS or EOS. By default, many lines use threads."""
        if len(lines) < _FEWEST_IN_A_BATCH:
            return [self._pieces.encode(line) for line in lines]
        threads = threads or min(1 + len(lines) // _LINES_A_THREAD, os.cpu_count() or 1)
        encoded: list[list[int]] = self._pieces.encode(list(lines), num_threads=threads)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        # A word vocabulary spells unknown words in bytes, the space mark before them included.
        return str(self._pieces.decode(list(ids))).replace("\u2581", " ").strip(" ")

    @cached_property
    def pieces(self) -> list[str]:
        return [self._pieces.id_to_piece(i) for i in range(len(self))]

    @cached_property
    def byte_ids(self) -> list[int]:
        """The id of each of the 256 byte pieces. An imported vocabulary has none."""
        ids = [self._pieces.piece_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        return ids if self._pieces.is_byte(ids[0]) else []

    def control_id(self, character: str) -> int:
        """Return the id of a stand-in's control character: its byte, or else its own piece."""
        if self.byte_ids:
            return self.byte_ids[ord(character)]
        return int(self._pieces.piece_to_id(character))

    @cached_property
    def unwritable(self) -> list[int]:
        """Ids that a search may not choose: tags, control bytes and special tokens except EOS.

        Without bytes, the unknown piece is allowed. Its model was trained to write it for a
        character that it lacks, and it decodes to nothing.
        """
        codes, ids = (*range(0x21), 0x7F), self.special_ids
        if self.byte_ids:
            controls = {self.pieces[ids.unk_id], *(f"<0x{byte:02X}>" for byte in codes)}
        else:
            controls = set(map(chr, codes))
        return [
            i
            for i, piece in enumerate(self.pieces)
            if piece in controls or (i != ids.eos_id and self._pieces.is_control(i))
        ]

    @cached_property
    def invisible(self) -> list[int]:
        """Ids that may decode to white space alone: spaces, and the bytes of Unicode spaces."""
        doubtful = {f"<0x{byte:02X}>" for byte in (*range(0x80, 0xC3), 0xE1, 0xE2, 0xE3, 0xEF)}
        if not self.byte_ids:
            doubtful.add(self.pieces[self.special_ids.unk_id])
        return [
            i
            for i, piece in enumerate(self.pieces)
            if not piece.replace("\u2581", " ").strip() or piece in doubtful
        ]


def train_vocabulary(
    name: str, lines: Iterable[str], size: int, kind: str, tags: Sequence[str] = ()
) -> Vocabulary:
    """Train a vocabulary of at most `size` pieces, with a target-language tag for each of `tags`.

    `kind` is SentencePiece's model type, and `name` is for messages.
    """
    chunks = [
        line[start : start + _TRAINING_CHUNK]
        for line in lines
        for start in range(0, len(line), _TRAINING_CHUNK)
    ]
    if not chunks:
        raise RaymtError(f"There is no training text in {name}. Check its files in data.train.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(chunks),
            model_writer=model,
            model_type=kind,
            vocab_size=min(size, _MOST_PIECES),
            hard_vocab_limit=False,
            character_coverage=0.9999,
            byte_fallback=True,
            normalization_rule_name="identity",
            control_symbols=[f"<2{language}>" for language in tags],
            pad_id=DEFAULT_IDS.pad_id,
            unk_id=DEFAULT_IDS.unk_id,
            bos_id=DEFAULT_IDS.bos_id,
            eos_id=DEFAULT_IDS.eos_id,
            num_threads=1,  # a unigram model depends on the thread count
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        needed = re.search(r"required_chars\. \d+ vs (\d+)", str(error))
        if needed:
            raise _too_small(name, size, int(needed[1])) from None
        fixed = FIRST_TAG + len(tags) + 256  # special tokens, tags and bytes
        if size <= fixed:
            raise _too_small(name, size, fixed + len(set("".join(chunks)) | {" "})) from None
        raise RaymtError(
            f"Cannot build the vocabulary of {name}: {error}. Check its text."
        ) from None
    return Vocabulary(model.getvalue())


def _too_small(name: str, size: int, least: int) -> RaymtError:
    return RaymtError(
        f"A vocabulary of {size} is too small for {name}, whose characters, the 256 bytes and the "
        f"special tokens need {least}. Set data.vocab_size to at least {least}."
    )
