"""`raymt.Translator`: the translator of `inference`, for any way of naming a model."""

from raymt.api.opening import local_path
from raymt.inference import translator
from raymt.storage.model_folder import ModelPath


class Translator(translator.Translator):
    """Translates with a model, a run, a checkpoint, an export or a `models:/` address.

    >>> Translator("runs/joint").translate(["Ein Hund rennt."], source="de", target="fr")
    ['Un chien court.']

    Modules load when first needed. `repaired_lines` counts the lines so far whose best translation
    needed repair to keep its spans, or lost letters that the model cannot spell.
    """

    def __init__(self, model: ModelPath, *, device: str = "auto") -> None:
        super().__init__(local_path(model), device=device)
