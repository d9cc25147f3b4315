"""Compute sentence vectors, the mean of the tokens' states, at each layer of a frozen encoder."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from raymt.data.batching import group_by_length, pad
from raymt.data.readers.language_codes import resolve_language
from raymt.errors import RaymtError
from raymt.languages import require_known
from raymt.messages import with_progress
from raymt.model.architectures import Half
from raymt.model.device import choose_device
from raymt.model.forward import encoder_layers, mean_state
from raymt.model.kernels.cpu_matmul import fastest_matmul
from raymt.model.parameters import Weights, unflatten
from raymt.storage.model_folder import StoredModel

_BATCH_TOKENS = {"cpu": 2000, "cuda": 50_000}
_LONGEST = 512  # pieces of a sentence that are read


class Encoders:
    """A model's encoders, as a source of sentence vectors for probes and maps.

    Where an encoder depends on the target language, all `languages` get the same target, so that
    their vectors are comparable. By default it is the one that most of them were trained towards.
    """

    def __init__(
        self, model: StoredModel, languages: Sequence[str], target: str | None, device: str
    ) -> None:
        self._model, self.device = model, choose_device(device)
        targets = [code for code in model.manifest.languages if code in model.targets]
        if target is not None:
            require_known(target := resolve_language(target, targets), targets)
        self._target = target or max(
            targets, key=lambda to: sum((code, to) in model.supervised for code in languages)
        )

    @property
    def target(self) -> str | None:
        """The target language that the encoders are given, or None if they do not depend on it."""
        model = self._model
        for source in model.sources:
            halves = {model.architecture.half("encoder", (source, to)) for to in model.languages}
            if len(halves) > 1:
                return self._target
        return None

    @torch.no_grad()
    @fastest_matmul()
    def vectors(self, lines: Sequence[str], language: str, trained: bool = True) -> list[Tensor]:
        """Return each layer's vectors [lines, width] in fp16, with trained or random weights."""
        architecture, half = self._model.architecture, self._half(language)

        @cache
        def tensors(module: str) -> Weights:
            if trained:
                found = self._model.tensors(module)
            else:
                found = unflatten(architecture.initial(module, 1), architecture.layout(module))
            return {name: tensor.to(self.device) for name, tensor in found.items()}

        weights = architecture.weights(half, tensors)
        pieces = [ids[:_LONGEST] for ids in self._model.vocabulary(half.vocabulary).encode(lines)]
        groups = group_by_length(list(map(len, pieces)), _BATCH_TOKENS[self.device.type])
        result: list[Tensor] = []
        for group in with_progress(groups, f"Encoded %s of {len(lines):,} sentences", len):
            source = torch.from_numpy(pad([pieces[i] for i in group], half.ids)).to(self.device)
            *inner, last = encoder_layers(architecture.backbone, weights, source)
            # Only the last layer ends in a norm, and without one a few tokens would rule the mean.
            normed = [functional.layer_norm(states, states.shape[-1:]) for states in inner]
            layers, pad_id = (*normed, last), half.ids.pad_id
            means = [mean_state(states, source, pad_id).half().cpu() for states in layers]
            result = result or [mean.new_empty(len(lines), mean.shape[1]) for mean in means]
            for layer, mean in zip(result, means, strict=True):
                layer[group] = mean
        return result

    def _half(self, language: str) -> Half:
        """Return a language's encoder. A pairwise model may only have one for another target."""
        model = self._model
        require_known(language, model.manifest.languages)
        targets = (self._target, *model.manifest.languages) if language in model.sources else ()
        for target in targets:
            half = model.architecture.half("encoder", (language, target))
            if set(half.modules) <= model.manifest.modules.keys():
                return half
        raise RaymtError(f"The encoder of {language} was never trained. Choose another language.")


def language_distances(model: StoredModel) -> dict[str, dict[str, float]]:
    """Return the cosine distances between language embeddings, or {} if the model has none."""
    vectors = {
        code: model.tensors(f"language/{code}")["vector"]
        for code in model.manifest.languages
        if f"language/{code}" in model.manifest.modules
    }
    return {
        a: {
            b: abs(round(1 - float(torch.cosine_similarity(u, v, 0)), 4))
            for b, v in vectors.items()
        }
        for a, u in vectors.items()
    }
