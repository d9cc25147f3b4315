"""Measure cross-lingual inference and sentence retrieval accuracy at each encoder layer.

Inference uses a classifier on frozen sentence vectors (Escolano et al., section 5.1).
"""

import copy
import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raymt.data.held_out import HeldOut
from raymt.data.readers.nli import LABELS, Example
from raymt.evaluation.probing.encoders import Encoders

log = logging.getLogger(__name__)

HIDDEN = 128

_BATCH = 128
_LEARNING_RATE = 1e-3
_MAX_EPOCHS = 50
_PATIENCE = 3  # epochs
_MIN_UPDATES = 50  # in an epoch; small data is gone through more than once
_VALID_EVERY = 10  # one premise in this many is held out for early stopping
CLASSIFIERS = 3  # seeds; how well one carries over to another language varies a good deal
MAX_CANDIDATES = 2000  # sentences that retrieval chooses among
_KEYS = {True: "accuracy", False: "untrained"}  # by whether the encoder is the trained one


@dataclass(frozen=True)
class Task:
    """Inference examples, with the vectors that one encoder layer gives their sentences."""

    vectors: Tensor  # [sentences, width]
    examples: Tensor  # [examples, 3]: the premise's row, the hypothesis's row and the label


def features(u: Tensor, v: Tensor) -> Tensor:
    """Combine premises and hypotheses, each [examples, width], into [examples, 4 * width]."""
    return torch.cat([u, v, (u - v).abs(), u * v], 1)


class Classifier:
    """A network with one hidden layer, which is trained on `task` as soon as it is built."""

    def __init__(self, task: Task, seed: int, device: torch.device) -> None:
        self._device = device
        sample = task.vectors[:: 1 + len(task.vectors) // 20_000].to(device).float()
        self._mean, self._scale = sample.mean(0), sample.std(0, correction=0) + 1e-4
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            layers = (
                nn.Linear(4 * len(self._mean), HIDDEN),
                nn.ReLU(),
                nn.Linear(HIDDEN, len(LABELS)),
            )
            self._network = nn.Sequential(*layers).to(device)
            with torch.enable_grad():
                self._fit(task)

    def accuracy(self, task: Task) -> float:
        """Return the percentage of a task's examples that get the right label."""
        right = self._all_logits(task).argmax(1).cpu() == task.examples[:, 2]
        return 100 * float(right.float().mean())

    def _fit(self, task: Task) -> None:
        """Train with early stopping, and keep the weights of the best epoch."""
        # A premise comes with several hypotheses, so examples are held out by premise.
        premises = task.examples[:, 0].unique()
        held_out = premises[torch.randperm(len(premises))[::_VALID_EVERY]]
        is_valid = torch.isin(task.examples[:, 0], held_out)
        valid, train = Task(task.vectors, task.examples[is_valid]), task.examples[~is_valid]
        optimiser = torch.optim.Adam(self._network.parameters(), _LEARNING_RATE, fused=True)
        best, best_epoch, weights = -1.0, 0, self._network.state_dict()
        passes = math.ceil(_MIN_UPDATES * _BATCH / max(len(train), _BATCH))
        for epoch in range(_MAX_EPOCHS):
            for _ in range(passes):
                for batch in train[torch.randperm(len(train))].split(_BATCH):
                    logits = self._logits(task.vectors, batch)
                    nn.functional.cross_entropy(logits, batch[:, 2].to(self._device)).backward()
                    optimiser.step()
                    optimiser.zero_grad()
            if (accuracy := self.accuracy(valid)) > best:
                best, best_epoch = accuracy, epoch
                weights = copy.deepcopy(self._network.state_dict())
            if epoch - best_epoch >= _PATIENCE:
                break
        self._network.load_state_dict(weights)

    @torch.no_grad()
    def _all_logits(self, task: Task) -> Tensor:
        return torch.cat([self._logits(task.vectors, part) for part in task.examples.split(4096)])

    def _logits(self, vectors: Tensor, examples: Tensor) -> Tensor:
        """Return logits of shape [examples, labels].

        Every language is standardised with the training language's mean and scale, so that the
        classifier adapts to a test language in no way.
        """
        u, v = (
            (vectors[examples[:, side]].to(self._device).float() - self._mean) / self._scale
            for side in (0, 1)
        )
        logits: Tensor = self._network(features(u, v))
        return logits


def inference_accuracy(
    encoders: Encoders,
    train: Sequence[Example],
    language: str,
    test: Mapping[str, Sequence[Example]],
) -> list[dict[str, Any]]:
    """Return a row of inference accuracy for each test language and encoder layer.

    The classifiers learn from `train` in `language`, and are applied to each language unchanged.
    """
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    for trained, key in _KEYS.items():
        log.info("Probing the %s encoders", "trained" if trained else "untrained")
        classifiers = [
            [Classifier(task, seed, encoders.device) for seed in range(CLASSIFIERS)]
            for task in _tasks(encoders, train, language, trained)
        ]
        for code, examples in test.items():
            commonest = Counter(example.label for example in examples).most_common(1)[0][1]
            tasks = _tasks(encoders, examples, code, trained)
            for layer, (task, own) in enumerate(zip(tasks, classifiers, strict=True), 1):
                scores = [classifier.accuracy(task) for classifier in own]
                row = rows.setdefault((code, layer), {"language": code, "layer": layer})
                row[key] = round(mean(scores), 2)
                if trained:
                    row["spread"] = round(max(scores) - min(scores), 2)
                row |= {"chance": round(100 * commonest / len(examples), 2), "pairs": len(examples)}
    return list(rows.values())


def target_note(result: Mapping[str, Any]) -> str:
    """Return a note on the target language that a probe's encoders were told, if any."""
    if not (target := result["target"]):
        return ""
    rows = result["results"] or result["retrieval"]
    note = f"The encoder is told that the target is {target}."
    if target in {row.get("language") or row["source"] for row in rows}:
        note += f" It never learned {target}-{target}, so {target} itself is at a disadvantage."
    return note


def _tasks(
    encoders: Encoders, examples: Sequence[Example], language: str, trained: bool
) -> list[Task]:
    """Encode each distinct sentence once, and return a classification task for each layer."""
    lines = list(dict.fromkeys(line for example in examples for line in example[:2]))
    row = {line: number for number, line in enumerate(lines)}
    triples = torch.tensor(
        [(row[premise], row[other], label) for premise, other, label in examples]
    )
    return [Task(layer, triples) for layer in encoders.vectors(lines, language, trained)]


def retrieval_accuracy(
    encoders: Encoders, text: HeldOut, languages: Sequence[str]
) -> list[dict[str, Any]]:
    """Return a row of retrieval accuracy for each direction and encoder layer.

    That is how often the nearest sentence in the other language, by cosine, is the translation.
    """
    every = {d: _distinct(text.pairs(d)) for d in permutations(languages, 2)}
    pairs = {direction: own for direction, own in every.items() if len(own) > 1}
    # Each language's sentences are encoded once. This gives each one's row among the vectors.
    lines: dict[str, dict[str, int]] = {code: {} for code in languages}
    for direction, own in pairs.items():
        for code, side in zip(direction, zip(*own, strict=True), strict=True):
            for line in side:
                lines[code].setdefault(line, len(lines[code]))
    vectors = cache(lambda code, trained: encoders.vectors(list(lines[code]), code, trained))
    rows = []
    for (source, target), own in pairs.items():
        left, right = [lines[source][a] for a, _ in own], [lines[target][b] for _, b in own]
        for layer in range(len(vectors(source, True))):
            row = {"source": source, "target": target, "layer": layer + 1}
            for trained, key in _KEYS.items():
                queries, found = vectors(source, trained)[layer], vectors(target, trained)[layer]
                row[key] = _top1_accuracy(queries[left], found[right])
            rows.append(row | {"chance": round(100 / len(own), 2), "pairs": len(own)})
    return rows


def _distinct(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Keep one pair for each sentence, since a repeated one would have no single right answer."""
    by_source = dict(reversed(pairs))
    by_target = {target: source for source, target in by_source.items()}
    return [(source, target) for target, source in by_target.items()][::-1][:MAX_CANDIDATES]


def _top1_accuracy(queries: Tensor, candidates: Tensor) -> float:
    """Return how often, in percent, row i is nearest to row i. Both are [sentences, width]."""
    a, b = (functional.normalize(side.float()) for side in (queries, candidates))
    correct = (a @ b.T).argmax(1) == torch.arange(len(a))
    return round(100 * float(correct.float().mean()), 2)
