"""The architecture of an imported public model, and of the languages added to it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from raymt.config.schema import ModelSettings
from raymt.data.vocabulary import DEFAULT_IDS, FIRST_TAG
from raymt.languages import Direction
from raymt.model.adapters import adapter_layout
from raymt.model.architectures.base import Architecture, Half, language_of
from raymt.model.backbones.base import Side
from raymt.model.origin import IMPORTED, Origin
from raymt.model.parameters import Layout


class Imported(Architecture):
    """A public model, whose languages all use its one encoder and decoder, told apart by prompts.

    A language that was added has its own vocabulary, an embedding for each side, and either its own
    layers or adapters on the imported ones.
    """

    def __init__(
        self,
        settings: ModelSettings,
        languages: Sequence[str],
        sizes: Mapping[str, int],
        origin: Origin,
    ) -> None:
        super().__init__(settings, languages, sizes)
        self.origin = origin

    def untuned_half(self, side: Side, direction: Direction) -> Half:
        code, origin = language_of(side, direction), self.origin
        prompt = (origin.prompts(direction) or ([], []))[side == "decoder"]
        imported = (f"{side}/{IMPORTED}",)
        if code not in origin.added:
            ids = replace(origin.ids, prompt=tuple(prompt))
            return self._half(side, origin.vocabulary(side), origin.embedding(side), imported, ids)
        tags = tuple(FIRST_TAG + origin.prompt_ids.index(number) for number in prompt)
        ids, embedding = replace(DEFAULT_IDS, prompt=tags), f"embedding/{side}/{code}"
        if not origin.added[code].adapter_width:
            return self._half(side, code, embedding, (f"{side}/{code}",), ids)
        return self._half(
            side, code, embedding, imported, ids, adapters=(f"adapter/{side}/{code}",)
        )

    def has(self, direction: Direction) -> bool:
        return self.origin.prompts(direction) is not None

    def vocabulary(self, language: str) -> str:
        if language in self.origin.added:
            return language
        return self.origin.vocabulary("decoder" if language in self.origin.targets else "encoder")

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(f"prompt{number}" for number in self.origin.prompt_ids)

    @property
    def widest_adapter(self) -> int:
        widths = (added.adapter_width for added in self.origin.added.values())
        return max([super().widest_adapter, *widths])

    def rows_of(self, module: str) -> str | None:
        name = super().rows_of(module)
        return self.origin.vocabulary("decoder") if name == IMPORTED else name

    def layout(self, module: str) -> Layout:
        kind, side, *rest = module.split("/")
        if kind != "adapter":
            return super().layout(module)
        layers, added = range(self.settings.depth(side)), self.origin.added[rest[0]]
        return adapter_layout(kind, layers, self.settings, added.adapter_width)
