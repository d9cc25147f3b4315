"""Project parallel sentences into a plane by UMAP, and draw them (Escolano et al., section 5.2)."""

import html
import importlib.util
import json
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import islice
from pathlib import Path
from string import Template
from typing import TypedDict

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from raymt.config.study_schema import check_sentences
from raymt.data.corpus import CorpusSource
from raymt.data.held_out import spread
from raymt.errors import RaymtError
from raymt.evaluation.evaluator import held_out_readers
from raymt.evaluation.pictures import colours, png
from raymt.evaluation.probing.encoders import Encoders
from raymt.evaluation.probing.probe import encoded_languages, warn_of_unused_target
from raymt.files import require_local, write_bytes
from raymt.storage.model_folder import ModelPath, StoredModel

log = logging.getLogger(__name__)

_NEIGHBOURS = 15
_MAX_ROWS = 100_000  # of each corpus, that are read to choose the sentences from
_MARKERS = "os^Dv<>Pph"


class Point(TypedDict):
    """One sentence's place on a map."""

    row: int  # the same for a sentence and its translations
    language: str
    text: str
    x: float  # from 0 to 1
    y: float


def write_map(
    model: StoredModel,
    output: ModelPath,
    data: CorpusSource | None,
    sentences: int,
    layer: int | None,
    target: str | None,
    device: str,
) -> Path:
    """Write a map as a picture or a page. `raymt.visualize` explains the arguments."""
    require_local(output)
    path = Path(output).expanduser()
    if path.suffix.lower() not in (".png", ".html", ".htm") or path.is_dir():
        raise RaymtError(f"Cannot write a map to {output}. Give a file that ends in .png or .html.")
    depth = model.manifest.model.encoder_layers
    layer = depth if layer is None else layer
    if not 1 <= layer <= depth:
        raise RaymtError(f"The encoder has no layer {layer}. Choose one from 1 to {depth}.")
    check_sentences(sentences)
    require_umap()
    warn_of_unused_target(model, target)

    points = map_points(model, map_rows(model, data, sentences), layer, target, device)
    title = f"{model.manifest.model.architecture} model, encoder layer {layer}"
    if path.suffix.lower() == ".png":
        write_bytes(path, png(map_figure({title: points})))
    else:
        write_bytes(path, map_page(title, points).encode())
    return path


def require_umap() -> None:
    if importlib.util.find_spec("umap") is None:
        raise RaymtError("A map needs umap-learn. Install it with: pip install 'raymt[visualize]'")


def map_rows(model: StoredModel, data: CorpusSource | None, count: int) -> list[dict[str, str]]:
    """Choose `count` distinct rows, each in two or more languages that the model can encode."""
    codes, readers = encoded_languages(model), held_out_readers(model, data)
    read = (row for reader in readers for row in islice(reader.rows(), _MAX_ROWS))
    rows = ({code: row[code][0] for code in codes if code in row} for row in read)
    distinct = {tuple(row.items()): row for row in rows if len(row) > 1}
    if len(distinct) < 3:
        raise RaymtError(
            "A map needs three or more different sentences, each in two languages that the model "
            "can encode. Check --data."
        )
    return spread(list(distinct.values()), count)


def map_points(
    model: StoredModel, rows: Sequence[dict[str, str]], layer: int, target: str | None, device: str
) -> list[Point]:
    """Encode the rows' sentences, and place them in the unit square. `layer` counts from 1.

    UMAP is seeded, so the same input gives the same map.
    """
    codes = list(dict.fromkeys(code for row in rows for code in row))
    encoders = Encoders(model, codes, target, device)
    log.info("Mapping %d sentences in %s", len(rows), ", ".join(codes))
    places, vectors = [], []
    for code in codes:
        numbers = [number for number, row in enumerate(rows) if code in row]
        places += [(number, code) for number in numbers]
        vectors.append(encoders.vectors([rows[n][code] for n in numbers], code)[layer - 1])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about TensorFlow, and that a seed means one thread
        from umap import UMAP

        reducer = UMAP(min(_NEIGHBOURS, len(places) - 1), metric="cosine", random_state=0)
        plane = reducer.fit_transform(torch.cat(vectors).float().numpy())
    # Scale both axes alike, and centre the shorter one.
    plane = np.nan_to_num(plane - np.nanmin(plane, 0))
    plane /= max(plane.max(), 1e-9)
    plane += (1 - plane.max(0)) / 2
    return [
        Point(row=number, language=code, text=rows[number][code], x=round(x, 4), y=round(y, 4))
        for (number, code), (x, y) in zip(places, plane.tolist(), strict=True)
    ]


def map_figure(maps: Mapping[str, Sequence[Point]]) -> Figure:
    """Draw a panel for each title. Faint lines join a sentence to its translations."""
    codes = list(dict.fromkeys(point["language"] for points in maps.values() for point in points))
    across = min(len(maps), 3)
    down = math.ceil(len(maps) / across)
    figure = Figure(figsize=(5.5 * across + 1, 5.7 * down), layout="constrained")
    marks = {}
    for number, (title, points) in enumerate(maps.items(), 1):
        plot = figure.add_subplot(down, across, number, xticks=[], yticks=[], aspect="equal")
        plot.set_title(title, parse_math=False)
        first: dict[int, Point] = {}  # of each row, which its other points are joined to
        ends = [(first.setdefault(point["row"], point), point) for point in points]
        lines = [[(end["x"], end["y"]) for end in pair] for pair in ends]
        plot.add_collection(
            LineCollection(lines, colors="0.6", linewidths=0.3, alpha=0.4, zorder=0)
        )
        for i, (code, colour) in enumerate(zip(codes, colours(len(codes)), strict=True)):
            if own := [point for point in points if point["language"] == code]:
                # Hollow and of different shapes, since translations often lie on top of each other.
                marks[code] = plot.scatter(
                    [point["x"] for point in own],
                    [point["y"] for point in own],
                    s=34,
                    marker=_MARKERS[i % len(_MARKERS)],
                    facecolors="none",
                    edgecolors=colour,
                    linewidths=1,
                )
        plot.set(xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    figure.legend(marks.values(), marks, loc="outside right upper", ncols=1 + len(marks) // 25)
    return figure


def map_page(title: str, points: Sequence[Point]) -> str:
    """Return an interactive HTML page of the map, which works offline."""
    codes = list(dict.fromkeys(point["language"] for point in points))
    data = {"colours": dict(zip(codes, colours(len(codes)), strict=True)), "points": points}
    template = Template(
        (files("raymt.evaluation.probing") / "map.html").read_text(encoding="utf-8")
    )
    # Escaped, so that a sentence with </script> in it cannot end the element that holds the data.
    content = json.dumps(data, ensure_ascii=False).replace("<", "\\u003c")
    return template.substitute(title=html.escape(title), data=content)
