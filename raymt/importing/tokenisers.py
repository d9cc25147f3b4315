"""Turn a public model's tokeniser into SentencePiece models whose ids are the model's own.

Most of these models cut text with SentencePiece, and then number the pieces in their own way. So
the pieces are only put in another order, and the text is cut as it was.
"""

import base64
import re
from collections.abc import Mapping
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from raymt.data.stand_ins import HINT, WRITTEN
from raymt.data.vocabulary import Vocabulary
from raymt.errors import RaymtError
from raymt.importing.source import Source
from raymt.model.backbones.base import Side

STAND_INS = WRITTEN + HINT  # each gets a new piece, after the model's own

_PIECE = ModelProto.SentencePiece
_FILES = {
    "encoder": ("source.spm", "spiece.model", "sentencepiece.bpe.model"),
    "decoder": ("target.spm", "spiece.model", "sentencepiece.bpe.model"),
}
_TAG = re.compile("<.+>|>>.+<<")
_FAIRSEQ_FIRST = ("<s>", "<pad>", "</s>", "<unk>")


class Tokeniser:
    """One side's pieces, and the id that the model has for each. Tags and the like have one too."""

    def __init__(self, source: Source, side: Side) -> None:
        self._source, self._side, described = source, side, source.json("tokenizer.json")
        files = map(source.json, ("special_tokens_map.json", "tokenizer_config.json"))
        self.settings = {key: value for own in files for key, value in own.items() if value}
        self._model = _sentencepiece(source, side, described)
        self.ids = self._ordinary_ids(side, described)
        added = list(described.get("added_tokens", ()))
        added += [
            {"id": i, **own} for i, own in self.settings.get("added_tokens_decoder", {}).items()
        ]
        self.ids |= source.json("added_tokens.json") | {t["content"]: int(t["id"]) for t in added}
        self._words = {token["content"] for token in added if not token.get("special", True)}
        for key in ("additional_special_tokens", "extra_special_tokens"):
            for token in self.settings.get(key) or ():  # the oldest files give only their order
                if (name := token if isinstance(token, str) else token["content"]) not in self.ids:
                    self.ids[name] = max(self.ids.values()) + 1

    def vocabulary(self, rows: int, pad_id: int, bos_id: int, eos_id: int) -> Vocabulary:
        """Return a vocabulary with a piece for each of the model's rows, then the added ones."""
        names = {number: name for name, number in self.ids.items()}
        if not names.keys() >= {pad_id, bos_id, eos_id} or max(names) > rows:
            raise RaymtError(
                f"The tokeniser of {self._source.name} does not fit its weights. Get the whole "
                "model again."
            )
        own = {piece.piece: piece for piece in self._model.pieces}
        unknown = next(name for name, piece in own.items() if piece.type == _PIECE.UNKNOWN)
        if self._model.trainer_spec.byte_fallback or self.ids[unknown] in (pad_id, bos_id, eos_id):
            raise RaymtError(
                f"raymt cannot import {self._source.name}, since its tokeniser has byte pieces or "
                "starts sentences with the unknown piece, as MADLAD's does."
            )
        # Single characters are shared by unrelated vocabularies, so they show nothing.
        subwords = [name for name, piece in own.items() if piece.type == _PIECE.NORMAL and name[1:]]
        if (known_count := sum(name in self.ids for name in subwords)) < len(subwords) / 2:
            raise RaymtError(
                f"The vocabulary of {self._source.name} has ids for only {known_count:,} of the "
                f"{len(subwords):,} subwords of its {self._side}'s SentencePiece model, so most "
                "words would be unknown. Get the vocab.json that belongs to that model."
            )
        lowest = min(piece.score for piece in own.values())
        model = ModelProto()
        model.CopyFrom(self._model)
        del model.pieces[:]
        for number in range(rows):
            name = names.get(number) or f"<unused {number}>"
            piece = own.get(name)
            if name == unknown:
                kind = _PIECE.UNKNOWN
            elif number in (pad_id, bos_id, eos_id):
                kind = _PIECE.CONTROL
            elif name in self._words:
                kind = _PIECE.USER_DEFINED
            elif piece:
                kind = piece.type
            elif self._source.has("source.spm") and not _TAG.fullmatch(name):
                # A piece of Marian's other side may be written, and is read if it is one character.
                kind = _PIECE.UNUSED if name[1:] else _PIECE.NORMAL
            else:
                kind = _PIECE.CONTROL
            name = f"<unused {number}>" if name in STAND_INS and len(name) == 1 else name
            model.pieces.add(piece=name, score=piece.score if piece else lowest, type=kind)
        if model.trainer_spec.model_type == TrainerSpec.BPE:
            # A piece without an id can be a step in the merges of one that has an id. SentencePiece
            # merges through an UNUSED piece, and splits it again if it is not merged further.
            for name, piece in own.items():
                if piece.type == _PIECE.NORMAL and name[1:] and name not in self.ids:
                    model.pieces.add(piece=name, score=piece.score, type=_PIECE.UNUSED)
        for character in STAND_INS:
            model.pieces.add(piece=character, type=_PIECE.USER_DEFINED)
        spec = model.trainer_spec
        spec.pad_piece, spec.bos_piece, spec.eos_piece = (
            names[i] for i in (pad_id, bos_id, eos_id)
        )
        spec.unk_piece, spec.unk_surface = unknown, ""
        return Vocabulary(model.SerializeToString())

    def _ordinary_ids(self, side: Side, described: Mapping[str, Any]) -> dict[str, int]:
        """Return the pieces' ids, from the first file that has them."""
        own = self._source.json("target_vocab.json") if side == "decoder" else {}
        if ids := own or self._source.json("vocab.json"):
            return ids
        if self._source.has("source.spm") or "__en__" in str(self.settings):
            self._source.file("vocab.json")  # which Marian and M2M-100 cannot do without
        if isinstance(listed := described.get("model", {}).get("vocab"), dict):
            return dict(listed)
        names = [piece.piece for piece in self._model.pieces]
        if self._source.config["model_type"] == "m2m_100":  # NLLB has fairseq's first four
            names = [*_FAIRSEQ_FIRST, *(name for name in names if name not in _FAIRSEQ_FIRST)]
        return {name: number for number, name in enumerate(names)}


def _sentencepiece(source: Source, side: Side, described: Mapping[str, Any]) -> Any:
    """Read a side's SentencePiece model, or else rebuild it from tokenizer.json."""
    if name := next(filter(source.has, _FILES[side]), None):
        try:
            return ModelProto.FromString(source.file(name).read_bytes())
        except DecodeError:
            raise RaymtError(f"{source.file(name)} is damaged. Get that file again.") from None
    own = described.get("model", {})
    if not own.get("vocab"):
        raise RaymtError(
            f"{source.name} has no tokeniser. Put its {', '.join(_FILES[side])} or tokenizer.json "
            "beside its weights."
        )
    model, is_bpe = ModelProto(), isinstance(own["vocab"], dict)
    model.trainer_spec.model_type = TrainerSpec.BPE if is_bpe else TrainerSpec.UNIGRAM
    special = {t["content"] for t in described.get("added_tokens", ()) if t.get("special")}
    # A BPE model's pieces are numbered in the order in which they are merged.
    for name, score in [(n, -i) for n, i in own["vocab"].items()] if is_bpe else own["vocab"]:
        kind = _PIECE.CONTROL if name in special else _PIECE.NORMAL
        model.pieces.add(piece=name, score=score, type=_PIECE.UNKNOWN if name == "<unk>" else kind)
    normaliser = described.get("normalizer") or {}
    for step in normaliser.get("normalizers", [normaliser]):
        if table := step.get("precompiled_charsmap"):
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(table)
    return model
