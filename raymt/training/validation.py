"""Compute the validation loss and greedy BLEU of each direction."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from raymt.data.batching import Batch, group_by_length, pad
from raymt.languages import Direction, direction_name
from raymt.training.distributed_inference import (
    SEARCH_TOKENS,
    DistributedInference,
    InferenceRequest,
)
from raymt.training.worker import Worker

# Scores translations against references in a language. The caller supplies it, so that training
# does not need sacreBLEU.
Scorer = Callable[[Sequence[str], Sequence[str], str], float]

_SAMPLES = 3  # translations that are logged for each direction


@dataclass(frozen=True)
class Validation:
    """One validation's result. `details` are logged with it."""

    loss: float  # the mean over the directions that decide
    details: dict[str, Any]


class Validator:
    """Holds the validation sets as batches, and scores the workers' current weights on them."""

    def __init__(self, worker: Worker, scorer: Scorer | None) -> None:
        self._worker, self._scorer = worker, scorer
        self._sets = worker.plan.valid
        per_direction = [self._requests(valid.direction, valid.pairs) for valid in self._sets]
        # Directions take turns, so that each exchange has work for every worker.
        mixed = [item for turn in zip_longest(*per_direction) for item in turn if item]
        self._work = [request for request, _ in mixed]
        self._lines = [lines for _, lines in mixed]

    def run(self, translate: bool = True) -> Validation:
        """Compute the losses and, if `translate`, BLEU and samples. Every worker has to call it."""
        inference = DistributedInference(self._worker)
        totals: dict[Direction, float] = dict.fromkeys((v.direction for v in self._sets), 0.0)
        tokens: Counter[Direction] = Counter()
        for (direction, batch), loss in inference.answers(self._work, inference.loss):
            totals[direction] += loss
            tokens[direction] += batch.target_tokens
        losses = {direction: totals[direction] / tokens[direction] for direction in totals}
        deciding = [losses[valid.direction] for valid in self._sets if valid.decides]
        details = {"losses": {direction_name(d): loss for d, loss in losses.items()}}
        return Validation(
            sum(deciding) / len(deciding), details | (self._bleu(inference) if translate else {})
        )

    def _bleu(self, inference: DistributedInference) -> dict[str, Any]:
        """Translate the sets on all workers, and return BLEU and samples on rank 0."""
        outputs: dict[Direction, dict[int, list[int]]] = {v.direction: {} for v in self._sets}
        answers = inference.answers(self._work, inference.translation)
        for ((direction, _), translations), lines in zip(answers, self._lines, strict=True):
            outputs[direction].update(zip(lines, translations, strict=True))
        scores, samples = {}, {}
        for valid in self._sets if self._worker.world.rank == 0 else ():
            name, target = direction_name(valid.direction), valid.direction[1]
            vocabulary = self._worker.vocabulary(self._worker.architecture.vocabulary(target))
            text = {
                i: vocabulary.decode(ids) for i, ids in sorted(outputs[valid.direction].items())
            }
            if self._scorer:
                references = [valid.pairs[i][1] for i in text]
                scores[name] = self._scorer(list(text.values()), references, target)
            samples[name] = [[*valid.pairs[i], text[i]] for i in list(text)[:_SAMPLES]]
        supervised = [direction_name(valid.direction) for valid in self._sets if valid.decides]
        mean = (
            {"mean_bleu": round(sum(scores[name] for name in supervised) / len(supervised), 2)}
            if scores
            else {}
        )
        return {"bleu": scores, **mean, "samples": samples}

    def _requests(
        self, direction: Direction, pairs: list[tuple[str, str]]
    ) -> list[tuple[InferenceRequest, list[int]]]:
        """Batch a direction's pairs by length. Each request comes with its pairs' positions."""
        longest = self._worker.plan.row_filter.max_length - 1
        encoder, decoder = self._worker.architecture.halves(direction)
        sources, targets = (
            [ids[:longest] for ids in self._worker.vocabulary(half.vocabulary).encode(lines)]
            for half, lines in zip((encoder, decoder), zip(*pairs, strict=True), strict=True)
        )
        lengths = [max(len(a), len(b)) for a, b in zip(sources, targets, strict=True)]
        requests = []
        for lines in group_by_length(lengths, SEARCH_TOKENS):
            source = pad([sources[i] for i in lines], encoder.ids)
            target = pad([targets[i] for i in lines], decoder.ids)
            requests.append(((direction, Batch(source, target, encoder.ids, decoder.ids)), lines))
        return requests
