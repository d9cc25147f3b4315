"""One training step, as every worker runs it: packs of micro-batches in waves, then one update."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
import torch
from torch import Tensor

from raymt.languages import Direction
from raymt.model.architectures import Half
from raymt.model.backbones.base import Side
from raymt.model.dropout import NO_DROPOUT, Dropout
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.paths.plain import EncoderBackward
from raymt.model.paths.sentences import Sentences
from raymt.model.paths.weights import FlatHalf
from raymt.planning.placement import WAVES_IN_FLIGHT
from raymt.planning.schedule import learning_rate
from raymt.planning.tasks import Task
from raymt.training.collectives import WAITING, Delivery
from raymt.training.gradients import StepWeights
from raymt.training.optimisers import clip_gradient
from raymt.training.timing import Stopwatch
from raymt.training.worker import Worker


@dataclass
class Usage:
    """What a step took on this worker."""

    seconds: dict[Direction, float] = field(default_factory=dict)  # of forward and backward work
    waiting: float = 0.0  # seconds in collectives
    operations: float = 0.0  # floating-point, in matrix products
    # The bytes kept for a backward pass, by packs that were the largest of their kind so far.
    activations: dict[tuple[Direction, Side], int] = field(default_factory=dict)


@dataclass(frozen=True)
class StepResult:
    """What all workers agree on after a step."""

    losses: list[tuple[Task, float, int]]  # by pack: summed NLL, and target tokens
    updated: bool  # false if a loss or a gradient was not finite
    stop: bool
    report: bool


class Step:
    """One update on one worker. A `pack` argument is an index into `packs`.

    For each wave the workers encode, exchange the states, decode and back-propagate, send the
    states' gradients back, and back-propagate through the encoders. Then they sum the replicas'
    gradients, agree that all is finite, and update their own modules.
    """

    def __init__(self, worker: Worker, number: int) -> None:
        self.worker, self.world, self.plan = worker, worker.world, worker.plan
        self.settings, self.path = worker.plan.settings, worker.packing.path
        self.number = number
        self._stopwatch = self.world.stopwatch = Stopwatch(self.world.device)
        worker.prepare_step(number)
        self.inputs = worker.read_inputs(number)
        self.packs = self.inputs.packs
        self.halves = [worker.architecture.halves(pack.task.direction) for pack in self.packs]
        self.shapes = {i: self.path.states_shape(text) for i, text in self.inputs.sources.items()}
        running = [self.halves[i][side] for side in (0, 1) for i in self._mine(side)]
        all_halves = [half for halves in self.halves for half in halves]
        self.weights = StepWeights(worker, running, all_halves)
        self.losses = torch.zeros(len(self.packs), device=self.world.device)
        self.usage = Usage()
        self._backward: dict[int, EncoderBackward] = {}  # of encoders that await their gradients

    def run(self, stop: bool = False, report: bool = False) -> StepResult:
        """Compute the gradients and update the modules, unless something is not finite.

        `stop` and `report` are this worker's requests. The result has them if any worker made them.
        """
        self.launch(stop, report)
        return self.wait()

    def launch(self, stop: bool = False, report: bool = False) -> None:
        """Do what `run` does. If the worker has a device updater, only queue the device's work."""
        grads, updater = self.gradients(), self.worker.updater
        rate = learning_rate(self.settings, self.number, self.plan.rewarm)
        if updater:
            grads = updater.sort_gradients(grads)
        norms, is_skipped = self._reduce_summary(grads, stop, report)
        if updater:
            updater.update(grads, norms, is_skipped, rate)
        elif not is_skipped:
            for (name, grad), norm in zip(grads.items(), norms.tolist(), strict=True):
                self.worker.modules[name].update(
                    clip_gradient(grad, norm, self.settings.clip), rate
                )
        del self.weights  # free the gradients, since the next step may start before `wait`

    def wait(self) -> StepResult:
        """Return the result of `launch` and complete `usage`, once the device has the losses."""
        seconds = self._stopwatch.read()  # its last span ends after the summary's copy
        self.usage.waiting = seconds[WAITING]
        self.usage.seconds = {p.task.direction: seconds[p.task.direction] for p in self.packs}
        count, values = len(self.packs), self._summary.tolist()
        losses, tokens = values[:count], map(int, values[count : 2 * count])
        stops, reports, _, is_skipped = values[2 * count :]
        return StepResult(
            losses=list(zip((pack.task for pack in self.packs), losses, tokens, strict=True)),
            updated=not is_skipped,
            stop=stops > 0,
            report=reports > 0,
        )

    def rehearse(self) -> StepResult:
        """Run the step without its update, to see whether it is finite."""
        self._reduce_summary(self.gradients(), False, False)
        return self.wait()

    @fastest_matmul()
    def gradients(self) -> dict[str, Tensor]:
        """Return the whole step's gradient for each of this worker's modules that is in it."""
        waves = self.inputs.waves
        flights: list[Sequence[list[int]]] = list(batched(waves, WAVES_IN_FLIGHT))
        if self.world.size == 1:  # there is no exchange to hide, so one pack at a time saves memory
            flights = [[[pack]] for wave in waves for pack in wave]
        for flight in flights:
            # Each call ends by starting an exchange, which runs beside the next wave's work.
            states = [self._encode(wave) for wave in flight]
            grads = [self._decode(wave, sent()) for wave, sent in zip(flight, states, strict=True)]
            for sent in grads:
                for pack, grad in sorted(sent().items()):
                    with self.world.stopwatch.timing(self.packs[pack].task.direction):
                        self._backward.pop(pack)(grad)
        return self.weights.finish()

    def _encode(self, wave: list[int]) -> Delivery:
        """Run this worker's encoders of a wave, and start sending the states to the decoders."""
        outgoing = {}
        for pack in self._mine(0, wave):
            with self.world.stopwatch.timing(self.packs[pack].task.direction):
                outgoing[pack] = self._run_encoder(pack)
        routes = {pack: self.packs[pack].route for pack in wave}
        return self.world.exchange(routes, self.shapes, outgoing, self.worker.dtype)

    def _decode(self, wave: list[int], states: dict[int, Tensor]) -> Delivery:
        """Run this worker's decoders of a wave, and start sending the states' gradients back."""
        # A frozen encoder needs no gradient, so none is computed or sent.
        back = {
            pack: self.packs[pack].route[::-1]
            for pack in wave
            if self.plan.learns(self.halves[pack][0])
        }
        outgoing = {}
        for pack in self._mine(1, wave):
            with self.world.stopwatch.timing(self.packs[pack].task.direction):
                if (grad := self._run_decoder(pack, states.pop(pack))) is not None:
                    outgoing[pack] = grad
        return self.world.exchange(back, self.shapes, outgoing, self.worker.dtype)

    def _run_encoder(self, pack: int) -> Tensor:
        half = self.halves[pack][0]
        encoder, before = self._prepare(pack, half)
        source = self.inputs.sources[pack]
        states, backward = self.path.encode(encoder, source, self._create_dropouts(source, half))
        self._record_usage(pack, half, before)
        if self.plan.learns(half):
            self._backward[pack] = backward
        return states

    def _run_decoder(self, pack: int, states: Tensor) -> Tensor | None:
        """Decode and back-propagate. Return the states' gradient, unless the encoder is frozen."""
        encoder, half = self.halves[pack]
        source, target = self.inputs.sources[pack], self.inputs.targets[pack]
        decoder, before = self._prepare(pack, half)
        self.losses[pack], backward = self.path.decode(
            *(decoder, states, source, target, self._create_dropouts(target, half)),
            *(self.plan.learns(encoder), self.settings.label_smoothing, self.inputs.scales[pack]),
        )
        self._record_usage(pack, half, before)
        states_grad = backward()
        if states_grad is not None and (teacher := self.plan.needs.teacher(self.packs[pack].task)):
            states_grad += self._alignment_grad(pack, states, teacher)
        return states_grad

    def _alignment_grad(self, pack: int, states: Tensor, teacher: Half) -> Tensor:
        """Return the gradient that draws a source's mean state to the teacher's for its target."""
        source, target = self.inputs.sources[pack], self.inputs.teacher_sources[pack]
        path, dropouts = self.path, [NO_DROPOUT] * len(target.seeds)
        goal, _ = path.encode(self.weights.teacher(teacher), target, dropouts)
        states = states.detach().requires_grad_()
        gaps = path.sentence_means(states, source) - path.sentence_means(goal, target)
        # A sentence weighs as much as the mean length of its micro-batch's targets.
        weights = [np.full(len(mask), mask.sum() / len(mask), np.float32) for mask in target.masks]
        distance = gaps.square().mean(1) @ self.world.tensor(np.concatenate(weights))
        scale = self.settings.alignment * self.inputs.scales[pack]
        return torch.autograd.grad(distance * scale, states)[0]

    def _prepare(self, pack: int, half: Half) -> tuple[FlatHalf, int | None]:
        """Return a half's weights and, if this is its largest pack so far, the bytes now in use.

        Smaller packs are not measured, since glibc takes milliseconds to count its heap.
        """
        weights, decoding = self.weights.of(half), half.side == "decoder"
        self.path.prepare(weights, decoding)
        key, largest = (self.packs[pack].task.direction, half.side), self.worker.largest_packs
        rows = self.inputs.sources[pack].rows + decoding * self.inputs.targets[pack].rows
        if rows <= largest[key]:
            return weights, None
        largest[key] = rows
        return weights, self.path.count_allocated_bytes()

    def _record_usage(self, pack: int, half: Half, allocated_before: int | None) -> None:
        """Add a half's activations and operations to the usage, at the end of its forward pass."""
        if allocated_before is not None:
            key = self.packs[pack].task.direction, half.side
            self.usage.activations[key] = self.path.count_allocated_bytes() - allocated_before
        tokens = self.inputs.sources[pack].count, self.inputs.targets[pack].count
        pieces = self.worker.architecture.sizes[half.vocabulary]
        # Going back costs as much again for the inputs' gradients, and again for the weights'.
        backward = half.side == "decoder" or self.plan.learns(half)
        multiple = 1 + backward + self.weights.of(half).trainable_share
        forward = self.worker.backbone.operations(half.side, *tokens, pieces)
        self.usage.operations += multiple * forward

    def _reduce_summary(
        self, grads: dict[str, Tensor], stop: bool, report: bool
    ) -> tuple[Tensor, Tensor]:
        """Share the losses and flags in one small all-reduce, and start copying them to the host.

        Return the norms of `grads`, and a scalar that is 1 if any worker has a loss or a gradient
        that is not finite, and otherwise 0.
        """
        # The vector holds each pack's loss, each pack's target tokens, the two flags, and the sum
        # of the gradients' norms.
        count = len(self.packs)
        known = np.zeros(count + 2, np.float32)
        for pack in self._mine(1):
            known[pack] = self.inputs.targets[pack].count
        known[count:] = stop, report
        norms = _compute_norms(list(grads.values())) if grads else self.losses[:0]
        shared = torch.cat([self.losses, self.world.tensor(known), norms.sum()[None]])
        self.world.sum(shared)
        is_skipped = (shared.sum() * 0).nan_to_num_(1.0)  # infinity times 0 is NaN too
        with self._stopwatch.timing("summary"):
            self._summary = torch.cat([shared, is_skipped[None]]).to("cpu", non_blocking=True)
        return norms, is_skipped

    def _mine(self, side: int, wave: list[int] | None = None) -> list[int]:
        """Return the packs whose encoder (side 0) or decoder (side 1) runs on this worker."""
        packs = range(len(self.packs)) if wave is None else wave
        return [pack for pack in packs if self.packs[pack].route[side] == self.world.rank]

    def _create_dropouts(self, text: Sentences, half: Half) -> list[Dropout]:
        """Return a Dropout for each of a pack's micro-batches. A frozen half has no dropout."""
        rate = self.worker.architecture.settings.dropout
        return text.create_dropouts(rate if self.plan.learns(half) else 0.0)


def _compute_norms(vectors: list[Tensor]) -> Tensor:
    """Return the vectors' norms, by the fastest method for their device."""
    if vectors[0].is_cpu:
        return torch.stack([vector.dot(vector) for vector in vectors]).sqrt()
    return torch.stack(torch._foreach_norm(vectors))
