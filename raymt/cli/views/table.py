"""Print a result as JSON or as text, and lay out the tables that the views use."""

import json
from collections.abc import Callable, Iterable, Mapping

from rich import box
from rich.console import Console
from rich.table import Table

from raymt.api.results import ModelDirection, Result, Run, Score
from raymt.buckets.uris import name_of

_LEFT_ALIGNED = (
    "direction",
    "kind",
    "modules",
    "module",
    "dropped",
    "because of",
    "pair",
    "language",
)
_PIPE_WIDTH = 120  # characters, when the output is not a terminal


def show[R: Result | Run](result: R, view: Callable[[R], None], as_json: bool) -> None:
    """Print a result as JSON, or else through its view."""
    if as_json:
        fields = (
            vars(result) | {"folder": name_of(result.folder)} if isinstance(result, Run) else result
        )
        print(json.dumps(fields, indent=1, ensure_ascii=False))
    else:
        view(result)


def show_table(rows: Iterable[Mapping[str, str]]) -> None:
    """Print rows of cells by column title. Columns that are empty throughout are left out."""
    lines = list(rows)
    every = dict.fromkeys(title for line in lines for title in line)
    titles = [title for title in every if any(line.get(title) for line in lines)]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        left = title in _LEFT_ALIGNED
        table.add_column(title, justify="left" if left else "right", overflow="fold")
    for line in lines:
        table.add_row(*(line.get(title, "") for title in titles))
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)


def kind_of(row: Score | ModelDirection) -> str:
    """Return a direction's kind with its pivot or its bridge, as in "zero-shot (denoise)"."""
    if row.via:
        return f"{row.kind} via {row.via}"
    return row.kind if row.bridge in (None, "none") else f"{row.kind} ({row.bridge})"
