"""What raymt keeps of a public model that it has imported, beside its weights and vocabularies."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from raymt.data.vocabulary import SpecialIds
from raymt.languages import Direction

IMPORTED = "imported"  # names the modules and the vocabulary that came from the public model


@dataclass(frozen=True)
class Added:
    """A language that `add-language` has given to an imported model.

    It starts from one of the model's languages on each side, and takes that language's prompts.
    """

    source_like: str
    target_like: str
    adapter_width: int  # of its adapters on the imported layers, or 0 if it has layers of its own


@dataclass(frozen=True)
class Origin:
    """An imported model's credit, languages and prompts. A prompt is ids that start a sentence."""

    name: str
    family: str
    licence: str | None
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    encoder_prompts: dict[str, list[int]]  # under `en>de`, `en>*` or `*>de`
    decoder_prompts: dict[str, list[int]]  # by target, if it has any
    ids: SpecialIds
    two_vocabularies: bool  # whether the source and the target are cut into pieces differently
    two_embeddings: bool
    added: dict[str, Added] = field(default_factory=dict)

    @classmethod
    def from_dict(cls, tree: Mapping[str, Any]) -> "Origin":
        converted = {
            "sources": tuple(tree["sources"]),
            "targets": tuple(tree["targets"]),
            "ids": SpecialIds(**{**tree["ids"], "prompt": ()}),
            "added": {code: Added(**own) for code, own in tree["added"].items()},
        }
        return cls(**{**tree, **converted})

    def prompts(self, direction: Direction) -> tuple[list[int], list[int]] | None:
        """Return the encoder's and the decoder's prompt, or None if there is no such direction."""
        source, target = direction
        source = self.added[source].source_like if source in self.added else source
        target = self.added[target].target_like if target in self.added else target
        if source in self.sources and target in self.targets:
            for key in (f"{source}>{target}", f"{source}>*", f"*>{target}"):
                if key in self.encoder_prompts:
                    return self.encoder_prompts[key], self.decoder_prompts.get(target, [])
        return None

    def lacks_prompt(self, direction: Direction, trained: Iterable[Direction]) -> bool:
        """Return whether an added language's encoder was never trained on a direction's prompt.

        That matters where the encoder tells the imported decoder its target, as in T5 and in Marian
        with tags. An added target has a decoder of its own, and only borrows a prompt.
        """
        source, target = direction
        if source not in self.added or target in self.added:
            return False
        wanted = self.prompts(direction)
        seen = (
            self.prompts(pair) for pair in trained if pair[0] == source and pair[1] in self.targets
        )
        return wanted is not None and not any(own and own[0] == wanted[0] for own in seen)

    @property
    def credit(self) -> dict[str, str | None]:
        """The name and the licence, as an export records them and `raymt info` gives them."""
        return {"name": self.name, "licence": self.licence}

    @cached_property
    def prompt_ids(self) -> list[int]:
        """Every id in some prompt. An added language's vocabulary has a tag for each, in order."""
        prompts = *self.encoder_prompts.values(), *self.decoder_prompts.values()
        return sorted({number for prompt in prompts for number in prompt})

    def vocabulary(self, side: str) -> str:
        return f"{IMPORTED}-{side}" if self.two_vocabularies else IMPORTED

    def embedding(self, side: str) -> str:
        return f"embedding/{IMPORTED}-{side}" if self.two_embeddings else f"embedding/{IMPORTED}"
