"""The engine of a served model, whose modules and encoder states outlive a version of it.

Both are kept under the hashes of the modules' files. So a new version finds its unchanged modules
in memory, and a sentence that goes to several targets passes through its encoder once.
"""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raymt.errors import RaymtError
from raymt.files import value_hash
from raymt.inference.engines import ModelEngine
from raymt.languages import Direction, direction_name
from raymt.model.architectures import Half
from raymt.model.backbones.base import HalfWeights
from raymt.model.parameters import Weights
from raymt.serving.batcher import BATCH_TOKENS
from raymt.serving.cache import SizedCache
from raymt.serving.metrics import Metrics
from raymt.serving.settings import MEGABYTE

_STATE_BYTES = 32 * MEGABYTE
_ENTRY_BYTES = 1000  # what a cached tensor and its key take beside the values


class EngineMemory:
    """What the engines of all versions share: loaded modules, and recent encoder states."""

    def __init__(self, module_bytes: float, metrics: Metrics) -> None:
        self.modules: SizedCache[str, Weights] = SizedCache(module_bytes)
        self.states: SizedCache[tuple[str, tuple[int, ...]], Tensor] = SizedCache(_STATE_BYTES)
        self.metrics = metrics
        metrics.module_bytes.set_function(lambda: self.modules.size)


class ServedEngine(ModelEngine):
    """A `ModelEngine` that keeps nothing itself. Only one thread may search and score with it."""

    def __init__(self, folder: Path, device: str, memory: EngineMemory) -> None:
        super().__init__(folder, device)
        # The batcher bounds the real tokens. With padding, a batch is seldom cut again.
        self._batch_tokens = 2 * BATCH_TOKENS[self._device.type]
        self._memory = memory
        self._hashes = self._model.manifest.modules
        self._check_limit()

    def _check_limit(self) -> None:
        """Refuse a memory limit that is too small for some direction's modules."""
        model = self._model
        uses = [(model.architecture, list(filter(model.is_direct, self.directions)))]
        uses += [(model.in_domain(name).architecture, own) for name, own in model.domains.items()]
        sizes = (
            (sum(map(self._module_bytes, architecture.modules(leg))), leg)
            for architecture, legs in uses
            for leg in legs
        )
        needed, leg = max(sizes, default=(0, ("", "")))
        if needed > self._memory.modules.limit:
            raise RaymtError(
                f"The modules of {direction_name(leg)} take {needed / MEGABYTE:,.1f} MB, which is "
                f"over the limit. Set --module-memory to at least {needed // MEGABYTE + 1}."
            )

    def _module_bytes(self, module: str) -> int:
        return 4 * self._model.architecture.size(module)

    def _leg_weights(self, leg: Direction) -> tuple[HalfWeights, HalfWeights]:
        architecture = self._model.architecture
        for module in architecture.modules(leg):  # so that loading one does not drop another
            self._memory.modules.get(self._hashes[module])
        encoder, decoder = (
            architecture.weights(half, self._module).cast(self._dtype)
            for half in architecture.halves(leg)
        )
        return encoder, decoder

    def _module(self, module: str) -> Weights:
        """Return a module's tensors, and load them if they are not in memory."""
        modules, key = self._memory.modules, self._hashes[module]
        if (tensors := modules.get(key)) is None:
            size = self._module_bytes(module)
            modules.make_room(size)
            tensors = self._load(module)
            modules.put(key, tensors, size)
            self._memory.metrics.module_loads.labels(module).inc()
        return tensors

    def _states(
        self, leg: Direction, encoder: HalfWeights, sources: Sequence[Sequence[int]], padded: Tensor
    ) -> Tensor:
        """Encode only the sources whose states are not remembered."""
        name = self._encoder_key(self._model.architecture.half("encoder", leg))
        keys = [(name, tuple(source)) for source in sources]
        found = {key: own for key in keys if (own := self._memory.states.get(key)) is not None}
        if rows := [row for row, key in enumerate(keys) if key not in found]:
            new, more = [sources[row] for row in rows], len(encoder.ids.prompt) + 1  # and EOS
            states = super()._states(leg, encoder, new, padded[rows, : max(map(len, new)) + more])
            self._memory.metrics.encoded.inc(len(rows))
            for row, encoded in zip(rows, states, strict=True):
                found[keys[row]] = own = encoded[: len(sources[row]) + more].clone()
                self._memory.states.put(keys[row], own, own.nbytes + _ENTRY_BYTES)
        return pad_sequence([found[key] for key in keys], batch_first=True)

    def _encoder_key(self, half: Half) -> str:
        """Return a hash of all that an encoder's states depend on, apart from the source."""
        files = [self._hashes[module] for module in half.modules]
        return value_hash(files, repr(half.ids), repr(self._model.manifest.model))
