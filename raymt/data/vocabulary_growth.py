"""Add pieces to a vocabulary for text that it spells badly. The old pieces keep their ids."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from itertools import groupby, islice, pairwise

import regex
from sentencepiece import SentencePieceProcessor

from raymt.data.vocabulary import Vocabulary

_SPACE = "\u2581"
_JOINABLE = regex.compile(rf"{_SPACE}?[\p{{L}}\p{{M}}]{{1,15}}")  # 16 is SentencePiece's own limit
_BYTE = regex.compile("<0x[0-9A-F]{2}>")
_RAREST = 2  # uses of a new piece


def grow_vocabulary(old: Vocabulary, lines: Sequence[str], most: int) -> Vocabulary:
    """Return the vocabulary with up to `most` more pieces, learned from `lines`.

    First come the characters that it spells in bytes. Then byte-pair encoding goes on from its own
    segmentation. A vocabulary of words gets the commonest words that it lacks.
    """
    from sentencepiece import sentencepiece_model_pb2  # which needs protobuf, unlike training

    model = sentencepiece_model_pb2.ModelProto.FromString(old.content)
    kind = model.trainer_spec.model_type
    words = Counter(word for line in lines for word in line.split(" ") if word)
    known = set(old.pieces)
    found: Iterator[tuple[str, int]]
    if kind == model.trainer_spec.WORD:
        found = ((_SPACE + word, count) for word, count in words.most_common())
    else:
        found = _subwords(old, words)
    new = (one for one in found if one[1] >= _RAREST and one[0] not in known)
    lowest, total = min(piece.score for piece in model.pieces), sum(map(len, lines))
    for rank, (text, count) in enumerate(dict(islice(new, most)).items(), 1):
        # BPE merges the pieces with the highest scores first. The other kinds have probabilities.
        is_bpe = kind == model.trainer_spec.BPE
        model.pieces.add(piece=text, score=lowest - rank if is_bpe else math.log(count / total))
    return Vocabulary(model.SerializeToString())


def _subwords(old: Vocabulary, words: Mapping[str, int]) -> Iterator[tuple[str, int]]:
    """Yield the unknown characters, and then the merges of pieces, the commonest first."""
    processor, known = SentencePieceProcessor(model_proto=old.content), set(old.pieces)
    spelled = [_spelling(processor.encode(word, out_type=str), known) for word in words]
    uses = list(words.values())
    characters: Counter[str] = Counter()
    for pieces, count in zip(spelled, uses, strict=True):
        for character in (piece for piece in pieces if piece not in known):
            characters[character] += count
    yield from ((c, count) for c, count in characters.most_common() if c.isprintable())

    counts: Counter[tuple[str, str]] = Counter()
    users: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    queue: list[tuple[int, tuple[str, str]]] = []

    def count_pairs(number: int, sign: int) -> set[tuple[str, str]]:
        pairs = [pair for pair in pairwise(spelled[number]) if _JOINABLE.fullmatch("".join(pair))]
        for pair in pairs:
            counts[pair] += sign * uses[number]
            users[pair].add(number)
        return set(pairs)

    changed = {pair for number in range(len(spelled)) for pair in count_pairs(number, 1)}
    while True:
        for pair in changed:
            heapq.heappush(queue, (-counts[pair], pair))
        while queue and -queue[0][0] != counts[queue[0][1]]:  # an entry from before a change
            heapq.heappop(queue)
        if not queue or counts[best := heapq.heappop(queue)[1]] < _RAREST:
            return
        yield "".join(best), counts[best]
        changed = set()
        for number in users.pop(best):
            changed |= count_pairs(number, -1)
            spelled[number] = _merged(spelled[number], best)
            changed |= count_pairs(number, 1)


def _spelling(pieces: Sequence[str], known: Container[str]) -> list[str]:
    """Return a word's pieces, with single characters in place of bytes and of unknown text."""
    spelling: list[str] = []
    for is_byte, run in groupby(pieces, lambda piece: bool(_BYTE.fullmatch(piece))):
        if is_byte:
            spelling += bytes(int(piece[1:-1], 16) for piece in run).decode()
        else:
            spelling += [part for piece in run for part in ([piece] if piece in known else piece)]
    return spelling


def _merged(pieces: Sequence[str], pair: tuple[str, str]) -> list[str]:
    result: list[str] = []
    for piece in pieces:
        if result and (result[-1], piece) == pair:
            result[-1] += piece
        else:
            result.append(piece)
    return result


def old_spellings(old: Vocabulary, grown: Vocabulary) -> list[list[int]]:
    """Return the old ids that spell each new piece, by the longest match from the left."""
    ids = {piece: number for number, piece in enumerate(old.pieces)}
    spellings = []
    for rest in grown.pieces[len(old) :]:
        own: list[int] = []
        while rest:
            size = next((n for n in range(len(rest), 0, -1) if rest[:n] in ids), 0)
            if size or not old.byte_ids:
                own.append(ids[rest[:size]] if size else old.special_ids.unk_id)
            else:
                own += [old.byte_ids[byte] for byte in rest[0].encode()]
            rest = rest[size or 1 :]
        spellings.append(own)
    return spellings
