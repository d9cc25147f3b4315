"""Find islands: the groups of encoders and decoders that trained directions connect.

Nothing asks two islands to use the same representation, so zero-shot translation from one to
another fails. English-centred data leaves two: English's encoder with the other decoders, and the
other encoders with English's decoder.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from raymt.languages import Direction

Link = tuple[str, str]  # the modules with the layers of a direction's encoder and of its decoder


def connected(links: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """Return the connected components of the names, each sorted. A link joins all of its names."""
    parent: dict[str, str] = {}

    def root(name: str) -> str:
        while parent.setdefault(name, name) != name:
            parent[name] = parent[parent[name]]
            name = parent[name]
        return name

    for link in links:
        for name in link:
            parent[root(name)] = root(link[0])
    groups: dict[str, list[str]] = {}
    for name in sorted(parent):
        groups.setdefault(root(name), []).append(name)
    return sorted(map(tuple, groups.values()))


@dataclass(frozen=True)
class Islands:
    groups: list[tuple[str, ...]]  # each island's modules
    stranded: list[Direction]  # those whose encoder and decoder are on different islands


def find_islands(trained: Iterable[Link], wanted: Mapping[Direction, Link]) -> Islands:
    """Return the islands that the `trained` links form, and the `wanted` ones that cross them."""
    groups = connected(trained)
    island = {name: i for i, group in enumerate(groups) for name in group}
    stranded = [
        direction
        for direction, (encoder, decoder) in wanted.items()
        if encoder in island and decoder in island and island[encoder] != island[decoder]
    ]
    return Islands(groups, stranded)
