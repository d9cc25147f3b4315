"""Communication between workers: the all-to-all, the all-reduce, and summing replicas' gradients.

There is one process group, and every rank must issue the same collectives in the same order.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from raymt.model.paths.sentences import to_device
from raymt.training.timing import Stopwatch

WAITING = "waiting"  # the stopwatch's key for time spent on other workers

Delivery = Callable[[], dict[int, Tensor]]  # waits for an exchange, and returns what arrived


class World:
    """One worker's view of the process group: its rank, its device and the collectives."""

    def __init__(self, device: torch.device, together: bool = False, node: str = "") -> None:
        """Use torch's default process group if `together`, and otherwise be the only worker."""
        self.rank = distributed.get_rank() if together else 0
        self.size = distributed.get_world_size() if together else 1
        self.device, self.node = device, node
        self.bytes_sent = 0
        self.stopwatch = Stopwatch(device)
        self.collective_count = 0  # collectives entered; heartbeats report it to find stalls
        self.has_started = False  # whether start-up, which may take long, is over

    def tensor(self, array: NDArray[Any]) -> Tensor:
        """Copy an array to the device, without waiting for the copy to finish."""
        return to_device(array, self.device)

    def exchange(
        self,
        routes: Mapping[int, tuple[int, int]],
        shapes: Mapping[int, Sequence[int]],
        outgoing: Mapping[int, Tensor],
        dtype: torch.dtype,
        crossing: bool = False,
    ) -> Delivery:
        """Start sending tensors along their (sender, receiver) routes, in one all-to-all.

        Every rank gives all the routes, the shapes of what it receives, and the tensors that it
        sends, under the same keys. Call the result to wait for this rank's tensors.

        If every route stays on one rank, all ranks skip the all-to-all. When all ranks pass
        `crossing`, it always takes place, and so each may give only its own routes.
        """
        self.collective_count += 1
        staying: dict[int, Tensor] = {}
        sent: list[tuple[int, int]] = []  # receiver and key
        due: list[tuple[int, int]] = []  # sender and key
        for key, (sender, receiver) in routes.items():
            if sender == receiver == self.rank:
                staying[key] = outgoing[key]
            elif sender == self.rank:
                sent.append((receiver, key))
            elif receiver == self.rank:
                due.append((sender, key))
        if not crossing and all(sender == receiver for sender, receiver in routes.values()):
            return lambda: staying
        sent.sort()
        due.sort()
        sizes = [math.prod(shapes[key]) for _, key in due]
        receiving, sending = [0] * self.size, [0] * self.size
        for (sender, _), size in zip(due, sizes, strict=True):
            receiving[sender] += size
        for receiver, key in sent:
            sending[receiver] += outgoing[key].numel()
        inbox = torch.empty(sum(sizes), dtype=dtype, device=self.device)
        outbox = torch.cat([inbox[:0], *(outgoing[key].flatten() for _, key in sent)])
        self.bytes_sent += outbox.nbytes
        work: Any = distributed.all_to_all_single(inbox, outbox, receiving, sending, async_op=True)

        def delivery() -> dict[int, Tensor]:
            with self.stopwatch.timing(WAITING):
                work.wait()
            # Copies are aligned as local tensors are, so kernels round them in the same way.
            parts = zip(due, inbox.split(sizes), strict=True)
            return staying | {key: part.view(*shapes[key]).clone() for (_, key), part in parts}

        return delivery

    def sum(self, *tensors: Tensor) -> None:
        """Sum each tensor over all ranks, in place."""
        self.collective_count += 1
        if self.size > 1 and tensors:
            with self.stopwatch.timing(WAITING):
                for work in [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                    work.wait()
            self.bytes_sent += sum(2 * t.nbytes * (self.size - 1) // self.size for t in tensors)

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's JSON value, in the order of the ranks. It is also a barrier."""
        self.collective_count += 1
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        content = np.frombuffer(json.dumps(value).encode(), np.uint8)
        lengths = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        lengths[self.rank] = len(content)
        distributed.all_reduce(lengths)
        padded = self.tensor(np.pad(content, (0, int(lengths.max()) - len(content))))
        everyone = [torch.empty_like(padded) for _ in range(self.size)]
        distributed.all_gather(everyone, padded)
        sized = zip(everyone, lengths.tolist(), strict=True)
        return [json.loads(part[:length].cpu().numpy().tobytes()) for part, length in sized]

    def barrier(self) -> None:
        self.gather(None)


def sum_replicas(
    world: World, owners: Mapping[str, Sequence[int]], gradients: Mapping[str, Tensor]
) -> None:
    """Sum the gradient of each replicated module over the ranks that own it, in place.

    All ranks give the same `owners`, and a flat gradient for each module that they own.
    """
    replicated = {name: ranks for name, ranks in owners.items() if len(ranks) > 1}
    world.sum(*(gradients[name] for name, ranks in replicated.items() if len(ranks) == world.size))
    among_some = {name: ranks for name, ranks in replicated.items() if len(ranks) < world.size}
    if not among_some:
        return

    # A reduce-scatter and an all-gather among the owners: each sums one slice of the gradient, and
    # then sends it to the others. A key encodes the module's number and the peer's rank.
    own: dict[int, Tensor] = {}
    theirs: dict[int, Tensor] = {}
    for number, (name, ranks) in enumerate(among_some.items()):
        if world.rank in ranks:
            parts = dict(zip(ranks, gradients[name].tensor_split(len(ranks)), strict=True))
            for peer in set(ranks) - {world.rank}:
                key = number * world.size + peer
                own[key], theirs[key] = parts[world.rank], parts[peer]
    for key, part in _swap(world, theirs, own).items():
        own[key] += part
    for key, part in _swap(world, own, theirs).items():
        theirs[key].copy_(part)


def _swap(
    world: World, sent: Mapping[int, Tensor], like: Mapping[int, Tensor]
) -> dict[int, Tensor]:
    """Send each key's tensor to its peer, and receive from it one of the shape in `like`."""
    # Even keys are the tensors that leave, and odd keys those that arrive.
    routes = {2 * key: (world.rank, key % world.size) for key in sent}
    routes |= {2 * key + 1: (key % world.size, world.rank) for key in sent}
    shapes = {2 * key + 1: part.shape for key, part in like.items()}
    outgoing = {2 * key: part for key, part in sent.items()}
    received = world.exchange(routes, shapes, outgoing, torch.float32, crossing=True)()
    return {key // 2: part for key, part in received.items()}
