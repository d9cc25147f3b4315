"""Read a public model's weights as raymt's modules, one module at a time."""

import math

import torch
from torch import Tensor

from raymt.config.schema import ModelSettings
from raymt.errors import RaymtError
from raymt.importing.families import Family
from raymt.importing.source import Source
from raymt.model.backbones.base import Side
from raymt.model.parameters import Layout


class SourceWeights:
    """A source's tensors, with or without the `model.` that starts some families' names."""

    def __init__(self, source: Source, family: Family) -> None:
        self._source, self._family = source, family
        self._names = {name.removeprefix("model."): name for name in source.tensor_files}

    def embedding(self, side: Side) -> Tensor:
        """Return a side's embedding. A table that several names share is stored under one."""
        names = [f"{own}.weight" for own in (f"{side}.embed_tokens", "shared")]
        names += [
            f"{own}.weight" for own in ("encoder.embed_tokens", "decoder.embed_tokens", "lm_head")
        ]
        return self._read(next(filter(self._names.__contains__, names), names[0]))

    def untied_output(self) -> Tensor | None:
        """Return the output layer, unless it is the decoder's embedding."""
        is_tied = self._source.config.get("tie_word_embeddings", True)
        if is_tied and "lm_head.weight" not in self._names:
            return None
        output = self._read("lm_head.weight")
        return None if output.equal(self.embedding("decoder")) else output

    def output_bias(self, rows: int) -> Tensor:
        if "final_logits_bias" not in self._names:
            return torch.zeros(rows)
        return self._read("final_logits_bias").flatten()

    def layers(self, side: Side, layout: Layout, settings: ModelSettings) -> dict[str, Tensor]:
        """Return the tensors of an encoder's or a decoder's layers."""
        tensors = {}
        for name, spec in layout.items():
            layer, _, rest = name.partition(".") if name[0].isdecimal() else ("0", "", name)
            block, _, end = rest.partition(".")
            patterns = self._family.weights[
                f"gated_{block}" if settings.gated and block == "feed_in" else block
            ]
            stems = [p.format(side=side, i=layer, last=1 + (side == "decoder")) for p in patterns]
            if end == "bias" and not self._family.has_biases:
                tensors[name] = torch.zeros(spec.shape)
                continue
            parts = [self._read(f"{stem}.{end or 'weight'}") for stem in stems]
            if block in ("self_in", "cross_query") and not self._family.scales_as_raymt:
                parts[0] = parts[0] * math.sqrt(settings.head_size)  # which raymt divides by
            tensors[name] = torch.cat(parts)
            if tensors[name].shape != spec.shape:
                raise RaymtError(
                    f"The tensor {stems[0]} of {self._source.name} does not have the shape that "
                    "its config.json gives. Get the whole model again."
                )
        return tensors

    def _read(self, name: str) -> Tensor:
        if name not in self._names:
            raise RaymtError(
                f"{self._source.name} lacks the tensor {name}. raymt imports whole translation "
                "models, with an encoder and a decoder."
            )
        return self._source.tensor(self._names[name])
