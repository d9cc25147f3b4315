"""One worker's share of a run: its modules, and its view of the data."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import torch

from raymt.buckets.transfers import fetch
from raymt.languages import Direction
from raymt.model.backbones.base import Side
from raymt.model.device import keep_freed_memory
from raymt.model.forward import compute_dtype
from raymt.model.parameters import load_flat
from raymt.model.paths.packed import PackedPath
from raymt.planning.placement import Placement
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.fast_path import choose_packing, choose_updater
from raymt.training.inputs import InputReader, InputRequest, StepInputs
from raymt.training.module import Module
from raymt.training.offload import DiskStore, HostStore, OffloadedModule, OffloadStore
from raymt.training.optimisers import choose_optimiser
from raymt.training.prefetch import Prefetcher, count_input_processes

_LARGEST_KEPT = 1 << 22  # bytes; modules that come and go would leave the heap full of holes


class Worker:
    """Holds what one rank keeps between steps: its modules, optimiser and input.

    Creating one involves collectives, so all ranks must do it together.
    """

    def __init__(self, plan: TrainPlan, world: World, placement: Placement | None = None) -> None:
        self.plan = plan
        self.world = world
        self.architecture = plan.architecture
        self.backbone = plan.architecture.backbone
        nodes = world.gather(world.node)
        self.placement = placement or plan.place(world.size, nodes)
        self.reader = InputReader(plan, self.placement, world.rank, world.device)
        self.vocabulary = self.reader.get_vocabulary
        # A CPU worker's cores are all computing, and input takes little of its time.
        self.prefetcher: Prefetcher | None = None
        if world.device.type == "cuda":
            self.prefetcher = Prefetcher(
                self.reader, count_input_processes(nodes.count(world.node))
            )
        cluster = plan.cluster
        self.offloads = cluster.offload != "none"
        self.optimiser, self.optimiser_warning = choose_optimiser(
            cluster.kernels, plan.settings, world, self.offloads
        )
        self._store = _offload_store(plan, world.device)
        own = self.placement.modules_of(world.rank)
        self.modules = {name: self._create_module(name) for name in own}
        self.dtype = compute_dtype(plan.settings.precision, world.device)
        self.packing = choose_packing(plan, world, self.dtype, list(self.modules), self.optimiser)
        trainable = {name: self.modules[name] for name in own if name in plan.trainable}
        self.updater, self.updater_warning = choose_updater(
            plan, world, trainable, self.optimiser, self.packing
        )
        self.largest_packs: Counter[tuple[Direction, Side]] = Counter()  # in rows, so far
        self._last_read: tuple[InputRequest, StepInputs] | None = None

    def read_inputs(self, step: int) -> StepInputs:
        """Return a step's packs and text. The last are kept, since a checkpoint reruns its step."""
        packing = self.packing
        max_microbatches = packing.max_microbatches(self.plan.settings)
        request = InputRequest(step, max_microbatches, packing.path.bucketed)
        if not self._last_read or self._last_read[0] != request:
            self._last_read = request, (self.prefetcher or self.reader).read_step(request)
        return self._last_read[1]

    def fall_back_if_capture_failed(self) -> str | None:
        """Launch eagerly from now on if any worker's capture has failed, and return the warning.

        Every rank must call it.
        """
        if not self.packing.create_pool:
            return None
        error = self.packing.path.capture_error or (self.updater and self.updater.capture_error)
        if problem := next(filter(None, self.world.gather(error)), None):
            self.disable_graphs(problem)
            return self.packing.warning
        return None

    def disable_graphs(self, reason: str) -> None:
        """Free the CUDA graphs, and launch the same kernels eagerly."""
        packed = self.packing.packed
        self.packing = dataclasses.replace(
            self.packing,
            packed=packed and PackedPath(packed.backbone, packed.kernels),
            create_pool=None,
            graph_problem=reason,
        )
        if self.updater:
            self.updater.disable_graphs()

    def close(self) -> None:
        """End the input processes."""
        if self.prefetcher:
            self.prefetcher.close()

    def keep_only(self, names: Collection[str] = ()) -> None:
        """Free the device memory of all offloaded modules except those named."""
        if self.offloads:
            for name in self.modules.keys() - names:
                self.modules[name].release()

    def prepare_step(self, number: int) -> None:
        """Free the offloaded modules that this step does not use, and prefetch the next's."""
        if self.offloads:
            self.keep_only(self.plan.modules_in(number))
            for name in self.plan.modules_in(number + 1) & self.modules.keys():
                self.modules[name].prefetch(name in self.plan.trainable)

    def one_by_one(self, names: Iterable[str]) -> Iterator[tuple[str, Module]]:
        """Yield the named modules. If they are offloaded, one is on the device at a time."""
        self.keep_only()
        for name in names:
            yield name, self.modules[name]
            self.modules[name].release()

    def modules_to_save(self) -> list[str]:
        """Return the trainable modules that this worker saves, because it is their first owner."""
        owners = self.placement.owners
        trained = (name for name in self.modules if name in self.plan.trainable)
        return [name for name in trained if owners[name][0] == self.world.rank]

    def _create_module(self, name: str) -> Module:
        """Create a module with its stored weights if it has any, and else with random ones."""
        layout = self.architecture.layout(name)
        if name in self.plan.stored:
            flat = load_flat(fetch(self.plan.stored[name]), layout)
        else:
            flat = self.architecture.initial(name, self.plan.settings.seed)
        if self._store is None:
            return Module(layout, flat, self.optimiser, self.world.device)
        return OffloadedModule(layout, flat, self.optimiser, self.world.device, self._store)


def _offload_store(plan: TrainPlan, device: torch.device) -> OffloadStore | None:
    """Create the store that `cluster.offload` asks for, if any."""
    if plan.cluster.offload == "host":
        return HostStore(device)
    if plan.cluster.offload == "disk":
        keep_freed_memory(_LARGEST_KEPT)
        return DiskStore(Path(plan.cluster.scratch or plan.folder))
    return None
