"""Score and translate batches across the workers, for validation and for synthetic data."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from raymt.data.batching import Batch
from raymt.inference.search import GREEDY, beam_search
from raymt.languages import Direction
from raymt.model.architectures import Half
from raymt.model.backbones.base import HalfWeights, cast_module
from raymt.model.forward import autocast, decode, encode
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.loss import negative_log_likelihood
from raymt.training.worker import Worker

SEARCH_TOKENS = 4000  # the most padded tokens in one request

_REQUESTS_A_WORKER = 8  # in one exchange

InferenceRequest = tuple[Direction, Batch]


class DistributedInference:
    """Runs each half on a worker that holds it, with no gradients.

    Its calls are collective: every rank makes the same requests, and gets every answer.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        # A search has ever new shapes, and a CPU would compile a bf16 product for each.
        self._dtype = torch.float32 if worker.world.device.type == "cpu" else worker.dtype
        self._ready: dict[Half, HalfWeights] = {}
        dtype = self._dtype  # a closure over `self` would keep offloaded modules alive in a cycle
        self._tensors = cache(lambda name: cast_module(worker.modules[name].tensors, dtype))

    def answers(
        self,
        requests: Iterable[InferenceRequest],
        answer: Callable[[InferenceRequest, Tensor], Any],
    ) -> Iterator[tuple[InferenceRequest, Any]]:
        """Yield each request with its answer, in order.

        `answer` is `translation` or `loss`. It runs on the decoder's worker, is given the encoder's
        states, and returns something that JSON can hold.
        """
        requests = iter(requests)
        while chunk := list(islice(requests, _REQUESTS_A_WORKER * self._worker.world.size)):
            with (
                torch.no_grad(),
                fastest_matmul(),
                autocast(self._worker.world.device, self._dtype),
            ):
                states = self._encode(chunk)
                mine = [(index, answer(chunk[index], states[index])) for index in sorted(states)]
            everyone = dict(pair for part in self._worker.world.gather(mine) for pair in part)
            yield from ((request, everyone[index]) for index, request in enumerate(chunk))

    def translation(self, request: InferenceRequest, states: Tensor) -> list[list[int]]:
        """Return each sentence's greedy translation, as piece ids."""
        direction, batch = request
        half = self._worker.architecture.half("decoder", direction)
        mask = self._worker.world.tensor(batch.source) != batch.source_ids.pad_id
        vocabulary = self._worker.vocabulary(half.vocabulary)
        found = beam_search(
            self._worker.backbone, self._weights(half), vocabulary, states, mask, GREEDY
        )
        return [outputs[0][1] for outputs in found]

    def loss(self, request: InferenceRequest, states: Tensor) -> float:
        """Return the batch's summed negative log-likelihood."""
        direction, batch = request
        decoder = self._weights(self._worker.architecture.half("decoder", direction))
        source, target = map(self._worker.world.tensor, (batch.source, batch.target))
        mask, pad_id = source != batch.source_ids.pad_id, decoder.ids.pad_id
        outputs = decode(self._worker.backbone, decoder, states, mask, target)
        labels, bias = target.flatten(), decoder.output_bias
        return float(negative_log_likelihood(outputs, decoder.output, labels, pad_id, bias))

    def _weights(self, half: Half) -> HalfWeights:
        if half not in self._ready:
            if self._worker.offloads:
                self._ready.clear()
                self._tensors.cache_clear()
                self._worker.keep_only(half.modules)
            weights = self._worker.architecture.weights(half, self._tensors)
            self._ready[half] = weights.cast(self._dtype)
        return self._ready[half]

    def _encode(self, chunk: list[InferenceRequest]) -> dict[int, Tensor]:
        """Encode this worker's requests, and return the states of those that it has to decode."""
        worker, world = self._worker, self._worker.world
        needs = [worker.plan.needs.of(direction) for direction, _ in chunk]
        routes = dict(enumerate(worker.placement.route(needs)))
        outgoing, shapes = {}, {}
        for index, (direction, batch) in enumerate(chunk):
            shapes[index] = (*batch.source.shape, worker.architecture.settings.width)
            if routes[index][0] == world.rank:
                half = worker.architecture.half("encoder", direction)
                states = encode(worker.backbone, self._weights(half), world.tensor(batch.source))
                outgoing[index] = states.to(self._dtype).contiguous()
        return world.exchange(routes, shapes, outgoing, self._dtype)()
