"""Predict each worker's memory, traffic and idle time, without training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from raymt.model.architectures import Half
from raymt.model.backbones.base import SIDES
from raymt.model.parameters import hidden_matrices
from raymt.planning.packing import Pack, make_packs
from raymt.planning.placement import (
    SIDE_COSTS,
    WAVES_IN_FLIGHT,
    Route,
    duration,
    sample_for_routing,
    waves,
)
from raymt.planning.plan import TrainPlan, generated_gradient_sizes
from raymt.planning.schedule import MicroBatch

_FLOAT = 4  # bytes in an fp32 value


@dataclass(frozen=True)
class WorkerForecast:
    """The predicted costs of one worker."""

    modules: list[str]
    parameters: int
    memory: dict[str, int]  # bytes of weights, gradients, optimiser state and activations
    traffic: int  # bytes sent in an average step
    busy: float  # the share of a step that it computes for


@dataclass(frozen=True)
class Forecast:
    """The predicted costs of a run, beside those of data-parallel training of the same model."""

    workers: list[WorkerForecast]
    replicas: dict[str, int]  # the number of owners of each module that has several
    balance: float  # the workers' mean `busy`
    traffic: int  # bytes that all workers send in an average step
    # If every worker held every module, and all-reduced those in a step:
    data_parallel_traffic: int
    data_parallel_memory: int
    data_parallel_balance: float


def forecast(
    plan: TrainPlan,
    workers: int,
    source_tokens: Callable[[str], float],
    state_bytes: int,
    offloaded: bool,
    pack_size: int,
) -> Forecast:
    """Predict each worker's memory, traffic and share of the work, from sampled steps.

    `source_tokens` gives the source tokens in a corpus's mean batch. `state_bytes` is the size of
    an activation: 2 in bf16 and 4 in fp32. `offloaded` says whether idle modules leave the device,
    and `pack_size` is the most micro-batches in a pack.
    """
    simulation = _Simulation(plan, workers, source_tokens, state_bytes, pack_size)
    # If there are too many samples to route, the offset picks others than placement was fitted to.
    step_size = len(plan.schedule.microbatches(0))
    steps = sample_for_routing(plan.schedule.sample_steps(), step_size, offset=1)
    for step in steps:
        simulation.add_step(step)

    placement, by_worker = simulation.placement, []
    for worker in range(workers):
        modules = placement.modules_of(worker)
        by_worker.append(
            WorkerForecast(
                modules=modules,
                parameters=sum(plan.sizes[name] for name in modules),
                memory=simulation.memory(worker, offloaded),
                traffic=int(simulation.sent[worker] / len(steps)),
                busy=round(float(simulation.work[worker] / simulation.time), 3),
            )
        )
    mean_work = simulation.work.mean()
    return Forecast(
        workers=by_worker,
        replicas={name: len(owners) for name, owners in placement.owners.items() if owners[1:]},
        balance=round(float(mean_work / simulation.time), 3),
        traffic=sum(worker.traffic for worker in by_worker),
        data_parallel_traffic=simulation.data_parallel_sent // len(steps),
        data_parallel_memory=simulation.data_parallel_memory(),
        data_parallel_balance=round(float(mean_work / simulation.data_parallel_time), 3),
    )


def state_values(plan: TrainPlan, module: str) -> int:
    """Return the number of values in a trainable module's optimiser state.

    AdamW keeps two for each weight, or three with AMSGrad. Muon keeps one.
    """
    by_muon = 0
    if plan.settings.optimiser == "muon":
        matrices = hidden_matrices(plan.architecture.layout(module))
        by_muon = sum(math.prod(shape) for _, shape in matrices)
    return by_muon + (2 + plan.settings.amsgrad) * (plan.architecture.size(module) - by_muon)


class _Simulation:
    """Route steps as the workers would, and count what they cost. Every array is [workers].

    Work and time are in the units of `SIDE_COSTS`, where encoding one micro-batch costs 1.
    """

    def __init__(
        self,
        plan: TrainPlan,
        workers: int,
        source_tokens: Callable[[str], float],
        state_bytes: int,
        pack_size: int,
    ) -> None:
        self._plan, self._workers, self._source_tokens = plan, workers, source_tokens
        self._state_bytes, self._pack_size = state_bytes, pack_size
        self._halves = cache(plan.architecture.halves)
        self._state = {name: state_values(plan, name) for name in plan.trainable}
        self.placement = plan.place(workers)

        # Sums over the steps.
        self.work = np.zeros(workers)
        self.sent = np.zeros(workers)  # bytes
        self.time = self.data_parallel_time = self.data_parallel_sent = 0

        # Maxima over the steps.
        self._used_parameters = np.zeros(workers)  # in the modules that one step uses
        self._gradients = np.zeros(workers)  # in the trainable ones among those
        self._data_parallel_gradients = 0
        self._encoded = np.zeros(workers)  # micro-batches that wait for their backward pass
        self._decoded = np.zeros(workers)  # micro-batches in one pass through a decoder

    def add_step(self, step: int) -> None:
        plan = self._plan
        microbatches = plan.schedule.microbatches(step)
        tasks = [microbatch.task for microbatch in microbatches]
        needs = [plan.needs.by_task[task] for task in tasks]
        packs = make_packs(tasks, needs, self.placement, self._pack_size)
        route_of = {member: pack.route for pack in packs for member in pack.members}
        routes = [route_of[member] for member in range(len(microbatches))]
        halves = {half for task in tasks for half in self._halves(task.direction)}
        modules = {name for half in halves for name in half.modules}

        self._count_work(routes)
        self._count_state_traffic(microbatches, routes)
        self._count_gradient_traffic(modules & plan.trainable, halves)
        self._count_parameters(modules)
        self._count_activations(packs)

    def memory(self, worker: int, offloaded: bool) -> dict[str, int]:
        """Return a worker's peak bytes of weights, gradients, optimiser state and activations."""
        plan, modules = self._plan, self.placement.modules_of(worker)
        used = int(self._used_parameters[worker])
        states = [self._state[name] for name in modules if name in plan.trainable]
        if offloaded:  # a step's modules are resident, and one module's optimiser state at a time
            resident, optimised = used, max(states, default=0)
        else:
            resident, optimised = sum(plan.sizes[name] for name in modules), sum(states)
        bf16_copies = self._state_bytes * used if self._state_bytes < _FLOAT else 0
        encoder, decoder = map(plan.architecture.backbone.activations, SIDES)  # values a token
        per_token = self._encoded[worker] * encoder + self._decoded[worker] * decoder
        activations = per_token * plan.settings.batch_tokens
        return {
            "weights": _FLOAT * resident + bf16_copies,
            "gradients": int(_FLOAT * self._gradients[worker]),
            "optimiser": _FLOAT * optimised,
            "activations": int(self._state_bytes * activations) if modules else 0,
        }

    def data_parallel_memory(self) -> int:
        """Return the peak bytes of a worker that holds every module, and runs whole packs."""
        plan = self._plan
        weights = sum(plan.sizes.values())
        optimiser = sum(self._state.values())
        per_token = sum(map(plan.architecture.backbone.activations, SIDES))
        activations = per_token * int(self._decoded.max()) * plan.settings.batch_tokens
        in_fp32 = weights + self._data_parallel_gradients + optimiser
        return _FLOAT * in_fp32 + self._state_bytes * activations

    def _count_work(self, routes: Sequence[Route]) -> None:
        for route in routes:
            for worker, cost in zip(route, SIDE_COSTS, strict=True):
                self.work[worker] += cost
        self.time += duration(routes)
        self.data_parallel_time += sum(SIDE_COSTS) * math.ceil(len(routes) / self._workers)

    def _count_state_traffic(
        self, microbatches: Sequence[MicroBatch], routes: Sequence[Route]
    ) -> None:
        """Count the encoder states that go to another worker, and their gradients coming back."""
        width = self._plan.architecture.settings.width
        for microbatch, (encoding, decoding) in zip(microbatches, routes, strict=True):
            if encoding != decoding:
                states = self._source_tokens(microbatch.corpus) * width * self._state_bytes
                self.sent[encoding] += states
                encoder, _ = self._halves(microbatch.task.direction)
                if self._plan.learns(encoder):
                    self.sent[decoding] += states

    def _count_gradient_traffic(self, trainable: set[str], halves: set[Half]) -> None:
        """Count the sums of replicas' gradients. Each of n owners sends 2(n - 1)/n of one."""
        sizes, summed = self._plan.sizes, generated_gradient_sizes(self._plan, halves)
        for name in trainable:
            owners = list(self.placement.owners[name])
            values = summed.get(name, sizes[name])
            self.sent[owners] += 2 * _FLOAT * values * (len(owners) - 1) / len(owners)
            self.data_parallel_sent += 2 * _FLOAT * sizes[name] * (self._workers - 1)

    def _count_parameters(self, modules: set[str]) -> None:
        trainable = modules & self._plan.trainable
        self._used_parameters = np.maximum(self._used_parameters, self._held(modules))
        self._gradients = np.maximum(self._gradients, self._held(trainable))
        whole = sum(self._plan.sizes[name] for name in trainable)
        self._data_parallel_gradients = max(self._data_parallel_gradients, whole)

    def _count_activations(self, packs: Sequence[Pack]) -> None:
        """Count the micro-batches whose activations a worker holds at once.

        An encoder keeps them for all the waves in flight, and a decoder for one pack. A single
        worker has one pack in flight.
        """
        needs = [self._plan.needs.by_task[pack.task] for pack in packs]
        first_waves = waves(needs, [pack.route for pack in packs])[:WAVES_IN_FLIGHT]
        in_flight = [packs[index] for wave in first_waves for index in wave]
        if self._workers == 1:
            in_flight = [max(packs, key=lambda pack: len(pack.members))]
        encoding = [pack.route[0] for pack in in_flight for _ in pack.members]
        self._encoded = np.maximum(self._encoded, np.bincount(encoding, minlength=self._workers))
        for pack in packs:
            decoding = pack.route[1]
            self._decoded[decoding] = max(self._decoded[decoding], len(pack.members))

    def _held(self, modules: set[str]) -> NDArray[np.float64]:
        """Return how many of these modules' parameters each worker holds."""
        held = np.zeros(self._workers)
        for name in modules:
            held[list(self.placement.owners[name])] += self._plan.sizes[name]
        return held
