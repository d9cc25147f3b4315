"""The `modular` architecture, with any layers that its languages share."""

from functools import cached_property

import torch
from torch import Tensor

from raymt.config.schema import Sharing
from raymt.languages import Direction
from raymt.model.adapters import adapter_layout
from raymt.model.architectures.base import Architecture, Half, language_of
from raymt.model.backbones.base import SIDES, Side
from raymt.model.parameters import (
    Layout,
    unflatten,
)
from raymt.model.sharing import Span, spans


class Modular(Architecture):
    """An encoder, a decoder and one tied embedding for each language (Escolano et al.).

    The settings may give some layers to groups of languages, or to all. Each language can then have
    its own adapters on those layers.
    """

    def untuned_half(self, side: Side, direction: Direction) -> Half:
        code = language_of(side, direction)
        group = self._group_of.get(code, code)
        layers = tuple(span.module(code, group) for span in self._spans[side])
        adapters = (f"adapter/{side}/{code}",) if self._adapted[side] else ()
        return self._half(side, code, f"embedding/{code}", layers, adapters=adapters)

    def sharing(self, module: str) -> Sharing:
        return span.sharing if (span := self._span_of(module)) else "language"

    def layout(self, module: str) -> Layout:
        if span := self._span_of(module):
            return span.part_of(self.layer_layouts[span.side])
        kind, side, *_ = module.split("/")
        if kind == "adapter":
            settings = self.settings
            return adapter_layout(kind, self._adapted[side], settings, settings.adapter_width)
        return super().layout(module)

    def initial(self, module: str, seed: int) -> Tensor:
        """Draw a module's initial weights. A layer starts the same whoever owns it."""
        if not (span := self._span_of(module)):
            return super().initial(module, seed)
        whole = unflatten(super().initial(f"{span.side}/", seed), self.layer_layouts[span.side])
        return torch.cat([whole[name].flatten() for name in self.layout(module)])

    def _span_of(self, module: str) -> Span | None:
        """Return the span of a module like `encoder/0-1/de`. One like `encoder/de` has none."""
        kind, *rest = module.split("/")
        own = self._spans.get(kind, ()) if len(rest) == 2 else ()
        return next((span for span in own if span.label == rest[0]), None)

    @cached_property
    def _spans(self) -> dict[str, list[Span]]:
        return {side: spans(self.settings, side) for side in SIDES}

    @cached_property
    def _adapted(self) -> dict[str, list[int]]:
        """For each side, the layers that a language's own adapters follow."""
        return {
            side: [i for span in own if span.sharing != "language" for i in span.layers]
            if self.settings.adapter_width
            else []
            for side, own in self._spans.items()
        }

    @cached_property
    def _group_of(self) -> dict[str, str]:
        return self.settings.group_of
