"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from raymt.config import schema
from raymt.errors import RaymtError

Config = Annotated[Path, typer.Argument(help="A YAML config.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Settings to change, as in train.steps=500.", show_default=False),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

Model = Annotated[
    Path,
    typer.Argument(
        help="A run, a model, a checkpoint, s3://... or models:/NAME@ALIAS.", show_default=False
    ),
]
ModelOrExport = Annotated[
    Path,
    typer.Argument(
        help="A run, a model, a checkpoint, an export, s3://... or models:/NAME@ALIAS.",
        show_default=False,
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or one such as cuda:1.")]
Source = Annotated[str, typer.Option("--from", help="The source language.")]
Target = Annotated[str, typer.Option("--to", help="The target language.")]
Beam = Annotated[int | None, typer.Option(help="The beam size; by default the model's.")]
LengthPenalty = Annotated[
    float | None, typer.Option(help="Higher favours longer outputs; by default the model's.")
]
NoRepeat = Annotated[
    int | None, typer.Option(help="Forbid repeating any n-gram of this many pieces.")
]
Split = Annotated[str, typer.Option(help="auto splits lines into sentences; none does not.")]
Protect = Annotated[
    str, typer.Option(help="auto keeps placeholders, tags, numbers and case; none does not.")
]
Glossary = Annotated[
    str | None, typer.Option(help="A table of terms and names, with a column for each language.")
]
Domain = Annotated[str | None, typer.Option(help="Use the adapters of this domain.")]
Patterns = Annotated[
    list[str] | None,
    typer.Option(
        "--pattern", help="A regular expression for more text to keep. It may be repeated."
    ),
]

_FORMATS = ", ".join(get_args(schema.Format))
Encoding = Annotated[
    str, typer.Option(help="The input's encoding. A corpus may have several: en=utf-8,de=cp1252.")
]
Format = Annotated[str, typer.Option("--format", help=f"The corpus's format: {_FORMATS}.")]
Columns = Annotated[str | None, typer.Option(help="The corpus's columns, as in en=source,de=3.")]
Codes = Annotated[str | None, typer.Option(help="The corpus's own codes, as in en=eng,de=deu.")]


def corpus_of(
    data: str | None,
    encoding: str,
    file_format: str,
    columns: str | None,
    codes: str | None,
    references: list[str] | None = None,
) -> dict[str, Any] | None:
    """Turn --data and the options that describe it into a corpus's keys, as in a config."""
    keys = {"columns": columns, "codes": codes, "references": references}
    keys |= {"format": None if file_format == "auto" else file_format}
    keys |= {"encoding": None if encoding == "utf-8" else encoding}
    given = {key: value for key, value in keys.items() if value}
    if given and not data:
        flag = next(iter(given)).replace("references", "reference")
        raise RaymtError(f"--{flag} is one of the options that describe --data. Give that too.")
    return {"path": data, **given} if data else None
