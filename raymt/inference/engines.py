"""The engine interface that the Translator searches through, and the engine for a model folder."""

import copy
from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from raymt.config.schema import DecodeSettings
from raymt.data.batching import group_by_length, pad
from raymt.data.stand_ins import WRITTEN, ids_of
from raymt.data.token_store import Ints
from raymt.data.vocabulary import Vocabulary
from raymt.inference.search import Quota, Scored, beam_search
from raymt.languages import Direction
from raymt.model.architectures import Half
from raymt.model.backbones.base import HalfWeights, cast_module
from raymt.model.device import choose_device
from raymt.model.forward import autocast, decode, encode, native_dtype
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.parameters import Weights
from raymt.storage.model_folder import ModelPath, SourceLengths, StoredModel

_BATCH_TOKENS = {"cpu": 5000, "cuda": 50_000}  # source tokens times the beam
_SHORTEST = {"cpu": 0, "cuda": 12}  # a source counts as this long, to bound the rows of logits
_SCORED_TOKENS = {"cpu": 1000, "cuda": 8000}  # each has a row of logits

Pair = tuple[Sequence[int], Sequence[int]]  # a source and a target


class Engine(Protocol):
    """Translates piece ids. `ModelEngine` runs on torch, and `ExportEngine` on CTranslate2."""

    languages: Sequence[str]
    decode: DecodeSettings

    @property
    def directions(self) -> Sequence[Direction]: ...

    def in_domain(self, domain: str | None) -> "Engine":
        """Return an engine that uses a domain's adapters, and is always the same one for it."""

    def legs(self, direction: Direction, via: str | None) -> list[Direction]:
        """Return the direction itself, or its two legs through a pivot language."""

    def vocabularies(self, leg: Direction) -> tuple[Vocabulary, Vocabulary]:
        """Return a leg's source and target vocabularies."""

    def lengths(self, language: str) -> SourceLengths:
        """Return how long a language's training sentences were."""

    def search(
        self, leg: Direction, sources: Sequence[Sequence[int]], settings: DecodeSettings
    ) -> list[list[Scored]]:
        """Return each source's hypotheses, best first."""

    def knows_stand_ins(self, leg: Direction) -> bool:
        """Return whether a leg was trained to copy the stand-ins of protected spans."""

    def score(self, leg: Direction, pairs: Sequence[Pair]) -> list[list[float]]:
        """Return the log-probability of each piece of each pair's target, and then of EOS."""


class ModelEngine:
    """The engine for a model folder. Each module is loaded when it is first needed."""

    def __init__(self, path: ModelPath, device: str) -> None:
        self._model = StoredModel(path)
        self._device = choose_device(device)
        self._dtype = native_dtype(self._device)
        self._batch_tokens = _BATCH_TOKENS[self._device.type]
        self._vocabulary = cache(self._model.vocabulary)
        self._tensors = cache(self._load)
        self._weights = cache(self._assemble)
        self.languages: Sequence[str] = self._model.manifest.languages
        self.decode = self._model.manifest.decode
        self._by_domain: dict[str | None, ModelEngine] = {None: self}

    @property
    def directions(self) -> Sequence[Direction]:
        return self._model.directions

    def in_domain(self, domain: str | None) -> "ModelEngine":
        if domain not in self._by_domain:
            other = copy.copy(self)  # which shares the loaded modules
            other._model = self._model.in_domain(domain)
            self._by_domain.setdefault(domain, other)
        return self._by_domain[domain]

    def legs(self, direction: Direction, via: str | None) -> list[Direction]:
        self._model.require_domain(legs := self._model.legs(direction, via))
        return legs

    def vocabularies(self, leg: Direction) -> tuple[Vocabulary, Vocabulary]:
        encoder, decoder = self._model.architecture.halves(leg)
        return self._vocabulary(encoder.vocabulary), self._vocabulary(decoder.vocabulary)

    def lengths(self, language: str) -> SourceLengths:
        return self._model.manifest.lengths[language]

    def knows_stand_ins(self, leg: Direction) -> bool:
        return self._model.knows_stand_ins(leg)

    @torch.no_grad()
    @fastest_matmul()
    def search(
        self, leg: Direction, sources: Sequence[Sequence[int]], settings: DecodeSettings
    ) -> list[list[Scored]]:
        self._model.warn_of_untrained_prompt(leg)
        encoder, decoder = self._leg_weights(leg)
        backbone, vocabulary = self._model.architecture.backbone, self.vocabularies(leg)[1]
        budget = self._batch_tokens // settings.beam
        done: dict[int, list[Scored]] = {}
        lengths = [max(len(source), _SHORTEST[self._device.type]) for source in sources]
        for group in group_by_length(lengths, budget):
            padded = pad([sources[i] for i in group], encoder.ids)
            source = torch.from_numpy(padded).to(self._device)
            mask = source != encoder.ids.pad_id
            quota = _quota(padded, *self.vocabularies(leg))
            with autocast(self._device, self._dtype):
                states = self._states(leg, encoder, [sources[i] for i in group], source)
                outputs = beam_search(backbone, decoder, vocabulary, states, mask, settings, quota)
            done.update(zip(group, outputs, strict=True))
        return [done[i] for i in range(len(sources))]

    @torch.no_grad()
    @fastest_matmul()
    def score(self, leg: Direction, pairs: Sequence[Pair]) -> list[list[float]]:
        encoder, decoder = self._leg_weights(leg)
        backbone = self._model.architecture.backbone
        done: dict[int, list[float]] = {}
        lengths = [max(map(len, pair)) for pair in pairs]
        for group in group_by_length(lengths, _SCORED_TOKENS[self._device.type]):
            source, target = (
                torch.from_numpy(pad([pairs[i][side] for i in group], half.ids)).to(self._device)
                for side, half in enumerate((encoder, decoder))
            )
            with autocast(self._device, self._dtype):
                states = encode(backbone, encoder, source)
                outputs = decode(backbone, decoder, states, source != encoder.ids.pad_id, target)
                log_probs = decoder.log_probs(outputs)
            chosen = log_probs.gather(1, target.view(-1, 1)).view(target.shape)
            rows = chosen[:, len(decoder.ids.prompt) :].tolist()
            done |= {i: row[: len(pairs[i][1]) + 1] for i, row in zip(group, rows, strict=True)}
        return [done[i] for i in range(len(pairs))]

    def _leg_weights(self, leg: Direction) -> tuple[HalfWeights, HalfWeights]:
        encoder, decoder = map(self._weights, self._model.architecture.halves(leg))
        return encoder, decoder

    def _states(
        self, leg: Direction, encoder: HalfWeights, sources: Sequence[Sequence[int]], padded: Tensor
    ) -> Tensor:
        """Encode a batch for a search. The server overrides this, to reuse a source's states."""
        return encode(self._model.architecture.backbone, encoder, padded)

    def _load(self, module: str) -> Weights:
        tensors = cast_module(self._model.tensors(module), self._dtype)
        return {name: tensor.to(self._device) for name, tensor in tensors.items()}

    def _assemble(self, half: Half) -> HalfWeights:
        return self._model.architecture.weights(half, self._tensors).cast(self._dtype)


def _quota(sources: Ints, source: Vocabulary, target: Vocabulary) -> Quota | None:
    """Return how often each padded source has each stand-in, or None if none has any."""
    counts = (sources[:, :, None] == ids_of(source, WRITTEN)).sum(1)
    return (ids_of(target, WRITTEN), torch.from_numpy(counts)) if counts.any() else None
