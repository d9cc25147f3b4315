"""Group piece ids into words, and link the words of a sentence pair through a lexicon."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from raymt.data import stand_ins
from raymt.data.lexicon import Floats, Lexicon
from raymt.data.spans import WORD
from raymt.data.token_store import Ints
from raymt.data.vocabulary import Vocabulary

_IN_A_WORD = regex.compile(WORD, regex.V1)
_WEAKEST = 0.04  # Dice coefficient; weaker links between pieces are dropped
SURE = 0.2  # from this Dice coefficient on, a link is taken for a translation
_TENSION = 2.0  # how strongly links are drawn to the diagonal
_CACHED_WORDS = 1 << 14  # encoded words for each vocabulary
# A piece continues a word if its start has a flag in common with the end of the previous piece.
_LETTER, _SPACE = 1, 2
_UNLINKED = -2  # not adjacent to any word index


class Segmentation(NamedTuple):
    """The words of padded sentences. Word indices count on through the rows."""

    tokens: Ints  # [rows, width]
    word_indices: Ints  # [rows, width], of each token's word
    positions: Floats  # [rows, width], of each token's word, as a fraction of its sentence
    columns: list[int]  # by word index, where the word starts; EOS and padding count as words


class Words:
    """Groups the piece ids of one vocabulary into words and punctuation marks.

    In a script without spaces, each piece is a word.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        characters = stand_ins.WRITTEN + stand_ins.HINT
        ids = stand_ins.ids_of(vocabulary, characters)
        self.stand_ins = dict(zip(ids, characters, strict=True))
        self._not_literal = {vocabulary.special_ids.unk_id, *vocabulary.byte_ids[0x80:]}
        self._encode_word = lru_cache(_CACHED_WORDS)(lambda word: vocabulary.encode([word])[0])

    @cached_property
    def texts(self) -> list[str]:
        """Each piece's text. A byte stands for the kind of character that it starts, if any."""
        texts = [piece.replace("\u2581", " ") for piece in self.vocabulary.pieces]
        for byte, number in enumerate(self.vocabulary.byte_ids):
            kind = "" if byte < 0xC0 else "x" if 0xC2 < byte < 0xE2 else "."
            texts[number] = chr(byte) if byte < 0x80 else kind
        return texts

    @cached_property
    def is_ending(self) -> NDArray[np.bool_]:
        """Whether each piece is one or two letters inside a word of an alphabet, such as -en."""
        return np.array([len(t) < 3 and t.isalpha() and t < "\u0900" for t in self.texts])

    @cached_property
    def _flags(self) -> tuple[NDArray[np.bool_], NDArray[np.uint8], NDArray[np.uint8]]:
        """For each piece: whether it has text, the flags of its start, and those of its end."""
        edges = {text[:1] for text in self.texts} | {text[-1:] for text in self.texts}
        letters = {edge: _LETTER if _IN_A_WORD.match(edge) else 0 for edge in edges}
        starts = np.array([letters[text[:1]] | _SPACE for text in self.texts], np.uint8)
        starts[list(self.stand_ins)] = 0
        ends = [_SPACE if text == " " else letters[text[-1:]] for text in self.texts]
        return np.array(list(map(bool, self.texts))), starts, np.array(ends, np.uint8)

    def _find_starts(self, ids: Ints) -> NDArray[np.bool_]:
        """Return whether each piece in a sequence starts a word. One without text does not."""
        has_text, starts, ends = self._flags
        is_start = has_text.take(ids)
        indices = is_start.nonzero()[0]
        ids = ids.take(indices)
        is_start[indices[1:]] = (ends.take(ids[:-1]) & starts.take(ids[1:])) == 0
        return is_start

    def bounds(self, ids: Sequence[int]) -> list[int]:
        """Return the index at which each word starts, and then the end of the last."""
        is_start = self._find_starts(np.array(ids, np.int64))
        is_start[:1] = True
        return [*is_start.nonzero()[0].tolist(), len(ids)]

    def split(self, ids: Sequence[int]) -> list[list[int]]:
        return [list(ids[start:stop]) for start, stop in pairwise(self.bounds(ids))]

    def segment(self, tokens: Ints, eos_id: int) -> Segmentation:
        """Find the words of sentences [rows, width], each of which ends in EOS and padding."""
        rows, width = tokens.shape
        is_eos = tokens == eos_id
        is_start = self._find_starts(tokens.ravel()).reshape(rows, width) | is_eos
        is_start[:, 0] = True
        indices = is_start.cumsum().reshape(rows, width) - 1
        numbers = indices - indices[:, :1]
        return Segmentation(
            tokens,
            indices,
            numbers / numbers[is_eos][:, None],
            (is_start.ravel().nonzero()[0] % width).tolist(),
        )

    def text(self, ids: Sequence[int]) -> str:
        texts = self.texts
        return "".join([texts[number] for number in ids])

    def decode(self, ids: Sequence[int]) -> str:
        """Return `vocabulary.decode(ids)`, by concatenation if each piece's text is literal."""
        if self._not_literal.isdisjoint(ids):
            return self.text(ids).strip(" ")
        return self.vocabulary.decode(ids)

    def encode(self, text: str) -> list[int]:
        """Return the piece ids of `text`. No piece spans a space, so words are cached singly."""
        ids: list[int] = []
        for word in text.split(" "):
            ids += self._encode_word(word)
        return ids

    def reencode(self, ids: list[int], old: str, new: str) -> list[int]:
        """Return the ids of the text `new`, given the `ids` of `old`, by encoding what differs."""
        texts, old_words, new_words = self.texts, old.split(" "), new.split(" ")
        starts = [index for index, number in enumerate(ids) if texts[number][:1] == " "]
        if not len(starts) == len(old_words) == len(new_words):
            return self.encode(new)
        ids, stop = ids.copy(), len(ids)
        for number in reversed(range(len(starts))):
            if old_words[number] != new_words[number]:
                ids[starts[number] : stop] = self._encode_word(new_words[number])
            stop = starts[number]
        return ids


class Links(NamedTuple):
    """Pairs of words that translate each other, as word indices, sorted by the source's."""

    sources: Ints
    targets: Ints
    is_sure: NDArray[np.bool_]  # whether the Dice coefficient is above `SURE`


def strong_links(lexicon: Lexicon) -> Lexicon:
    """Return a lexicon's stronger links, with Dice coefficients in place of their counts."""
    sources, targets, counts = lexicon
    totals = np.bincount(sources, counts)[sources] + np.bincount(targets, counts)[targets]
    dice = 2 * counts / (totals + 1)  # the 1 weakens links between pieces that were seen once
    kept = dice > _WEAKEST
    return Lexicon(sources[kept], targets[kept], dice[kept])


class WordLinker:
    """Links the words of a direction's sentence pairs, strongest first (competitive linking)."""

    def __init__(self, links: Lexicon, words: tuple[Words, Words]) -> None:
        """`links` are a result of `strong_links`."""
        # Endings such as -s and -en go together, but say nothing about their words.
        kept = np.flatnonzero(
            ~(words[0].is_ending[links.sources] | words[1].is_ending[links.targets])
        )
        kept = kept[links.sources[kept].argsort(kind="stable")]
        # The lexicon's entries as compressed sparse rows, with a row for each source piece.
        self._counts = np.bincount(links.sources[kept], minlength=len(words[0].texts))
        self._stops = self._counts.cumsum()
        self._targets, dice = links.targets[kept], links.counts[kept]
        self._costs, self._is_sure = -np.log(dice), dice > SURE

    def link(self, source: Segmentation, target: Segmentation) -> Links:
        """Return the links between the words of each row's sides. A compound may have several."""
        sources, targets, is_sure = self._rank_candidates(source, target)
        of_source, of_target = [_UNLINKED] * len(source.columns), [_UNLINKED] * len(target.columns)
        accepted = []
        candidates = zip(sources.tolist(), targets.tolist(), is_sure.tolist(), strict=True)
        for rank, (i, j, sure) in enumerate(candidates):
            # A linked word takes another link only if that is sure and adjacent to its last one.
            if of_source[i] == _UNLINKED:
                if of_target[j] != _UNLINKED and not (sure and abs(of_target[j] - i) == 1):
                    continue
            elif not (sure and of_target[j] == _UNLINKED and abs(of_source[i] - j) == 1):
                continue
            of_source[i], of_target[j] = j, i
            accepted.append(rank)
        kept = np.fromiter(accepted, np.int64, len(accepted))
        kept = kept[sources[kept].argsort(kind="stable")]
        return Links(sources[kept], targets[kept], is_sure[kept])

    def _rank_candidates(
        self, source: Segmentation, target: Segmentation
    ) -> tuple[Ints, Ints, NDArray[np.bool_]]:
        """Return the fields of `Links` for each lexicon entry that a row matches, best first."""
        pieces, width = source.tokens.ravel(), target.tokens.shape[1]
        counts = self._counts[pieces]
        in_source = np.arange(len(pieces)).repeat(counts)
        entries = (self._stops[pieces] - counts.cumsum())[in_source] + np.arange(len(in_source))
        rows = in_source // source.tokens.shape[1]
        is_match = target.tokens.take(rows, 0) == self._targets[entries][:, None]
        cells = is_match.ravel().nonzero()[0]
        matches = cells // width
        entries, in_source = entries[matches], in_source[matches]
        in_target = cells + (rows[matches] - matches) * width
        distances = np.abs(source.positions.take(in_source) - target.positions.take(in_target))
        order = (self._costs[entries] + _TENSION * distances).argsort(kind="stable")
        return (
            source.word_indices.take(in_source[order]),
            target.word_indices.take(in_target[order]),
            self._is_sure[entries[order]],
        )
