"""Search for translations of texts with stand-ins, and repair those that lack some."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from itertools import batched, islice

from raymt.config.schema import DecodeSettings
from raymt.data import stand_ins
from raymt.data.spans import Marked
from raymt.data.words import Words
from raymt.inference.candidates import Candidate, best_joins
from raymt.inference.engines import Engine
from raymt.inference.search import Scored
from raymt.inference.text.alignment import Ids, Segment
from raymt.inference.text.missing_letters import UNKNOWN, decode_with_unknowns, fill_missing_letters
from raymt.inference.text.pipeline import TextOptions
from raymt.inference.text.sentences import cut, length_limit, regroup, space_in
from raymt.languages import Direction

log = logging.getLogger(__name__)

_REPAIRS = 200  # outputs that are aligned at a time, which bounds the memory
_CONTROLS = {code: " " for code in range(0x20) if chr(code) not in stand_ins.WRITTEN + UNKNOWN}

# Its tables cover a whole vocabulary, and cost more to build than a sentence's other text steps.
_words_of = lru_cache(64)(Words)


class StandInSearch:
    """Turns texts into candidates with exactly the same stand-ins, along one leg.

    A text that is too long for the model is cut into segments. None is searched twice.
    """

    def __init__(
        self,
        engine: Engine,
        leg: Direction,
        settings: DecodeSettings,
        options: TextOptions,
        count: int,
    ) -> None:
        self._engine, self._leg, self._settings = engine, leg, settings
        self._split, self._count = options.split, count
        self._fills_letters = options.protect == "auto"
        self._source, self._target = engine.vocabularies(leg)
        self._words = _words_of(self._source), _words_of(self._target)
        self._taught = engine.knows_stand_ins(leg)
        self._limit = length_limit(engine.lengths(leg[0]), options.split)
        self._found: dict[Ids, list[Scored]] = {}

    def __call__(self, texts: Sequence[str], wide: Sequence[bool] = ()) -> list[list[Candidate]]:
        """Return each text's candidates: `count` of them, or the whole beam for a `wide` one."""
        encoded = stand_ins.encode(self._source, texts)
        parts = [cut(ids, self._source.pieces, self._limit) for ids in encoded]
        if self._split == "none" and (long := sum(len(own) > 1 for own in parts)):
            log.warning("%d line(s) of over %d pieces were translated in parts.", long, self._limit)
        counts = [self._settings.beam if w else self._count for w in wide or [False] * len(texts)]
        wanted: dict[Ids, int] = {}
        for own, count in zip(parts, counts, strict=True):
            wanted |= {ids: max(count, wanted.get(ids, 0)) for ids in own}
        done, space = self._translate(wanted), space_in(self._leg[1])
        return [
            best_joins(
                [[self._fill_letters(c, ids, text) for c in done[ids]] for ids in own], space, count
            )
            for text, own, count in zip(texts, parts, counts, strict=True)
        ]

    def _translate(self, wanted: dict[Ids, int]) -> dict[Ids, list[Candidate]]:
        """Return up to the wanted number of each segment's sound outputs, or else repaired ones."""
        segments = {ids: Segment(ids, self._words, self._taught) for ids in wanted}
        new = [s for s in dict.fromkeys(s.shown for s in segments.values()) if s not in self._found]
        if new:
            results = self._engine.search(self._leg, new, self._settings)
            self._found.update(zip(new, results, strict=True))
        done: dict[Ids, list[Candidate]] = {}
        faulty = []
        for ids, segment in segments.items():
            found = self._found[segment.shown]
            sound = islice((item for item in found if segment.is_sound(item[1])), wanted[ids])
            done[ids] = [self._candidate(score, output, False) for score, output in sound]
            if not done[ids]:
                faulty += [(ids, s, segment.without_pairs(out)) for s, out in found[: self._count]]
        for group in batched(faulty, _REPAIRS):
            probes = [segments[ids].probes() for ids, _, _ in group]
            pairs = [(p, item[2]) for own, item in zip(probes, group, strict=True) for p in own]
            scores = regroup(self._engine.score(self._leg, pairs), probes)
            for (ids, score, output), own in zip(group, scores, strict=True):
                done[ids].append(self._candidate(score, segments[ids].repaired(output, own), True))
        return done

    def _candidate(self, score: float, output: Sequence[int], repaired: bool) -> Candidate:
        if self._fills_letters and self._loses_letters(output):
            text = decode_with_unknowns(self._target, output)
        else:
            text = self._target.decode(output).replace(UNKNOWN, " ")
        text = text if text.isprintable() else text.translate(_CONTROLS)
        return Candidate(score, Marked(text), repaired or self._loses_letters(output))

    def _fill_letters(self, candidate: Candidate, source_ids: Ids, source: str) -> Candidate:
        if UNKNOWN not in candidate.text.text:
            return candidate

        def score(variants: list[str]) -> list[float]:
            shown = Segment(source_ids, self._words, self._taught).shown
            texts = [v if self._taught else stand_ins.STAND_IN.sub("", v) for v in variants]
            pairs = [(shown, ids) for ids in stand_ins.encode(self._target, texts)]
            return list(map(sum, self._engine.score(self._leg, pairs)))

        text = fill_missing_letters(candidate.text.text, source, self._target, score)
        return candidate._replace(text=Marked(text))

    def _loses_letters(self, output: Sequence[int]) -> bool:
        """Return whether an imported model wrote its unknown piece, which decodes to nothing.

        Banning that piece is worse: the model then drops or changes the whole word.
        """
        return not self._target.byte_ids and self._target.special_ids.unk_id in output
