"""Multilingual translation from per-language modules, trained on Ray.

The names in `__all__` are the whole public interface, and `results` is the only public submodule.
Each name is imported on first use, so that translating loads neither Ray nor MLflow.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from raymt.errors import RaymtError
from raymt.version import VERSION as __version__

if TYPE_CHECKING:
    from raymt import results
    from raymt.api.check_data import check_data
    from raymt.api.diff import diff
    from raymt.api.doctor import doctor
    from raymt.api.evaluate import evaluate
    from raymt.api.export import export
    from raymt.api.import_model import import_model
    from raymt.api.info import info
    from raymt.api.merge import merge
    from raymt.api.plan import plan
    from raymt.api.prepare_data import prepare_data
    from raymt.api.probe import probe
    from raymt.api.read_corpus import read_corpus
    from raymt.api.results import Run
    from raymt.api.study import study
    from raymt.api.train import add_language, finetune, train
    from raymt.api.translator import Translator
    from raymt.api.visualize import visualize

__all__ = [
    "RaymtError",
    "Run",
    "Translator",
    "__version__",
    "add_language",
    "check_data",
    "diff",
    "doctor",
    "evaluate",
    "export",
    "finetune",
    "import_model",
    "info",
    "merge",
    "plan",
    "prepare_data",
    "probe",
    "read_corpus",
    "results",
    "study",
    "train",
    "visualize",
]

_MODULE_OF = {
    "Run": "api.results",
    "Translator": "api.translator",
    "add_language": "api.train",
    "check_data": "api.check_data",
    "diff": "api.diff",
    "doctor": "api.doctor",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "finetune": "api.train",
    "import_model": "api.import_model",
    "info": "api.info",
    "merge": "api.merge",
    "plan": "api.plan",
    "prepare_data": "api.prepare_data",
    "probe": "api.probe",
    "read_corpus": "api.read_corpus",
    "study": "api.study",
    "train": "api.train",
    "visualize": "api.visualize",
}

if not TYPE_CHECKING:  # a type checker that saw this function would accept any misspelt name

    def __getattr__(name: str) -> Any:
        if name == "results":
            return import_module("raymt.results")
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'raymt' has no attribute '{name}'")
        return getattr(import_module(f"raymt.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
