"""Build the result of `raymt plan`: what a config would train, where, and at what cost."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from raymt.data.batching import mean_batch
from raymt.data.held_out import spread
from raymt.data.pairs import Pairs
from raymt.errors import RaymtError
from raymt.planning.corpora import total_dropped
from raymt.planning.forecast import Forecast, forecast
from raymt.planning.notes import garbled_notes, notes_on
from raymt.planning.pack_size import expected_pack_tokens
from raymt.planning.plan import TrainPlan
from raymt.planning.prepare import PreparedRun
from raymt.planning.resumption import Resumption
from raymt.planning.tasks import REVERSED, Task

_GOOD_BALANCE = 0.8  # with workers at least this busy, no advice is given
_WORTH_SAYING = 1.1  # a setting is suggested if it multiplies the balance by this much
_SYNTHETIC_FILL = 0.9  # of train.batch_tokens, assumed for pairs that do not exist yet
_SAMPLE_SIZE = (
    100  # sets of pairs that are really cut into batches; the rest are estimated from them
)


class _MeanBatch(NamedTuple):
    source_tokens: float
    target_tokens: float
    per_epoch: int  # batches; 0 for synthetic data, whose size is not known yet


class _BatchEstimates:
    """Estimate the mean batch of each of a run's corpora.

    Cutting every set of pairs into batches would take too long with thousands of directions. So
    only a sample of all sizes is cut, and each other set is scaled from one of about its size.
    """

    def __init__(self, prepared: PreparedRun) -> None:
        plan = prepared.plan
        self._corpora, self._counts = plan.corpora, prepared.corpora.counts
        self._budget, padding = plan.settings.batch_tokens, plan.settings.max_padding
        self._synthetic = {synthesis.key for phase in plan.phases for synthesis in phase.syntheses}
        # Both directions of a language pair have the same index, and the same number of batches.
        real = {p.index: p for p in plan.corpora.values() if p.index in self._counts}
        by_size = sorted(real.values(), key=lambda pairs: self._counts[pairs.index].rows)
        self._sample = spread(by_size, _SAMPLE_SIZE)
        self._sample_rows = [self._counts[pairs.index].rows for pairs in self._sample]
        self._sampled = {pairs.index for pairs in self._sample}
        self._cut = cache(
            lambda index: mean_batch(real[index], self._budget, padding)[2]
        )  # batches
        self._known: dict[str, _MeanBatch] = {}

    def of(self, corpus: str) -> _MeanBatch:
        """Return the mean batch of the corpus with this key."""
        if corpus not in self._known:
            self._known[corpus] = self._estimate(corpus)
        return self._known[corpus]

    def _estimate(self, corpus: str) -> _MeanBatch:
        if corpus.removesuffix(REVERSED) in self._synthetic:
            return _MeanBatch(_SYNTHETIC_FILL * self._budget, _SYNTHETIC_FILL * self._budget, 0)
        pairs = self._corpora[corpus]
        source, target = self._counts[pairs.index].tokens
        if pairs.source.name > pairs.target.name:  # an index has its sides in sorted order
            source, target = target, source
        batches = self._batches_per_epoch(pairs)
        return _MeanBatch(source / batches, target / batches, batches)

    def _batches_per_epoch(self, pairs: Pairs) -> int:
        if pairs.index in self._sampled:
            return self._cut(pairs.index)
        own = self._counts[pairs.index]
        nearest = min(bisect_left(self._sample_rows, own.rows), len(self._sample) - 1)
        similar = self._sample[nearest].index
        scaled = self._cut(similar) * own.padded / self._counts[similar].padded
        return max(1, round(scaled))


def plan_report(prepared: PreparedRun) -> dict[str, Any]:
    """Predict a run's tokens, memory and traffic, as `raymt plan --json` gives them."""
    notes = garbled_notes(prepared.run) + notes_on(prepared)
    plan, config = prepared.plan, prepared.run.config
    batches = _BatchEstimates(prepared)
    predict = _forecaster(prepared, batches)
    expected, tasks = predict(), _task_rows(prepared, batches)
    return {
        "action": prepared.run.action,
        "architecture": config.model.architecture,
        "steps": config.train.steps,
        "bridge": prepared.curriculum.bridge,
        "islands": [list(group) for group in prepared.curriculum.islands.groups],
        "parameters": sum(plan.sizes.values()),
        "target_tokens": sum(task["target_tokens"] for task in tasks),
        "directions": tasks,
        **asdict(expected),
        "notes": notes + _idle_notes(prepared, expected, predict) + _refusal_notes(prepared),
    }


def target_tokens(prepared: PreparedRun) -> int:
    """Estimate how many target tokens the whole run will train on."""
    return sum(task["target_tokens"] for task in _task_rows(prepared, _BatchEstimates(prepared)))


def _forecaster(prepared: PreparedRun, batches: _BatchEstimates) -> Callable[..., Forecast]:
    """Return a function that forecasts the run. Its keywords replace fields of the plan."""
    cluster, precision = prepared.run.config.cluster, prepared.run.config.train.precision
    on_gpus = cluster.uses_gpus(torch.cuda.is_available())
    value_bytes = 2 if precision == "bf16" or (precision == "auto" and on_gpus) else 4
    offloaded = cluster.offload == "disk" or (cluster.offload == "host" and on_gpus)
    pack_tokens = expected_pack_tokens(prepared.plan, value_bytes, on_gpus)

    def predict(**changes: Any) -> Forecast:
        plan = replace(prepared.plan, **changes)
        return forecast(
            plan,
            cluster.workers,
            source_tokens=lambda corpus: batches.of(corpus).source_tokens,
            state_bytes=value_bytes,
            offloaded=offloaded,
            pack_size=max(1, pack_tokens // plan.settings.batch_tokens),
        )

    return predict


def _task_rows(prepared: PreparedRun, batches: _BatchEstimates) -> list[dict[str, Any]]:
    """Return each task's data, share of the batches, epochs and tokens, supervised tasks first."""
    plan = prepared.plan
    scheduled = plan.schedule.batches()
    total = scheduled.total()
    # The batches that each task reads, by corpus. Back-translation has new corpora in each phase.
    reads: dict[Task, dict[str, int]] = {task: {} for task in plan.tasks}
    for phase in plan.phases:
        for task in phase.tasks:
            reads[task] |= {key: scheduled[key] for key, _ in task.corpora}

    index = {code: i for i, code in enumerate(prepared.run.languages)}

    def order(task: Task) -> tuple[bool, str, int, int]:
        return task.kind != "supervised", task.kind, index[task.source], index[task.target]

    rows = []
    for task in sorted(reads, key=order):
        parts = prepared.curriculum.parts[task.direction] if task.kind == "supervised" else []
        read = sum(reads[task].values())
        per_epoch = sum(batches.of(key).per_epoch for key, _ in task.corpora)
        tokens = sum(count * batches.of(key).target_tokens for key, count in reads[task].items())
        rows.append(
            {
                "source": task.source,
                "target": task.target,
                "kind": task.kind,
                "pairs": sum(part.size for part in parts) or None,
                "dropped": total_dropped(parts),
                "share": round(read / total, 4),
                "epochs": round(read / per_epoch, 2) if per_epoch else None,
                "target_tokens": round(tokens),
            }
        )
    return rows


def _refusal_notes(prepared: PreparedRun) -> list[str]:
    """Say so if the output folder holds something that this config could not resume."""
    resumption = Resumption(prepared.run)
    try:
        resumption.check()
        resumption.check_inputs(prepared.fingerprints())
    except RaymtError as error:
        return [f"Training would be refused. {error}"]
    return []


def _idle_notes(
    prepared: PreparedRun, expected: Forecast, predict: Callable[..., Forecast]
) -> list[str]:
    """If workers would idle, try the settings that could keep them busy, and name the best."""
    if expected.balance >= _GOOD_BALANCE:
        return []
    options = _settings_to_try(prepared.plan, len(expected.workers))
    balances = {name: predict(**changes).balance for name, changes in options.items()}
    best = max(balances, key=balances.__getitem__)
    advice = f"{best} would cut that to {1 - balances[best]:.0%}."
    if balances[best] < _WORTH_SAYING * expected.balance:
        advice = "Lower cluster.workers."
    idle = f"The workers would idle for {1 - expected.balance:.0%} of each step."
    if prepared.plan.settings.schedule == "sequential":
        idle += (
            " The sequential schedule trains one direction at a time, so only the owners of its "
            "encoder and decoder work, and they take turns."
        )
    return [f"{idle} {advice}"]


def _settings_to_try(plan: TrainPlan, workers: int) -> dict[str, dict[str, Any]]:
    """Return changes to the plan that may cut idle time, by the override that would make each."""
    train, cluster = plan.settings, plan.cluster
    options: dict[str, dict[str, Any]] = {}
    if cluster.replicas == "never":
        options["cluster.replicas=auto"] = {"cluster": replace(cluster, replicas="auto")}
    if train.schedule == "sequential":
        options["train.schedule=rounds"] = {"settings": replace(train, schedule="rounds")}
    # Twice the micro-batches, or enough for every worker to get one.
    enough = math.ceil(workers / len(plan.schedule.microbatches(0)))
    for factor in sorted({2, max(2, enough)}):
        accumulate, tokens = train.accumulate * factor, train.batch_tokens // factor
        hint = f"with train.batch_tokens={tokens} for the same update"
        options[f"train.accumulate={accumulate} ({hint})"] = {
            "settings": replace(train, accumulate=accumulate)
        }
    return options
