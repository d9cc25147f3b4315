"""Find a table's header, and decide which of its columns holds which language."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from raymt.data import versions
from raymt.data.readers.base import Reading
from raymt.data.readers.identification import identify_order
from raymt.data.readers.language_codes import is_language, match
from raymt.data.source import Source
from raymt.errors import RaymtError

Record = tuple[int, list[str]]  # a table's row: the number of its first line, and its cells

_MOST_TITLE_ROWS = 30
MOST_COLUMNS = 5000
_ROLES = (
    re.compile(r"(source|src|original|input)([ _-]?(text|sentence|segment))?", re.IGNORECASE),
    re.compile(r"(target|tgt|trg|translation|output)([ _-]?(text|sentence|segment))?", re.I),
)
_CREDIT = re.compile(r"CC[- ]?(BY|0)\b")  # Tatoeba's licence and attribution
_CURE = "Set the corpus's `columns` (or --columns) to names or to positions, as in {}."


@dataclass(frozen=True)
class Columns:
    """The layout of one table."""

    places: dict[str, int]  # each language's column, counted from 0
    width: int
    needed: int  # the fewest cells that a row may have; with fewer, their places are unknown
    start: int = 0  # the index of the first record that holds data
    header: list[str] | None = None


def is_header(cells: Sequence[str], reading: Reading) -> bool:
    """Return whether a row names the languages, or has `source` and `target` cells."""
    return bool(_named(cells, reading) or _by_role(cells))


def find_columns(head: Sequence[Record], source: Source, reading: Reading) -> Columns:
    """Work out a table's layout from its first records, or raise an error if it is ambiguous."""
    given = reading.corpus.columns
    positions = {code: int(n) - 1 for code, n in given.items() if re.fullmatch("[0-9]{1,6}", n)}
    if -1 in positions.values():
        raise RaymtError(f"The columns of {source} are counted from 1. Change the 0 in `columns`.")
    if any(len(cells) > MOST_COLUMNS for _, cells in head):
        raise RaymtError(f"{source} has over {MOST_COLUMNS:,} columns. Check its line ends.")
    rows = [(i, cells) for i, (_, cells) in enumerate(head) if any(map(reading.clean, cells))]
    below = [cells for _, cells in rows]
    # Names that the user gave win over any guess.
    told = len(given) > len(positions) and reading.version > versions.FIRST
    for count, (index, cells) in enumerate(rows[:_MOST_TITLE_ROWS], 1):
        labels = _without_id_columns(cells, below[count:])
        if named := _named(labels, reading):
            if not told and _labels_every_row(named, below[count : count + 3]):
                break
            if (
                not told
                and count < len(below)
                and below[count] != cells
                and _is_fuller_header(below[count], cells, reading)
            ):
                continue
            reading.find(tuple(map(reading.clean, labels)))  # it warns of a second variant
        elif _by_role(cells):
            if len(positions) < len(given) and reading.version > versions.FIRST:
                continue  # `columns` names others
            named = {} if positions else role_columns(cells, below[count:], source, reading)
        else:
            continue
        if any(sum(map(bool, above)) > 1 for above in below[: count - 1]):
            reading.note(
                f"{source}: the rows above the header, line {head[index][0]}, are skipped."
            )
        places = _inside(named | positions, len(cells), source)
        return Columns(places, len(cells), max(places.values()) + 1, index + 1, cells)
    return _without_header(below, positions, source, reading)


def role_columns(
    names: Sequence[str], sample: Iterable[Sequence[str]], source: Source, reading: Reading
) -> dict[str, int]:
    """Return the indices of `source` and `target`, by language, if the names have both.

    `sample` has some rows' cells. It is consumed only if the languages have to be identified.
    """
    if not (roles := _by_role(names)):
        return {}
    if any("lang" in name.lower() for name in names):
        raise RaymtError(
            f"{source} names its languages row by row, which raymt does not follow. If all "
            "rows are of one pair, give each language's column in `columns` (or --columns), as "
            f"in {reading.languages[0]}={names[roles[0]].strip()},"
            f"{reading.languages[-1]}={names[roles[1]].strip()}."
        )
    order = _order(source, reading, {index: names[index].strip() for index in roles}, sample)
    return dict(zip(order, roles, strict=True))


def _without_id_columns(cells: list[str], below: Sequence[list[str]]) -> list[str]:
    """Return a header's cells, with a blank for `id` or `No` above a column of numbers.

    Those would otherwise be taken for Indonesian and Norwegian.
    """

    def holds_ids(place: int) -> bool:
        values = [row[place].strip() for row in below if row[place:] and row[place].strip()]
        return (
            len(cells) > 2
            and cells[place].strip().lower() in ("id", "no", "nr")
            and all(map(str.isdecimal, values))
        )

    return ["" if holds_ids(place) else cell for place, cell in enumerate(cells)]


def _labels_every_row(named: dict[str, int], following: Sequence[list[str]]) -> bool:
    """Return whether the next rows have language codes in the same columns as this one.

    Then the codes are data and not a header, as in `deu eng Hallo Hi`.
    """
    return bool(following) and all(
        len(row) >= max(max(named.values()) + 1, len(named) + 2)
        and all(is_language(row[place]) and not row[place].istitle() for place in named.values())
        for row in following
    )


def _is_fuller_header(row: list[str], above: list[str], reading: Reading) -> bool:
    """Return whether `row` has the bare codes, so that the row above it is only a title.

    A title may name the languages too.
    """
    codes = {cell.strip().lower() for cell in row} & {code.lower() for code in reading.languages}
    return len(codes) > 1 and not codes <= {cell.strip().lower() for cell in above}


def _without_header(
    rows: Sequence[list[str]], positions: dict[str, int], source: Source, reading: Reading
) -> Columns:
    """Return the layout of a table with no header, from `columns` or from its columns of text."""
    widths = Counter(len(cells) for cells in rows if len(cells) > 1) or Counter([1])
    width = max(widths, key=lambda n: (widths[n], n == len(reading.languages), -n))
    if positions and len(positions) == len(reading.corpus.columns):
        return Columns(_inside(positions, width, source), width, width)
    first = next((cells for cells in rows if len(cells) > 1), rows[0] if rows else [])
    # Columns that are empty throughout are a spreadsheet's margins.
    used = [n for n in range(width) if any(len(c) == width and c[n].strip() for c in rows)]
    last = used[-1] if used else 0
    if reading.version > versions.FIRST and len(used) > 2:
        whole = [cells for cells in rows if len(cells) == width]
        used = [n for n in used if not all(_CREDIT.match(cells[n]) for cells in whole)]
    labels = [reading.clean(cell) for cell in first if cell.strip()]
    # A header of other languages than were asked for. `No` and `Ja` are words, and not codes.
    coded = [name for name in labels if is_language(name) and (name[3:] or not name.istitle())]
    partly = match(coded, reading.languages, {}, reading.version) and len(set(labels)) > 1
    foreign = partly or len(set(map(str.lower, coded))) > 1
    if reading.corpus.columns or foreign or len(used) != len(reading.languages):
        example = ",".join(f"{code}={n}" for n, code in enumerate(reading.languages[:3], 1))
        shown = " | ".join(label[:30] for label in labels[:8])
        raise RaymtError(
            f"Cannot tell which of the {len(used)} column(s) of {source} hold "
            f"{', '.join(reading.languages)}: its first row is '{shown}'. {_CURE.format(example)}"
        )
    order = _order(source, reading, {index: str(index + 1) for index in used}, rows)
    return Columns(dict(zip(order, used, strict=True)), last + 1, last + 1)


def _named(cells: Sequence[str], reading: Reading) -> dict[str, int]:
    """Return each language's column, or {} if this row names too few languages to be the header."""
    labels, corpus = list(map(reading.clean, cells)), reading.corpus
    names = {code: name for code, name in corpus.columns.items() if not name.isdecimal()}
    found = match(labels, reading.languages, corpus.codes | names, reading.version)
    wanted = min(2, len(names) or len(reading.languages))
    if len(found) < wanted or not names.keys() <= found.keys():
        return {}
    for fitting in found.values():
        if labels.count(fitting[0]) > 1 and len(reading.languages) > 1:
            raise RaymtError(
                f"{corpus.path} has two columns named {fitting[0]}. Rename one of them."
            )
    return {code: labels.index(fitting[0]) for code, fitting in found.items()}


def _by_role(cells: Sequence[str]) -> list[int]:
    """Return the places of the columns headed `source` and `target` or the like, or else []."""
    places = [
        [n for n, cell in enumerate(cells) if role.fullmatch(cell.strip())] for role in _ROLES
    ]
    return [found[0] for found in places] if all(len(found) == 1 for found in places) else []


def _order(
    source: Source, reading: Reading, columns: dict[int, str], sample: Iterable[Sequence[str]]
) -> Sequence[str]:
    """Return the languages of unnamed columns, in order. `columns` has their labels by index.

    The order is that of the corpus's `languages` or of the file's name. If both are missing, or
    they conflict, it is identified from the rows in `sample`.
    """
    count = len(columns)
    words = [word for word in re.split(r"[._-]", source.name) if len(word) < 4]
    fitting = match(words, reading.languages, {}, reading.version)
    places = {code: words.index(fit[0]) for code, fit in fitting.items()}
    hinted = tuple(sorted(places, key=places.__getitem__))
    order = reading.corpus.languages or (hinted if len(hinted) == count else reading.languages)
    if len(order) != count:
        raise RaymtError(
            f"{source} has {count} columns of text, and does not say of which languages. List "
            "them in order in the corpus's `languages`, or name its `columns` (--columns)."
        )
    stated = {reading.corpus.languages, hinted if len(hinted) == count else ()} - {()}
    if count == 1 or len(stated) == 1:
        return order
    example = ",".join(map("{}={}".format, order, columns.values()))
    if reading.version < versions.STRICT:
        reading.note(f"The columns of {source} are assumed to be {example}.")
        return order
    rows = [cells for cells in sample if len(cells) > max(columns)]
    if identified := identify_order([[cells[index] for cells in rows] for index in columns], order):
        return identified
    cause = "its name and `languages` give different orders" if stated else "nothing names them"
    raise RaymtError(
        f"Cannot tell which columns of {source} hold {', '.join(order)}: {cause}, and language "
        f"identification is inconclusive. {_CURE.format(example)}"
    )


def _inside(places: dict[str, int], width: int, source: Source) -> dict[str, int]:
    """Return `places`, after checking that they are different columns and that all exist."""
    if max(places.values()) >= width or len(set(places.values())) < len(places):
        raise RaymtError(
            f"{source} has {width} column(s). In `columns`, give each language a different "
            f"position from 1 to {width}."
        )
    return places
