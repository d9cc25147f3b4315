"""The architectures, which say what modules make up the encoder and the decoder of a direction.

To add one, subclass `Architecture`, write `untuned_half` and list it in `_ARCHITECTURES`.
"""

from collections.abc import Mapping, Sequence

from raymt.config.schema import ModelSettings
from raymt.data.vocabulary import SpecialIds
from raymt.model.architectures.base import Architecture, Half
from raymt.model.architectures.baselines import Pairwise, Shared
from raymt.model.architectures.cpg import Cpg
from raymt.model.architectures.imported import Imported
from raymt.model.architectures.modular import Modular
from raymt.model.origin import Origin

__all__ = ["Architecture", "Half", "build_architecture"]

_ARCHITECTURES: dict[str, type[Architecture]] = {
    "modular": Modular,
    "shared": Shared,
    "pairwise": Pairwise,
    "cpg": Cpg,
}


def build_architecture(
    settings: ModelSettings,
    languages: Sequence[str],
    sizes: Mapping[str, int],
    special_ids: Mapping[str, SpecialIds] | None = None,
    origin: Origin | None = None,
) -> Architecture:
    """Build the architecture that `model.architecture` names, or an imported `origin`'s."""
    if origin:
        return Imported(settings, languages, sizes, origin)
    return _ARCHITECTURES[settings.architecture](settings, languages, sizes, special_ids)
