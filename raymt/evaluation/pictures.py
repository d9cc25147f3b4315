"""Draw the pictures of reports and of MLflow: heat maps over language pairs, curves and bars."""

import io
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from raymt.languages import Direction

_MAX_LABELLED = 20  # with more languages than this, a cell is too small for its number


def heat_map(
    values: Mapping[Direction, float],
    languages: Sequence[str],
    title: str,
    *,
    digits: int = 1,
    axes: tuple[str, str] = ("source", "target"),
    starred: Collection[Direction] = (),
    top: float = 0.0,
) -> Figure:
    """Draw a value for each pair of languages, with the first of the pair down the side.

    `starred` marks the zero-shot directions. The colour scale reaches at least `top`, so that
    several maps can share one scale.
    """
    codes = [code for code in languages if any(code in pair for pair in values)]
    grid = np.array([[values.get((a, b), np.nan) for b in codes] for a in codes])
    side = min(14.0, 2.6 + 0.55 * len(codes))
    figure = Figure(figsize=(side + 1.3, side), layout="compressed")
    plot = figure.subplots()
    top = max(*values.values(), top, 10.0**-digits)
    image = plot.imshow(grid, cmap="Blues", vmin=0, vmax=top)
    plot.set_facecolor("0.85")
    plot.set_xticks(range(len(codes)), codes, rotation=90 if max(map(len, codes)) > 4 else 0)
    plot.set_yticks(range(len(codes)), codes)
    plot.set(title=title, ylabel=axes[0], xlabel=axes[1] + ("   (* zero-shot)" if starred else ""))
    if len(codes) <= _MAX_LABELLED:
        for (a, b), value in values.items():
            label = f"{value:.{digits}f}" + ("*" if (a, b) in starred else "")
            colour = "white" if value > 0.6 * top else "black"
            plot.text(codes.index(b), codes.index(a), label, ha="center", va="center", color=colour)
    figure.colorbar(image, shrink=0.8)
    return figure


def curves(
    panels: Mapping[str, Mapping[str, Sequence[tuple[float, float]]]], x: str, y: str | None = None
) -> Figure:
    """Draw a panel for each title in `panels`, with a line of (x, y) points for each name.

    `x` and `y` label the axes. If `y` is given, the panels share that axis.
    """
    drawn = {title: lines for title, lines in panels.items() if any(lines.values())}
    names = list(dict.fromkeys(name for lines in drawn.values() for name in lines))
    colour = dict(zip(names, colours(len(names)), strict=True))
    handles = {}
    column_count = 1 + len(names) // 17  # of the legend
    figure = Figure(figsize=(4.2 * len(drawn) + 1.8 * column_count, 3.9), layout="constrained")
    plots = figure.subplots(1, len(drawn), sharey=y is not None, squeeze=False)[0]
    for plot, (title, lines) in zip(plots, drawn.items(), strict=True):
        for name, points in lines.items():
            if points:
                marker = "." if len(points) < 30 else ""
                (handles[name],) = plot.plot(
                    *zip(*points, strict=True), color=colour[name], marker=marker, linewidth=1.3
                )
        plot.set(title=title, xlabel=x)
        plot.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        plot.grid(color="0.9")
    plots[0].set_ylabel(y or "")
    figure.legend(handles.values(), handles, loc="outside right upper", ncols=column_count)
    return figure


def draw_stacked_bars(bars: Mapping[str, Mapping[str, float]], title: str) -> Figure:
    """Draw a horizontal bar for each name in `bars`, split into its parts, with their sum."""
    figure = Figure(figsize=(8, 1.6 + 0.25 * len(bars)), layout="constrained")
    plot = figure.subplots()
    totals = np.zeros(len(bars))
    for part in dict.fromkeys(part for parts in bars.values() for part in parts):
        widths = np.array([parts.get(part, 0.0) for parts in bars.values()])
        plot.barh(list(bars), widths, left=totals, label=part)
        totals = totals + widths
    for index, total in enumerate(totals):
        plot.text(total, index, f" {total:,.1f}", va="center")
    plot.set(title=title, xlim=(0, 1.15 * totals.max()), ylim=(len(bars) - 0.5, -0.5))
    figure.legend(loc="outside right upper")
    return figure


def colours(count: int) -> list[str]:
    """Return `count` colours that can be told apart, as hex codes."""
    if count <= 10:
        return [to_hex(colormaps["tab10"](i)) for i in range(count)]
    return [to_hex(colormaps["turbo"](i / (count - 1))) for i in range(count)]


def png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=120)
    return content.getvalue()
