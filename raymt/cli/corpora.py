"""The commands under `raymt data`."""

import json
from pathlib import Path
from typing import Annotated

import typer

import raymt
from raymt.cli.options import AsJson, Codes, Columns, Config, Encoding, Format, Overrides
from raymt.cli.views.planning import show_data_report
from raymt.cli.views.table import show


def check(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Show what each corpus holds, and look for leaks, swaps and shifts."""
    show(raymt.check_data(config, overrides or ()), show_data_report, as_json)


def prepare(config: Config, overrides: Overrides = None) -> None:
    """Clean, tokenise and index the corpora ahead of training, on CPUs alone."""
    raymt.prepare_data(config, overrides or ())


def cat(
    pattern: Annotated[
        str,
        typer.Argument(
            help="A corpus's path, which may have {lang} or {pair}.", show_default=False
        ),
    ],
    languages: Annotated[str, typer.Option(help="Two or more, as in en,de.", show_default=False)],
    encoding: Encoding = "utf-8",
    file_format: Format = "auto",
    columns: Columns = None,
    codes: Codes = None,
) -> None:
    """Print what raymt reads: a JSON object for each row that has two of the languages."""
    options = {"encoding": encoding, "format": file_format, "columns": columns, "codes": codes}
    for row in raymt.read_corpus({"path": pattern, **options}, languages):
        print(json.dumps(row, ensure_ascii=False))


def download(
    name: Annotated[str, typer.Argument(help="The corpus: multi30k.", show_default=False)],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The folder to fill; by default data/NAME."),
    ] = None,
    mirror: Annotated[str | None, typer.Option(help="Fetch the same files from this URL.")] = None,
) -> None:
    """Fetch a public corpus, and check its checksums."""
    from raymt.data import download as downloads

    dataset, folder = downloads.find_dataset(name), output or Path("data", name)
    downloads.download(dataset, folder, mirror)
    print(f"{len(dataset.files)} files are in {folder}")
