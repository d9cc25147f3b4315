"""Adapters: small feed-forward blocks that follow a layer, and start as the identity.

An adapter computes x + out(activation(in(norm(x)))), as in Bapna and Firat (2019). Its `out`
starts at zero. A module holds the adapters of one owner for all of a half's layers.
"""

from collections.abc import Container, Iterable

from raymt.config.schema import ModelSettings
from raymt.languages import Direction
from raymt.model.backbones.blocks import feed_forward_layout
from raymt.model.parameters import Layout, ParameterSpec

# A language's, a direction's and a domain's, in the order in which they follow a layer. The kind
# starts the names of the module and of its tensors.
KINDS = ("adapter", "direction", "domain")


def adapter_layout(
    kind: str, layers: Iterable[int], settings: ModelSettings, bottleneck: int
) -> Layout:
    """Return the tensors of one adapter for each of the numbered layers."""
    layout: Layout = {}
    for i in layers:
        layout |= feed_forward_layout(f"{i}.{kind}", settings, bottleneck)
        layout[f"{i}.{kind}_out.weight"] = ParameterSpec((settings.width, bottleneck), hidden=True)
    return layout


def adapters_after(layer: int, tensors: Container[str]) -> list[str]:
    """Return the names of the adapters that follow a layer, given the names of a half's tensors."""
    return [f"{layer}.{kind}" for kind in KINDS if f"{layer}.{kind}_in.weight" in tensors]


def tuned_module(side: str, direction: Direction, domain: str | None) -> str:
    """Return the name of a direction's own adapters, or of those that it has for a domain."""
    return "/".join([f"domain/{domain}" if domain else "direction", side, *direction])


def tuned_directions(modules: Iterable[str]) -> dict[str | None, list[Direction]]:
    """Return the directions that these modules were tuned for, by domain or else under None."""
    found: dict[str | None, dict[Direction, None]] = {}
    for module in sorted(modules):
        kind, name, *_, source, target = module.split("/")
        found.setdefault(name if kind == "domain" else None, {})[source, target] = None
    return {domain: list(directions) for domain, directions in found.items()}
