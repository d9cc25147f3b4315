"""The two usual architectures: one model for all directions, and one for each."""

from dataclasses import replace

from raymt.data.vocabulary import FIRST_TAG
from raymt.languages import Direction
from raymt.model.architectures.base import Architecture, Half, language_of
from raymt.model.backbones.base import Side


class Shared(Architecture):
    """One encoder and one decoder. The target's tag ends the source and starts the output."""

    extensible = False

    def untuned_half(self, side: Side, direction: Direction) -> Half:
        name = self.vocabulary(language_of(side, direction))
        ids = replace(self.ids(name), tag_id=FIRST_TAG + self.languages.index(direction[1]))
        return self._half(side, name, f"embedding/{name}", (f"{side}/shared",), ids)

    def vocabulary(self, language: str) -> str:
        return "shared" if self.settings.joint_vocabulary else language

    @property
    def tags(self) -> tuple[str, ...]:
        return self.languages


class Pairwise(Architecture):
    """A whole model for each direction: `encoder/de/fr`, `embedding/de/fr/de` and so on."""

    def untuned_half(self, side: Side, direction: Direction) -> Half:
        code, pair = language_of(side, direction), "/".join(direction)
        return self._half(side, code, f"embedding/{pair}/{code}", (f"{side}/{pair}",))
