"""raymt's models in MLflow's `python_function` flavour.

A logged model is its own folder, with this module's name as its loader, so nothing is pickled.
It carries raymt's source, since a package index may have another project under that name.
Stored models name this module and its `_load_pyfunc`, so neither may be renamed.
"""

import re
import threading
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.pyfunc import save_model
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from raymt.environment import environment
from raymt.errors import RaymtError
from raymt.inference.translator import Translator
from raymt.languages import Direction
from raymt.storage.model_folder import StoredModel

_COLUMNS = ("text", "source", "target")
_EXAMPLE = "The text to translate."
_TRAINING_PACKAGES = ("deepspeed", "ninja", "ray")


def save_pyfunc(model: StoredModel, folder: Path, description: Model) -> None:
    """Write a copy of a model's folder, with the files by which MLflow loads and serves it."""
    decode = model.decode
    parameters = [
        ParamSpec("via", "string", ""),
        ParamSpec("beam", "long", decode.beam),
        ParamSpec("length_penalty", "double", float(decode.length_penalty)),
        ParamSpec("no_repeat", "long", decode.no_repeat),
        ParamSpec("split", "string", "auto"),
        ParamSpec("protect", "string", "auto"),
        ParamSpec("domain", "string", ""),
    ]
    description.signature = ModelSignature(
        inputs=Schema([ColSpec("string", name) for name in _COLUMNS]),
        outputs=Schema([ColSpec("string")]),
        params=ParamSchema(parameters),
    )
    # MLflow would add the project files of the working directory, which are not the model's.
    with environment({"MLFLOW_UV_AUTO_DETECT": "false"}):
        save_model(
            str(folder),
            loader_module=__name__,
            data_path=str(model.folder),
            mlflow_model=description,
            signature=description.signature,
            input_example=[dict(zip(_COLUMNS, (_EXAMPLE, *model.directions[0]), strict=True))],
            code_paths=[str(Path(__file__).parents[1])],
            pip_requirements=_pin_dependencies(),
        )


def _pin_dependencies() -> list[str]:
    """Return raymt's dependencies at their installed versions, without extras or training's own."""
    pins = []
    for requirement in metadata.requires("raymt") or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        if "extra ==" not in requirement and name not in _TRAINING_PACKAGES:
            with suppress(metadata.PackageNotFoundError):  # its marker excludes this platform
                version = metadata.version(name).partition("+")[0]  # PyPI has no +cpu build
                pins.append(f"{name}=={version}")
    return pins


class _PyfuncTranslator:
    """Translates a table's rows, each from its own source language to its own target."""

    def __init__(self, folder: str) -> None:
        self._translator = Translator(folder)
        self._lock = threading.Lock()  # MLflow's server calls from several threads

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """Return one translation for each row. A text keeps its line breaks."""
        options = dict(params or {})
        options |= {name: options.get(name) or None for name in ("via", "domain")}
        by_direction: defaultdict[Direction, dict[int, list[str]]] = defaultdict(dict)
        for number, row in enumerate(zip(*(model_input[name] for name in _COLUMNS), strict=True)):
            if not all(isinstance(cell, str) for cell in row):
                message = (
                    f"Row {number + 1} lacks a value. Give each a text, a source and a target."
                )
                raise MlflowException.invalid_parameter_value(message)
            by_direction[row[1], row[2]][number] = row[0].replace("\r\n", "\n").split("\n")
        done: dict[int, str] = {}
        for direction, texts in by_direction.items():
            lines = [line for text in texts.values() for line in text]
            translated = iter(self._translate(lines, direction, options))
            done |= {n: "\n".join(next(translated) for _ in text) for n, text in texts.items()}
        return [done[number] for number in sorted(done)]

    def _translate(self, lines: list[str], direction: Direction, options: Any) -> list[str]:
        try:
            with self._lock:
                return list(self._translator.translate(lines, *direction, **options))
        except RaymtError as error:  # which MLflow's server would answer with a traceback
            raise MlflowException.invalid_parameter_value(str(error)) from None


def _load_pyfunc(data_path: str) -> _PyfuncTranslator:
    """Open a logged model. `mlflow.pyfunc.load_model` calls this."""
    return _PyfuncTranslator(data_path)
