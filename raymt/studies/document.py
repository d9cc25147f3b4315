"""Write a report's blocks as Markdown, or as one HTML page that needs no other file."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from matplotlib.figure import Figure

from raymt.evaluation.pictures import png

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 1200px;
       margin: 0 auto; padding: 8px 24px 48px; }
h2 { margin-top: 40px; border-bottom: 1px solid #ccc; }
nav a { margin-right: 18px; }
p { max-width: 860px; }
.table { overflow-x: auto; margin: 12px 0; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 12px; border-bottom: 1px solid #e4e4e4; text-align: left;
         vertical-align: top; }
th { border-bottom: 2px solid #999; vertical-align: bottom; }
.number { text-align: right; }
td.number { white-space: nowrap; }
img { max-width: 100%; margin: 8px 16px 8px 0; vertical-align: top; }
"""


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1  # at the left; the others hold numbers


@dataclass(frozen=True)
class Picture:
    figure: Figure
    description: str


Block = Heading | Table | Picture | str  # a str is a paragraph


def as_markdown(title: str, blocks: Iterable[Block]) -> str:
    """Return the report as Markdown, which leaves the pictures out."""
    parts = [f"# {_plain(title)}"]
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {_plain(block.text)}")
        elif isinstance(block, Table):
            rule = ["---" if i < block.text_columns else "--:" for i in range(len(block.header))]
            rows = [map(_plain, block.header), rule, *(map(_plain, row) for row in block.rows)]
            parts.append("\n".join(f"| {' | '.join(row)} |" for row in rows))
        elif isinstance(block, str):
            parts.append(_plain(block))
    return "\n\n".join(parts) + "\n"


def _plain(text: str) -> str:
    """Return text on one line, with Markdown's special characters escaped."""
    return re.sub(r"([\\`*|<\[&]|\b_|_\b)", r"\\\1", " ".join(text.split()))


def as_html(title: str, blocks: Iterable[Block]) -> str:
    """Return the report as an HTML page, with its style and pictures inside it."""
    parts, links = [], []
    for number, block in enumerate(blocks):
        if isinstance(block, Heading):
            parts.append(f"<h{block.level} id=s{number}>{escape(block.text)}</h{block.level}>")
            if block.level == 2:
                links.append(f'<a href="#s{number}">{escape(block.text)}</a>')
        elif isinstance(block, Table):
            rows = [_row("th", block.header, block), *(_row("td", r, block) for r in block.rows)]
            parts.append(f"<div class=table><table>{''.join(rows)}</table></div>")
        elif isinstance(block, Picture):
            source = f"data:image/png;base64,{base64.b64encode(png(block.figure)).decode()}"
            width = round(80 * block.figure.get_figwidth())
            parts.append(f'<img alt="{escape(block.description)}" width={width} src="{source}">')
        else:
            parts.append(f"<p dir=auto>{escape(block)}</p>")
    return "\n".join(
        [
            "<!doctype html><html lang=en><meta charset=utf-8>",
            '<meta name=viewport content="width=device-width, initial-scale=1">',
            f"<title>{escape(title)}</title><style>{_STYLE}</style>",
            f"<h1>{escape(title)}</h1><nav>{' '.join(links)}</nav>",
            *parts,
            "</html>\n",
        ]
    )


def _row(tag: str, cells: Sequence[str], table: Table) -> str:
    parts = []
    for column, cell in enumerate(cells):
        attribute = "dir=auto" if column < table.text_columns else "class=number"
        parts.append(f"<{tag} {attribute}>{escape(cell)}</{tag}>")
    return f"<tr>{''.join(parts)}</tr>\n"
