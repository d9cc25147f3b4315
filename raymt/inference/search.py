"""Batched beam search. Each sentence has its own cap and stop, so its batch does not affect it."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from raymt.config.schema import DecodeSettings
from raymt.data.vocabulary import Vocabulary
from raymt.model.backbones.base import Backbone, HalfWeights
from raymt.model.dropout import NO_DROPOUT

GREEDY = DecodeSettings(beam=1)

_BLOCK = 64  # values in a block of `_top`
# The host reads the results back after every so many pieces, since each read waits for the GPU.
_LOOK_EVERY = {"cpu": 1, "cuda": 8}

Scored = tuple[float, list[int]]  # a hypothesis: its score, and its pieces without EOS
# Pieces that are otherwise banned, and how often each output may have each [sentences, pieces].
Quota = tuple[list[int], Tensor]


def length_cap[Length: (int, Tensor)](source_length: Length) -> Length:
    """Return the most pieces that an output may have, including EOS."""
    return 3 * source_length + 10


@torch.no_grad()
def beam_search(
    backbone: Backbone,
    decoder: HalfWeights,
    vocabulary: Vocabulary,
    states: Tensor,
    source_mask: Tensor,
    settings: DecodeSettings,
    quota: Quota | None = None,
) -> list[list[Scored]]:
    """Return each sentence's finished hypotheses, best first.

    `states` are [sentences, length, width], and `source_mask` is false at their padding. A
    hypothesis's score is its log-probability over its length to the power `length_penalty`. A
    sentence is done once `beam` hypotheses have ended and no open one scores above the best of
    them. Until results are next read back it stays in the batch, where it can end no more
    hypotheses.
    """
    beam, device, size = settings.beam, states.device, len(decoder.output)
    *primer, bos_id = decoder.ids.decoder_bos_id, *decoder.ids.prompt
    eos_id = decoder.ids.eos_id
    rules = _Rules(vocabulary, eos_id, settings.no_repeat, quota, device)
    cache = backbone.start(decoder, states, source_mask)
    if primer:
        given = torch.tensor(primer, device=device).expand(len(states), -1)
        backbone.decode(decoder, given, cache, NO_DROPOUT)
    results: list[list[Scored]] = [[] for _ in states]

    # Over the sentences that are still open:
    sentences = torch.arange(len(states), device=device)
    caps = length_cap(source_mask.sum(1))
    best = torch.full((len(states),), -math.inf, device=device)
    ended, done = torch.zeros_like(caps), torch.zeros_like(caps, dtype=torch.bool)
    scores = torch.zeros(len(states), 1, device=device)  # [open, beam]; one beam at first
    tokens = torch.full((len(states), 1), bos_id, device=device)  # [open * beam, length]
    lowest_cap = int(caps.min())
    unread: list[tuple[Tensor, Tensor]] = []  # for each length, endings' scores and their pieces

    while len(sentences):
        # Score every next piece of every hypothesis, and take twice the beam: half may be EOS.
        length, width = tokens.shape[1], scores.shape[1]
        outputs = backbone.decode(decoder, tokens[:, -1:], cache, NO_DROPOUT)[:, 0]
        log_probs = decoder.log_probs(outputs)
        room = (caps - length).repeat_interleave(width) if length + 1 >= lowest_cap else None
        rules.apply(log_probs, tokens, sentences, room)
        log_probs += scores.view(-1, 1)
        top, choice = _top(log_probs.view(len(sentences), -1), 2 * beam)
        rows = choice // size + width * torch.arange(len(sentences), device=device)[:, None]
        pieces = choice % size

        # Record the candidates among the best `beam` that end here.
        penalty = length**settings.length_penalty
        no_ending = (pieces != eos_id) | done[:, None]
        endings = top.masked_fill(no_ending, -math.inf)[:, :beam] / penalty
        unread.append((endings, tokens[rows[:, :beam], 1:]))
        ended += (endings > -math.inf).sum(1)
        best = best.maximum(endings.amax(1))

        # Go on with the best that do not end. At each read-back, drop the sentences that are done.
        scores, place = top.masked_fill(pieces == eos_id, -math.inf).topk(beam)
        done |= ((ended >= beam) & (best >= scores[:, 0] / penalty)) | (length >= caps)
        rows, pieces, dropped = rows.gather(1, place), pieces.gather(1, place), False
        if length % _LOOK_EVERY[device.type] == 0:
            _collect(unread, sentences, results)
            going = (~done).nonzero()[:, 0]
            if dropped := len(going) < len(sentences):
                cache.keep_sentences(going)
                sentences, caps, best, ended, done, scores, rows, pieces = (
                    x[going] for x in (sentences, caps, best, ended, done, scores, rows, pieces)
                )
                lowest_cap = min(caps.tolist(), default=0)
        tokens = torch.cat([tokens[rows.flatten()], pieces.view(-1, 1)], 1)
        if beam > 1 or dropped:
            cache.keep_beams(rows.flatten())
    return [
        sorted(outputs, key=lambda scored: -scored[0]) or [(-math.inf, [])] for outputs in results
    ]


def _collect(
    unread: list[tuple[Tensor, Tensor]], sentences: Tensor, results: list[list[Scored]]
) -> None:
    """Move the outputs that have ended from the device to `results`, all lengths at once."""
    lengths = [pieces.shape[2] for _, pieces in unread]
    scores = torch.stack([scores for scores, _ in unread])  # [lengths, sentences, beam]
    pieces = torch.stack([functional.pad(p, (0, lengths[-1] - p.shape[2])) for _, p in unread])
    ending = scores.isfinite().nonzero(as_tuple=True)
    found = ending[0], sentences[ending[1]], scores[ending], pieces[ending]
    for step, sentence, score, output in zip(*(part.tolist() for part in found), strict=True):
        results[sentence].append((score, output[: lengths[step]]))
    unread.clear()


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return `values.topk(count)`, faster on a CPU by searching only the best blocks."""
    blocks = values.shape[1] // _BLOCK
    if not values.is_cpu or blocks < 2 * count:
        return values.topk(count)
    whole = blocks * _BLOCK
    best = values[:, :whole].unflatten(1, (blocks, _BLOCK)).amax(2).topk(count).indices
    inside = (best[:, :, None] * _BLOCK + torch.arange(_BLOCK)).flatten(1)
    places = torch.cat([inside, torch.arange(whole, values.shape[1]).expand(len(values), -1)], 1)
    top, among = values.gather(1, places).topk(count)
    return top, places.gather(1, among)


class _Rules:
    """Bans next pieces: special tokens, repeats, EOS while blank, and all but EOS at the cap."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        eos_id: int,
        no_repeat: int,
        quota: Quota | None,
        device: torch.device,
    ) -> None:
        self._eos_id, self._no_repeat = eos_id, no_repeat
        rationed = quota[0] if quota else []
        banned = [number for number in vocabulary.unwritable if number not in rationed]
        self._unwritable = torch.tensor(banned, device=device)
        self._quota = quota and (torch.tensor(rationed, device=device), quota[1].to(device))
        self._invisible = torch.zeros(len(vocabulary), dtype=torch.bool, device=device)
        self._invisible[vocabulary.invisible] = True

    def apply(
        self, log_probs: Tensor, tokens: Tensor, sentences: Tensor, room: Tensor | None
    ) -> None:
        """Set the banned pieces of `log_probs` [rows, vocabulary] to minus infinity.

        `sentences` numbers those that are still open. `room` is how many more pieces each row may
        take before EOS, or None if no row is near its cap.
        """
        log_probs.index_fill_(1, self._unwritable, -math.inf)
        if self._quota:
            pieces, most = self._quota
            limits = most[sentences].repeat_interleave(len(tokens) // len(sentences), 0)
            spent = (tokens[:, :, None] == pieces).sum(1) >= limits
            log_probs[:, pieces] = log_probs[:, pieces].masked_fill(spent, -math.inf)
        if 0 < (size := self._no_repeat) < tokens.shape[1]:
            grams = tokens[:, 1:].unfold(1, size, 1)  # [rows, places, size]
            begun = tokens[:, None, tokens.shape[1] - size + 1 :]
            repeats = (grams[:, :, :-1] == begun).all(2)
            log_probs.scatter_add_(1, grams[:, :, -1], torch.where(repeats, -math.inf, 0.0))
        blank = self._invisible[tokens[:, 1:]].all(1)
        log_probs[:, self._eos_id].masked_fill_(blank, -math.inf)
        if room is not None:
            log_probs.masked_fill_((blank & (room == 1))[:, None] & self._invisible, -math.inf)
            end = log_probs[:, self._eos_id].clone()
            log_probs.masked_fill_((room == 0)[:, None], -math.inf)
            log_probs[:, self._eos_id] = end
