"""Read the text of a step's packs. It is a function of the seed and the step, and of no weights."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from raymt.buckets.transfers import fetch, fetch_folder
from raymt.data.batching import Batch, BatchStream, corrupt
from raymt.data.pairs import Pairs
from raymt.data.vocabulary import Vocabulary
from raymt.files import seed_of
from raymt.model.architectures import Half
from raymt.model.paths.sentences import Sentences
from raymt.planning.packing import Pack, make_packs
from raymt.planning.placement import Placement, waves
from raymt.planning.plan import TrainPlan
from raymt.planning.schedule import MicroBatch
from raymt.planning.tasks import Task
from raymt.training.augmenters import Augmenters

_OPEN_STREAMS = 1024  # each holds its batches' bounds and order


class InputRequest(NamedTuple):
    """A step, and how the worker's training path packs its micro-batches."""

    step: int
    max_microbatches: int  # in a pack
    bucketed: bool


@dataclass
class StepInputs:
    """A step's packs and waves, which are the same on every worker, and this worker's text.

    The text and the scales are keyed by a pack's index in `packs`.
    """

    packs: list[Pack]
    waves: list[list[int]]
    task_tokens: Counter[Task] = field(default_factory=Counter)
    sources: dict[int, Sentences] = field(default_factory=dict)
    targets: dict[int, Sentences] = field(default_factory=dict)
    # The targets as the input of the encoder that train.alignment draws the sources towards.
    teacher_sources: dict[int, Sentences] = field(default_factory=dict)
    scales: dict[int, float] = field(default_factory=dict)  # of each token's loss


class InputReader:
    """Reads one rank's text, and keeps its batch streams and augmenters between steps."""

    def __init__(
        self, plan: TrainPlan, placement: Placement, rank: int, device: torch.device
    ) -> None:
        self.plan, self.placement, self.rank, self.device = plan, placement, rank, device
        self.get_stream = lru_cache(_OPEN_STREAMS)(self._open_stream)
        self.get_vocabulary = cache(lambda name: Vocabulary.load(fetch(plan.vocabularies[name])))
        self.get_augmenter = Augmenters(plan, self.get_vocabulary).of
        self._fetch_folder = cache(fetch_folder)
        self._get_halves, self._augments = cache(plan.architecture.halves), cache(plan.augments)

    def fetch_pairs(self, corpus: str) -> Pairs:
        """Return a corpus's token stores and index, after fetching any that are in a bucket."""
        pairs = self.plan.corpora[corpus]
        for directory in (pairs.source, pairs.target, pairs.index):
            self._fetch_folder(directory)
        return pairs

    def read_step(self, request: InputRequest) -> StepInputs:
        plan, step = self.plan, request.step
        microbatches = plan.schedule.microbatches(step)
        tasks = [microbatch.task for microbatch in microbatches]
        needs = [plan.needs.by_task[task] for task in tasks]
        packs = make_packs(tasks, needs, self.placement, request.max_microbatches)
        pack_needs = [needs[pack.members[0]] for pack in packs]
        inputs = StepInputs(packs, waves(pack_needs, [pack.route for pack in packs]))

        # A task's loss is divided by all of its tokens, so the other replicas' share is read too.
        local = {index: pack for index, pack in enumerate(packs) if self.rank in pack.route}
        halves = {p.task: self._get_halves(p.task.direction) for p in local.values()}
        batches: dict[int, Batch] = {}
        for member, microbatch in enumerate(microbatches):
            if task_halves := halves.get(microbatch.task):
                batches[member] = self._read_batch(microbatch, task_halves, step, member)
                inputs.task_tokens[microbatch.task] += batches[member].target_tokens

        def pack_text(pack: Pack, half: Half, is_target: bool) -> Sentences:
            members = [batches[member] for member in pack.members]
            padded = [batch.target if is_target else batch.source for batch in members]
            # A micro-batch has the same dropout seed in any pack and on any worker.
            seeds = [seed_of(plan.settings.seed, step, n, half.side) for n in pack.members]
            return Sentences(padded, half.ids, half.side, seeds, self.device, request.bucketed)

        for index, pack in local.items():
            encoder, decoder = halves[pack.task]
            inputs.sources[index] = pack_text(pack, encoder, is_target=False)
            inputs.targets[index] = pack_text(pack, decoder, is_target=True)
            if teacher := plan.needs.teacher(pack.task):
                inputs.teacher_sources[index] = pack_text(pack, teacher, is_target=True)
            weight = microbatches[pack.members[0]].weight
            inputs.scales[index] = weight / inputs.task_tokens[pack.task]
        return inputs

    def _read_batch(
        self, microbatch: MicroBatch, halves: tuple[Half, Half], step: int, member: int
    ) -> Batch:
        """Read micro-batch number `member` of a step, with its noise or augmentation."""
        (encoder, decoder), task, seed = halves, microbatch.task, self.plan.settings.seed
        stream = self.get_stream(microbatch.corpus)
        batch = stream.batch(microbatch.number, encoder.ids, decoder.ids)
        if task.kind == "denoise":
            noisy = corrupt(batch.source, seed_of(seed, step, member, "noise"), encoder.ids)
            return dataclasses.replace(batch, source=noisy)
        if self._augments(task):
            augmenter = self.get_augmenter(microbatch.corpus, task.direction)
            return augmenter.augment(batch, seed_of(seed, step, member, "augment"))
        return batch

    def _open_stream(self, corpus: str) -> BatchStream:
        settings, pairs = self.plan.settings, self.fetch_pairs(corpus)
        seed = seed_of(settings.seed, corpus)
        return BatchStream(pairs, settings.batch_tokens, seed, settings.max_padding)
