"""The interface of an architecture, and the half that it names for each side of a direction."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from raymt.config.schema import ModelSettings, Sharing
from raymt.data.vocabulary import DEFAULT_IDS, SpecialIds
from raymt.files import seed_of
from raymt.languages import Direction
from raymt.model.adapters import adapter_layout, tuned_module
from raymt.model.backbones.base import SIDES, Backbone, HalfWeights, Side
from raymt.model.backbones.lstm import Lstm
from raymt.model.backbones.transformer import Transformer
from raymt.model.parameters import (
    EMBEDDING_TENSOR,
    Layout,
    Weights,
    draw,
    embedding_layout,
    output_bias_layout,
    size_of,
    unflatten,
)

_BACKBONES: dict[str, type[Backbone]] = {"transformer": Transformer, "lstm": Lstm}


@dataclass(frozen=True)
class Half:
    """The encoder or the decoder of one direction, by the names of its modules."""

    side: Side
    vocabulary: str
    embedding: str
    layers: tuple[str, ...]  # from first to last or, given a context, the one that generates them
    ids: SpecialIds = DEFAULT_IDS
    context: tuple[str, ...] = ()  # the language embeddings that the layers are generated from
    untied_output: str | None = None  # an output projection that is not the embedding
    output_bias: str | None = None
    adapters: tuple[str, ...] = ()  # in the order in which they follow a layer

    @property
    def generator(self) -> str:
        """The module that generates the layers of a half with a context."""
        return self.layers[0]

    @property
    def stored_layers(self) -> tuple[str, ...]:
        """The modules whose tensors the layers use as they are: all but generated ones."""
        return self.adapters if self.context else self.layers + self.adapters

    @property
    def output(self) -> str:
        """The module that projects a decoder's outputs to logits. Its layout is an embedding's."""
        return self.untied_output or self.embedding

    @property
    def modules(self) -> tuple[str, ...]:
        """The names of all the modules that the half needs, each once."""
        return *self.layers, *self.tables, *self.context, *self.adapters

    @property
    def tables(self) -> tuple[str, ...]:
        """The modules that have a row for each piece of the vocabulary."""
        return self.embedding, *filter(None, (self.untied_output, self.output_bias))


class Architecture(ABC):
    """A rule for what languages share, with the shape and first weights of every module.

    `sizes` and `special_ids` describe each vocabulary by its name, and the caller may fill them in
    later. A vocabulary that `special_ids` lacks has raymt's own ids.

    `tuned` has the width of each adapter module that fine-tuning has added for a direction. Of
    those for domains, halves include only the ones of `domain`.
    """

    extensible = True  # whether a language can be added without changing the others

    def __init__(
        self,
        settings: ModelSettings,
        languages: Sequence[str],
        sizes: Mapping[str, int],
        special_ids: Mapping[str, SpecialIds] | None = None,
    ) -> None:
        self.settings = settings
        self.languages = tuple(languages)
        self.sizes = sizes
        self.special_ids = {} if special_ids is None else special_ids
        self.backbone = _BACKBONES[settings.backbone](settings)
        self.layer_layouts = {side: self.backbone.layout(side) for side in SIDES}
        self.tuned: Mapping[str, int] = {}
        self.domain: str | None = None

    def with_tuned(self, tuned: Mapping[str, int], domain: str | None) -> "Architecture":
        """Return this architecture with these adapters, and with a domain chosen or none."""
        other = copy.copy(self)
        other.tuned, other.domain = tuned, domain
        return other

    @abstractmethod
    def untuned_half(self, side: Side, direction: Direction) -> Half:
        """Return the encoder or the decoder of a direction, without any adapter in `tuned`."""

    def half(self, side: Side, direction: Direction) -> Half:
        """Return the encoder or the decoder of a direction."""
        half = self.untuned_half(side, direction)
        if not self.tuned:
            return half
        names = (tuned_module(side, direction, own) for own in dict.fromkeys([None, self.domain]))
        return replace(half, adapters=(*half.adapters, *filter(self.tuned.__contains__, names)))

    def _half(
        self,
        side: Side,
        vocabulary: str,
        embedding: str,
        layers: tuple[str, ...],
        ids: SpecialIds | None = None,
        **more: Any,
    ) -> Half:
        """Build a half. A decoder gets the output layer and the bias that the settings ask for."""
        owner, settings = embedding.removeprefix("embedding/"), self.settings
        if side == "decoder" and not settings.tied_output:
            more["untied_output"] = f"output/{owner}"
        if side == "decoder" and settings.output_bias:
            more["output_bias"] = f"bias/{owner}"
        return Half(side, vocabulary, embedding, layers, ids or self.ids(vocabulary), **more)

    def has(self, direction: Direction) -> bool:
        """Return whether the direction can be trained or translated at all."""
        return True

    @property
    def widest_adapter(self) -> int:
        """The inner size of the model's widest adapter, or 0 if it has none."""
        return max([self.settings.adapter_width, *self.tuned.values()])

    def rows_of(self, module: str) -> str | None:
        """Return the vocabulary whose pieces a module has a row for, if it is such a table."""
        kind, *_, last = module.split("/")
        return last if kind in ("embedding", "output", "bias") else None

    def halves(self, direction: Direction) -> tuple[Half, Half]:
        return self.half("encoder", direction), self.half("decoder", direction)

    def modules(self, direction: Direction) -> set[str]:
        return {module for half in self.halves(direction) for module in half.modules}

    def sharing(self, module: str) -> Sharing:
        """Return `group` or `all` for the layers that a modular model shares, and else `language`.

        Those layers are placed on every worker that has a language which uses them.
        """
        return "language"

    def vocabulary(self, language: str) -> str:
        """Return the name of the vocabulary that a language uses."""
        return language

    def ids(self, vocabulary: str) -> SpecialIds:
        """Return the special token ids of the vocabulary with this name."""
        return self.special_ids.get(vocabulary, DEFAULT_IDS)

    @property
    def tags(self) -> tuple[str, ...]:
        """The languages that every vocabulary holds a tag for."""
        return ()

    def layout(self, module: str) -> Layout:
        """Return the names and shapes of a module's tensors."""
        kind = module.partition("/")[0]
        if vocabulary := self.rows_of(module):
            if kind == "bias":
                return output_bias_layout(self.sizes[vocabulary])
            return embedding_layout(self.sizes[vocabulary], self.settings.width)
        if module in self.tuned:
            layers = range(self.settings.depth(module.split("/")[-3]))
            return adapter_layout(kind, layers, self.settings, self.tuned[module])
        return self.layer_layouts["encoder" if kind == "encoder" else "decoder"]

    def size(self, module: str) -> int:
        """Return the number of parameters in a module."""
        return size_of(self.layout(module))

    def initial(self, module: str, seed: int) -> Tensor:
        """Draw a module's initial weights, as one flat vector.

        All encoders start alike, as do all decoders, which helps them to find one representation.
        """
        kind = module.partition("/")[0]
        return draw(self.layout(module), seed_of(seed, kind if kind in SIDES else module))

    def generate(self, halves: Sequence[Half], tensors: Callable[[str], Weights]) -> Tensor:
        """Generate flat layers [halves, size] for halves with a context and one generator."""
        contexts = [
            torch.cat([tensors(name)["vector"] for name in half.context]) for half in halves
        ]
        layers = self.layer_layouts[halves[0].side]
        with torch.autocast(contexts[0].device.type, enabled=False):  # weights stay in fp32
            return generate(tensors(halves[0].generator), layers, torch.stack(contexts))

    def weights(self, half: Half, tensors: Callable[[str], Weights]) -> HalfWeights:
        """Assemble a half that is ready to run. `tensors` returns a module's named tensors."""
        layers: dict[str, Tensor] = {}
        if half.context:
            layers = unflatten(self.generate([half], tensors)[0], self.layer_layouts[half.side])
        for name in half.stored_layers:
            layers |= tensors(name)
        embedding = tensors(half.embedding)[EMBEDDING_TENSOR]
        output = tensors(half.output)[EMBEDDING_TENSOR] if half.untied_output else embedding
        bias = tensors(half.output_bias)[EMBEDDING_TENSOR] if half.output_bias else None
        return HalfWeights(layers, embedding, output, half.ids, bias)


def language_of(side: Side, direction: Direction) -> str:
    """Return the language that this side reads or writes."""
    return direction[side == "decoder"]


def generate(generator: Weights, layers: Layout, contexts: Tensor) -> Tensor:
    """Generate flat layers [n, size] from language embeddings [n, inputs]."""
    if "projection" not in generator:
        return torch.addmm(generator["bias"], contexts, generator["weight"])
    reduced = torch.einsum("jri,ni->jnr", generator["projection"], contexts)
    groups = generator["weight"].split([spec.size for spec in layers.values()], 1)
    parts = [context @ group for context, group in zip(reduced, groups, strict=True)]
    return torch.cat(parts, 1) + generator["bias"]
