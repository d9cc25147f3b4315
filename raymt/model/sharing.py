"""Divide an encoder's or a decoder's layers among languages, groups of languages and all."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import groupby

from raymt.config.schema import ModelSettings, Sharing
from raymt.model.backbones.base import Side
from raymt.model.parameters import Layout

Groups = dict[str, tuple[str, ...]]  # each group's languages, by its name


@dataclass(frozen=True)
class Span:
    """Neighbouring layers that have the same owner, and so make one module."""

    side: Side
    sharing: Sharing
    layers: range
    depth: int  # of the whole half

    def module(self, language: str, group: str) -> str:
        """Return the name of the module with these layers for a language in a group.

        That is `encoder/de` if nothing is shared, and otherwise such as `encoder/0-1/de`,
        `encoder/2/germanic` or `encoder/3-5/all`.
        """
        if self.sharing == "language" and len(self.layers) == self.depth:
            return f"{self.side}/{language}"
        owner = {"language": language, "group": group, "all": "all"}[self.sharing]
        return f"{self.side}/{self.label}/{owner}"

    @property
    def label(self) -> str:
        first, last = self.layers[0], self.layers[-1]
        return str(first) if first == last else f"{first}-{last}"

    def part_of(self, whole: Layout) -> Layout:
        """Return these layers' tensors. The final norm goes with the last layer."""

        def layer_of(name: str) -> int:
            number = name.partition(".")[0]
            return int(number) if number.isdecimal() else self.depth - 1

        return {name: spec for name, spec in whole.items() if layer_of(name) in self.layers}


def spans(settings: ModelSettings, side: Side) -> list[Span]:
    """Return a half's spans, from its first layer to its last."""
    given = settings.encoder_sharing if side == "encoder" else settings.decoder_sharing
    depth = settings.depth(side)
    by_layer = given if len(given) == depth else (given or ("language",)) * depth
    found, start = [], 0
    for sharing, layers in groupby(by_layer):
        stop = start + len(list(layers))
        found.append(Span(side, sharing, range(start, stop), depth))
        start = stop
    return found


def joined(*groupings: Groups) -> Groups:
    """Return the groups of all the groupings. Those with the same name become one."""
    members: dict[str, dict[str, None]] = {}
    for groups in groupings:
        for name, codes in groups.items():
            members.setdefault(name, {}).update(dict.fromkeys(codes))
    return {name: tuple(codes) for name, codes in members.items()}


def among(groups: Groups, languages: Container[str]) -> Groups:
    """Return the groups with only these languages, and without those that are then empty."""
    kept = {name: tuple(c for c in codes if c in languages) for name, codes in groups.items()}
    return {name: codes for name, codes in kept.items() if codes}
