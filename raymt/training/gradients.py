"""Give a step its weights, and collect its gradients in one flat buffer for each module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raymt.model.architectures import Half
from raymt.model.backbones.base import SIDES, Side
from raymt.model.paths.weights import FlatHalf, FlatWeights
from raymt.planning.plan import generated_gradient_sizes
from raymt.training.collectives import sum_replicas
from raymt.training.worker import Worker


class StepWeights:
    """One step's weights, with a gradient buffer for each side that uses a module.

    Each side adds to its own in the schedule's order, and the two are added once at the end. So the
    sum does not depend on how encoding and decoding interleave on a worker.
    """

    def __init__(self, worker: Worker, running: Sequence[Half], all_halves: Sequence[Half]) -> None:
        """Generate the step's layers. `running` are this worker's halves among `all_halves`."""
        self._worker, self._trainable = worker, worker.plan.trainable
        self._used = sorted(
            {name for half in all_halves for name in half.modules} & self._trainable
        )
        self._modules: dict[tuple[str, Side | None], FlatWeights] = {}
        # Generated layers, by their half and by whether it acts as a teacher.
        self._layers: dict[tuple[Half, bool], FlatWeights] = {}
        self._generated: list[tuple[str, Tensor, Tensor]] = []  # generator, layers, their gradient

        self._summed = generated_gradient_sizes(worker.plan, all_halves)
        groups = self._by_generator(all_halves if self._summed else running)
        for (generator, _), halves in groups.items():
            if generator in worker.modules:
                self._generate(halves)

    def of(self, half: Half) -> FlatHalf:
        """Return a half's weights, with buffers for those that are trainable."""
        return self._assemble(half, half.side)

    def teacher(self, half: Half) -> FlatHalf:
        """Return a half that gets no gradient, even if its modules learn elsewhere in the step."""
        if half.context and (half, True) not in self._layers:
            architecture = self._worker.architecture
            (flat,) = architecture.generate([half], lambda name: self._flat(name, None).leaves)
            self._layers[half, True] = FlatWeights(architecture.layer_layouts[half.side], flat)
        return self._assemble(half, None)

    def finish(self) -> dict[str, Tensor]:
        """Return this worker's modules' flat gradients, summed over replicas. A collective."""
        world, owners = self._worker.world, self._worker.placement.owners
        outputs = {name: grad.view(-1) for name, _, grad in self._generated}
        sum_replicas(world, {name: owners[name] for name, n in self._summed.items() if n}, outputs)
        for _, layers, grad in self._generated:
            layers.backward(grad)
        grads = {name: self._total(name) for name in self._used if name in self._worker.modules}
        sum_replicas(world, {n: owners[n] for n in self._used if n not in self._summed}, grads)
        return grads

    def _assemble(self, half: Half, side: Side | None) -> FlatHalf:
        """Return a half's weights with that side's gradient buffers, or with none for a teacher."""
        layers = [self._layers[half, side is None]] if half.context else []
        layers += [self._flat(name, side) for name in half.stored_layers]
        embedding, output = self._flat(half.embedding, side), self._flat(half.output, side)
        bias = self._flat(half.output_bias, side) if half.output_bias else None
        return FlatHalf(tuple(layers), embedding, output, bias)

    def _total(self, name: str) -> Tensor:
        """Return the sum of a module's buffers, which is zero for a replica that got no work."""
        uses = (self._modules.get((name, side)) for side in SIDES)
        buffers = [use.grad for use in uses if use and use.grad is not None]
        first, *others = buffers or [torch.zeros_like(self._worker.modules[name].flat)]
        return first.add_(others[0]) if others else first

    def _by_generator(self, halves: Sequence[Half]) -> dict[tuple[str, bool], list[Half]]:
        """Group generated halves by their generator and whether their layers need a gradient."""
        groups: dict[tuple[str, bool], list[Half]] = {}
        for half in dict.fromkeys(halves):
            if half.context:
                learns = not self._trainable.isdisjoint([half.generator, *half.context])
                groups.setdefault((half.generator, learns), []).append(half)
        return groups

    def _generate(self, halves: list[Half]) -> None:
        """Generate one generator's halves, once a step however many micro-batches use them."""
        architecture, side = self._worker.architecture, halves[0].side
        layers = architecture.generate(halves, lambda name: self._flat(name, side).leaves)
        layout = architecture.layer_layouts[side]
        grad = torch.zeros_like(layers) if layers.requires_grad else None
        if grad is not None:
            self._generated.append((halves[0].generator, layers, grad))
        for i, half in enumerate(halves):
            own = None if grad is None else grad[i]
            self._layers[half, False] = FlatWeights(layout, layers[i].detach(), own)

    def _flat(self, name: str, side: Side | None) -> FlatWeights:
        """Return a module with that side's gradient buffer, or with none if frozen or no side."""
        key = name, side if name in self._trainable else None
        if key not in self._modules:
            module = self._worker.modules[name]
            grad = torch.zeros_like(module.flat) if key[1] else None
            self._modules[key] = FlatWeights(module.layout, module.flat, grad)
        return self._modules[key]
