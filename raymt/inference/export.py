"""Export one direction of a Transformer to CTranslate2, and translate with an export.

An export's folder has CTranslate2's files, the two vocabularies and `raymt.json`.
"""

import ctypes
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from raymt.config.schema import DecodeSettings
from raymt.data.stand_ins import WRITTEN, ids_of
from raymt.data.vocabulary import Vocabulary
from raymt.errors import RaymtError
from raymt.files import free_folder, new_folder
from raymt.inference.engines import Pair
from raymt.inference.export_spec import transformer_spec
from raymt.inference.search import Scored, length_cap
from raymt.languages import Direction, direction_name
from raymt.messages import warn_once
from raymt.model.device import choose_device
from raymt.storage.export_folder import VOCABULARIES, StoredExport, write_export_record
from raymt.storage.model_folder import ModelPath, SourceLengths, StoredModel

_FEWEST_POSITIONS = 1024  # CTranslate2's default limit on a source
_BATCH_TOKENS = 2000
_CUBLAS = "nvidia/cublas/lib/libcublas.so.12"  # where nvidia-cublas-cu12 puts it


@torch.no_grad()
def export_direction(
    stored: StoredModel, source: str, target: str, output: ModelPath, int8: bool
) -> Path:
    """Write one direction of a Transformer model as a CTranslate2 folder, and return it."""
    direction = source, target
    settings = stored.manifest.model
    if settings.backbone != "transformer":
        raise RaymtError(
            "CTranslate2 has no LSTM, so this model cannot be exported. Ship its model folder "
            "instead, which `raymt translate` can use without the rest of the run."
        )
    legs = stored.legs(direction)
    if len(legs) > 1:
        raise RaymtError(
            f"This model translates {direction_name(direction)} through a pivot. Export "
            f"{' and '.join(map(direction_name, legs))}, and run one after the other."
        )
    stored.require_domain(legs)
    stored.warn_of_untrained_prompt(direction)
    folder = free_folder(output)
    halves = stored.architecture.halves(direction)
    encoder, decoder = (stored.architecture.weights(half, stored.tensors) for half in halves)
    source_vocabulary, target_vocabulary = (stored.vocabulary(half.vocabulary) for half in halves)

    positions = max(_FEWEST_POSITIONS, length_cap(stored.manifest.lengths[source].longest + 1))
    allowed = ids_of(target_vocabulary, WRITTEN) if stored.knows_stand_ins(direction) else []
    banned = sorted({*target_vocabulary.unwritable} - {*allowed, *decoder.ids.prompt})
    spec = transformer_spec(ctranslate2().specs, settings, (encoder, decoder), positions, banned)
    spec.register_source_vocabulary(source_vocabulary.pieces)
    spec.register_target_vocabulary(target_vocabulary.pieces)
    spec.config.add_source_eos = True
    spec.config.unk_token = target_vocabulary.pieces[decoder.ids.unk_id]
    spec.config.eos_token = target_vocabulary.pieces[decoder.ids.eos_id]
    spec.config.decoder_start_token = target_vocabulary.pieces[decoder.ids.decoder_bos_id]
    spec.validate()
    spec.optimize(quantization="int8" if int8 else None)
    with new_folder(folder, alone=True) as partial:
        spec.save(str(partial))
        for name, vocabulary in zip(
            VOCABULARIES, (source_vocabulary, target_vocabulary), strict=True
        ):
            (partial / name).write_bytes(vocabulary.content)
        write_export_record(partial, stored, direction, int8)
    return folder


def ctranslate2() -> Any:
    """Import CTranslate2, which is optional, or say how to install it."""
    try:
        return import_module("ctranslate2")
    except ImportError:
        raise RaymtError("Exports need CTranslate2. Run: pip install 'raymt[export]'") from None


def open_translator(folder: Path, device: torch.device) -> Any:
    """Load CTranslate2's translator. On a GPU, try it on one token, which first loads cuBLAS.

    CTranslate2 wants cuBLAS 12, where torch brings 13, and does not look among pip's packages.
    """
    options = {"device_index": device.index or 0, "intra_threads": torch.get_num_threads()}
    if device.type == "cpu":
        return ctranslate2().Translator(str(folder), "cpu", **options)
    for packages in sys.path:
        with suppress(OSError):
            ctypes.CDLL(str(Path(packages, _CUBLAS).absolute()))
            break
    try:
        translator = ctranslate2().Translator(str(folder), device.type, **options)
        translator.translate_batch([["<unk>"]], max_decoding_length=1)
    except (RuntimeError, ValueError) as error:
        advice = "Update CTranslate2 and the NVIDIA driver"
        if "libcublas.so.12" in str(error):
            advice = "Run `pip install nvidia-cublas-cu12`"
        raise RaymtError(
            f"CTranslate2 cannot use the GPU: {str(error).rstrip('.')}. {advice}, or translate "
            "exports with the device cpu."
        ) from None
    return translator


class ExportEngine:
    """The engine for an export. It checks the files' hashes, and searches with CTranslate2."""

    def __init__(self, folder: Path, device: str) -> None:
        self._export = export = StoredExport(folder)
        self.languages: Sequence[str] = export.languages
        self.decode = export.decode
        self._source_vocabulary, self._target_vocabulary = (
            Vocabulary.load(folder / name) for name in VOCABULARIES
        )
        chosen = choose_device(device)
        ctranslate2()  # its absence is no reason to fall back to the CPU
        try:
            self._translator = open_translator(folder, chosen)
        except RaymtError as error:
            if device != "auto":
                raise
            warn_once(f"{error} Using the CPU.")
            self._translator = open_translator(folder, torch.device("cpu"))

    @property
    def directions(self) -> Sequence[Direction]:
        return self._export.directions

    def in_domain(self, domain: str | None) -> "ExportEngine":
        self._export.in_domain(domain)
        return self

    def legs(self, direction: Direction, via: str | None) -> list[Direction]:
        return self._export.legs(direction, via)

    def vocabularies(self, leg: Direction) -> tuple[Vocabulary, Vocabulary]:
        return self._source_vocabulary, self._target_vocabulary

    def lengths(self, language: str) -> SourceLengths:
        return self._export.lengths

    def knows_stand_ins(self, leg: Direction) -> bool:
        return self._export.knows_stand_ins

    def score(self, leg: Direction, pairs: Sequence[Pair]) -> list[list[float]]:
        sources, targets = ([self._pieces(side, pair[side]) for pair in pairs] for side in (0, 1))
        results = self._translator.score_batch(
            sources, targets, max_batch_size=_BATCH_TOKENS, batch_type="tokens", max_input_length=0
        )
        # CTranslate2 may skip an empty source, and then gives no score for EOS.
        start = len(self._export.prompts[1])
        return [
            [*result.log_probs, *[0.0] * (len(target) + 1 - len(result.log_probs))][start:]
            for result, target in zip(results, targets, strict=True)
        ]

    def search(
        self, leg: Direction, sources: Sequence[Sequence[int]], settings: DecodeSettings
    ) -> list[list[Scored]]:
        """Search each source length apart, since CTranslate2 has one length cap for a call.

        So are sources with stand-ins, since the others' outputs may have none.
        """
        target, prompt = self._target_vocabulary, self._pieces(1, ())
        ids = {piece: number for number, piece in enumerate(target.pieces)}
        blank = [[target.pieces[number]] for number in target.invisible]
        done: dict[int, list[Scored]] = {}
        written = ids_of(target, WRITTEN) if self.knows_stand_ins(leg) else []
        stand_ins = [[target.pieces[number]] for number in written]
        source_stand_ins = set(ids_of(self._source_vocabulary, WRITTEN))

        def kind(i: int) -> tuple[int, bool]:
            return len(sources[i]), source_stand_ins.isdisjoint(sources[i])

        for (length, is_plain), group in groupby(sorted(range(len(sources)), key=kind), kind):
            todo, banned = list(group), stand_ins if is_plain else []
            for suppressed in (banned, banned + blank):  # a second try, for outputs that are blank
                results = self._translator.translate_batch(
                    [self._pieces(0, sources[i]) for i in todo],
                    target_prefix=[prompt] * len(todo) if prompt else None,
                    max_batch_size=max(1, _BATCH_TOKENS // settings.beam // max(1, length)),
                    beam_size=settings.beam,
                    num_hypotheses=settings.beam,
                    length_penalty=settings.length_penalty,
                    no_repeat_ngram_size=settings.no_repeat,
                    suppress_sequences=suppressed or None,
                    max_input_length=0,
                    max_decoding_length=length_cap(len(self._export.prompts[0]) + length + 1)
                    - 1
                    + len(prompt),
                    return_scores=True,
                )
                for i, result in zip(todo, results, strict=True):
                    outputs = ([ids[p] for p in own[len(prompt) :]] for own in result.hypotheses)
                    done[i] = list(zip(result.scores, outputs, strict=True))
                todo = [i for i in todo if not target.decode(done[i][0][1]).strip()]
        return [done[i] for i in range(len(sources))]

    def _pieces(self, side: int, ids: Sequence[int]) -> list[str]:
        """Spell a source (side 0) or a target (side 1), behind its prompt."""
        pieces = (self._target_vocabulary if side else self._source_vocabulary).pieces
        return [pieces[number] for number in (*self._export.prompts[side], *ids)]
