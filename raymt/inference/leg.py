"""Translate marked sentences along one leg: mask their spans, search, and put the spans back."""

from collections.abc import Sequence
from functools import partial

from raymt.config.schema import DecodeSettings
from raymt.data.casing import Casing
from raymt.data.spans import Marked
from raymt.data.vocabulary import Vocabulary
from raymt.inference.candidates import Candidate, best_joins
from raymt.inference.engines import Engine
from raymt.inference.lines import LegTranslator
from raymt.inference.stand_in_search import StandInSearch
from raymt.inference.text.masking import MaskedSentence
from raymt.inference.text.pipeline import TextOptions, split_marked
from raymt.inference.text.sentences import has_words, space_in
from raymt.inference.text.verbatim import VerbatimWords
from raymt.languages import Direction


def leg_translator(
    engine: Engine, settings: DecodeSettings, options: TextOptions, count: int
) -> LegTranslator:
    """Return what translates a line's legs. Only the last gives `count` candidates, or inflects."""

    def along(leg: Direction, texts: list[Marked], is_last: bool) -> list[list[Candidate]]:
        wanted = count if is_last else 1
        return translate_leg(engine, leg, texts, settings, options, wanted, inflects=is_last)

    return along


def translate_leg(
    engine: Engine,
    leg: Direction,
    texts: Sequence[Marked],
    settings: DecodeSettings,
    options: TextOptions,
    count: int = 1,
    inflects: bool = True,
) -> list[list[Candidate]]:
    """Return up to `count` candidates for each text, best first. Each has all of the text's spans.

    The texts are split again, since a pivot's may have more sentences than its source had. If
    `inflects`, a model that was trained with hints may add an ending to a term.
    """
    groups = {text: split_marked(text, leg[0], options.split) for text in dict.fromkeys(texts)}
    sentences = list(dict.fromkeys(sentence for own in groups.values() for sentence in own))
    search = StandInSearch(engine, leg, settings, options, count)
    if options.protect == "auto":
        source, target = map(Casing, engine.vocabularies(leg), leg)
        taught = engine.knows_stand_ins(leg)
        mark = VerbatimWords(engine.vocabularies(leg)[0]).mark
        can_spell = partial(_can_spell, engine.vocabularies(leg))
        masked = {
            own: MaskedSentence(mark(own), (source, target), taught, can_spell) for own in sentences
        }
        done = _translate_masked(masked, search, count, inflects and taught, 3 if taught else 4)
    else:
        done = {sentence: [Candidate(0.0, sentence)] for sentence in sentences}
        worded = [own for own in sentences if options.split == "none" or has_words(own.text)]
        done.update(zip(worded, search([sentence.text for sentence in worded]), strict=True))
    space = space_in(leg[1])
    joined = {
        text: best_joins([done[s] for s in own], space, count) for text, own in groups.items()
    }
    return [joined[text] for text in texts]


def _can_spell(vocabularies: Sequence[Vocabulary], text: str) -> bool:
    """Return whether `text` survives encoding and decoding in each vocabulary."""
    return all(own.decode(own.encode([text])[0]) == text for own in vocabularies)


def _translate_masked(
    masked: dict[Marked, MaskedSentence],
    search: StandInSearch,
    count: int,
    inflects: bool,
    attempt_count: int,
) -> dict[Marked, list[Candidate]]:
    """Translate each sentence until some output keeps the spans that the model reads as text.

    Each attempt masks the spans that the previous one lost, and the last attempt masks all.
    """
    done = {own: [Candidate(0.0, m.copied())] for own, m in masked.items() if not m.has_words}
    for remaining_attempts in reversed(range(attempt_count)):
        todo = {own: sentence for own, sentence in masked.items() if own not in done}
        sources = [sentence.source() for sentence in todo.values()]
        outputs = search(sources, [sentence.has_spans for sentence in todo.values()])
        for (own, sentence), found in zip(todo.items(), outputs, strict=True):
            results = [(c, sentence.restore(c.text.text, inflects)) for c in found]
            whole = [(c, result) for c, result in results if not result.lost]
            if whole := [(c, result) for c, result in whole if not result.invents] or whole:
                done[own] = [
                    Candidate(c.score, result.translation, c.repaired or result.repaired)
                    for c, result in whole[:count]
                ]
            else:
                sentence.mask(results[0][1].lost if remaining_attempts > 1 else None)
    return done
