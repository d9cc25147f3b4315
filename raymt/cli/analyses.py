"""The commands that compare runs or look inside them: study, probe, visualize and ui."""

from pathlib import Path
from typing import Annotated

import typer

import raymt
from raymt.cli.options import (
    AsJson,
    Codes,
    Columns,
    Config,
    Device,
    Encoding,
    Format,
    Model,
    Overrides,
    corpus_of,
)
from raymt.cli.views.scores import show_probe, show_study
from raymt.cli.views.table import show

EncoderTarget = Annotated[
    str | None, typer.Option("--to", help="The target language, if the encoder depends on it.")
]


def study(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Train a set of runs and write their report. The same command again resumes."""
    show(raymt.study(config, overrides or ()), show_study, as_json)


def probe(
    model: Model,
    train: Annotated[
        str | None, typer.Option(help="Inference data to train the classifier on.")
    ] = None,
    test: Annotated[str | None, typer.Option(help="Inference data to test it on.")] = None,
    language: Annotated[str, typer.Option(help="The language to train it in.")] = "en",
    data: Annotated[str | None, typer.Option(help="A parallel corpus, for retrieval.")] = None,
    target: EncoderTarget = None,
    encoding: Encoding = "utf-8",
    file_format: Format = "auto",
    columns: Columns = None,
    codes: Codes = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Test each language's encoder, layer by layer, on inference and on retrieval."""
    # Without --data, --encoding applies to the inference files alone.
    corpus = corpus_of(data, encoding if data else "utf-8", file_format, columns, codes)
    result = raymt.probe(
        model,
        train,
        test,
        data=corpus,
        language=language,
        target=target,
        encoding=encoding,
        device=device,
    )
    show(result, show_probe, as_json)


def visualize(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", help="A .png or .html file.")],
    data: Annotated[
        str | None, typer.Option(help="A parallel corpus; by default the run's test data.")
    ] = None,
    sentences: Annotated[int, typer.Option(help="How many rows of the corpus to show.")] = 100,
    layer: Annotated[
        int | None, typer.Option(help="The encoder layer, from 1; by default the last.")
    ] = None,
    target: EncoderTarget = None,
    encoding: Encoding = "utf-8",
    file_format: Format = "auto",
    columns: Columns = None,
    codes: Codes = None,
    device: Device = "auto",
) -> None:
    """Draw a UMAP of parallel sentences, coloured by language."""
    corpus = corpus_of(data, encoding, file_format, columns, codes)
    path = raymt.visualize(
        model, output, corpus, sentences=sentences, layer=layer, target=target, device=device
    )
    print(f"The map is in {path}")


def ui(
    place: Annotated[
        Path | None,
        typer.Argument(help="A run folder, a folder of runs, or an mlflow.db.", show_default=False),
    ] = None,
    port: Annotated[int, typer.Option(min=1024, max=65000, help="The first port to try.")] = 5000,
    browser: Annotated[bool, typer.Option(help="Open a browser.")] = True,
) -> None:
    """Open MLflow's pages for your runs."""
    from raymt.tracking.ui import open_ui

    open_ui(place, port, browser)
