"""Make a corpus from LibreOffice's translations: python prepare.py UNPACKED OUTPUT [LANGUAGES]

UNPACKED is the folder into which `dpkg -x` has put Debian's libreoffice-l10n-* and
libreoffice-help-* packages. Without the English help, only the interface is read. LANGUAGES are
those beside English, by default de,fr. One that is written as da:2000 keeps only that many training
rows. OUTPUT gets line-aligned train, valid and test files, and PO templates of the interface for
score.py.
"""

import hashlib
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import lxml.html
import sentencex
from babel.messages import Catalog, mofile, pofile

import raymt

Row = dict[str, str]

CATALOGUES = "usr/lib/libreoffice/program/resource"
HELP = "usr/share/libreoffice/help"
HELD_OUT = {"test": 1000, "valid": 500}

ACCELERATOR = re.compile(r"[~_](?=[^\W_])")
TAG = re.compile(r"</?[gx]\d+/?>")
ENCLOSED = re.compile(r"<(g\d+)>(.*)</\1>")
# The directives that msgfmt can check. A compiled catalogue has lost the flags that name them.
FORMATS = {"qt-format": re.compile(r"%[1-9]"), "c-format": re.compile(r"%[sd]\b")}


def interface(root: Path, languages: Sequence[str]) -> Iterator[tuple[str, Row]]:
    """Yield each message of the interface, after the name of its catalogue."""
    for first in sorted((root / CATALOGUES / languages[0]).glob("LC_MESSAGES/*.mo")):
        rows: dict[str, Row] = {}
        for code in languages:
            path = root / CATALOGUES / code / "LC_MESSAGES" / first.name
            if has_messages(path):  # a language may have left a whole catalogue untranslated
                for row in raymt.read_corpus(path, ["en", code]):
                    rows[row["en"]] = row | rows.get(row["en"], {})  # the first of its contexts
        yield from ((first.stem, row) for row in rows.values())


def has_messages(catalogue: Path) -> bool:
    with catalogue.open("rb") as file:
        return len(mofile.read_mo(file)) > 0


def without_accelerators(row: Row) -> Row:
    """Remove the mark from labels such as _Open and Pre~view, but not from names such as A_B."""
    unmarked = {code: ACCELERATOR.sub("", text, count=1) for code, text in row.items()}
    is_label = len(ACCELERATOR.findall(row["en"])) < 2 and not re.search(r"[A-Z]_[A-Z]", row["en"])
    return unmarked if is_label else row


def help_pages(root: Path, languages: Sequence[str]) -> Iterator[Row]:
    """Yield the paragraphs and headings of the help, which have the same id in every language."""
    english = root / HELP / "en-US"
    for page in sorted(english.glob("text/**/*.html")):
        paths = {"en": page} | {c: root / HELP / c / page.relative_to(english) for c in languages}
        found = {code: paragraphs(path) for code, path in paths.items() if path.exists()}
        for key in found["en"]:
            row = {code: tagged(own[key]) for code, own in found.items() if key in own}
            yield numbered(row)


def paragraphs(page: Path) -> dict[str, lxml.html.HtmlElement]:
    """Return a page's paragraphs and headings by id, without code and ids that come twice."""
    found = [
        element
        for element in lxml.html.parse(page).iter("p", "h1", "h2", "h3", "h4", "h5", "h6")
        if element.get("id", "").startswith(("par_", "hd_"))
        and "code" not in element.get("class", "")
    ]
    counts = Counter(element.get("id") for element in found)
    return {element.get("id"): element for element in found if counts[element.get("id")] == 1}


def tagged(element: lxml.html.HtmlElement) -> str:
    """Return an element's text, with its inline markup between the characters \\0 and \\1.

    A tag is named by its class or its link, which are the same in every language.
    """
    parts = [element.text or ""]
    for child in element:
        name = f"{child.tag} {child.get('class')} {child.get('href', '').rpartition('/')[2]}"
        if child.get("class") == "switchinline":  # a variant for each system: the last is the usual
            parts += map(tagged, child[-1:])
        elif child.tag == "br":
            parts.append(" ")
        elif (inner := tagged(child)).strip():
            parts.append(f"\0{name}\1{inner}\0/\1")
        else:
            parts.append(inner)
        parts.append(child.tail or "")
    return "".join(parts)


def numbered(row: Row) -> Row:
    """Write the markup as <g1>…</g1>, as documents do. It is dropped if the languages disagree."""
    numbers: dict[tuple[str, int], int] = {}

    def renamed(text: str) -> str:
        parts, seen, stack = re.split("[\0\1]", text), Counter[str](), []
        for place in range(1, len(parts), 2):
            if (name := parts[place]) == "/":
                parts[place] = f"</g{stack.pop()}>"
            else:
                seen[name] += 1
                stack.append(numbers.setdefault((name, seen[name]), len(numbers) + 1))
                parts[place] = f"<g{stack[-1]}>"
        return " ".join("".join(parts).split())

    row = {code: renamed(text) for code, text in row.items()}
    if not tags_agree(row):
        return {code: " ".join(TAG.sub("", text).split()) for code, text in row.items()}
    while all(map(ENCLOSED.fullmatch, row.values())):
        row = {code: ENCLOSED.sub(r"\2", text).strip() for code, text in row.items()}
    return row


def tags_agree(row: Row) -> bool:
    """Return whether every language has the same tags, and closes each one that it opens."""
    first, *others = (sorted(TAG.findall(text)) for text in row.values())
    closed = all(count == 2 for count in Counter(tag.replace("/", "") for tag in first).values())
    return closed and all(tags == first for tags in others)


def sentences(code: str, text: str) -> list[str]:
    return [sentence.strip() for sentence in sentencex.segment(code, text) if sentence.strip()]


def in_sentences(row: Row) -> list[Row]:
    """Split a row into sentences, if its languages have as many and their tags then agree."""
    split = {code: sentences(code, text) for code, text in row.items()}
    if len(set(map(len, split.values()))) > 1:
        return [row]
    rows = [dict(zip(split, texts, strict=True)) for texts in zip(*split.values(), strict=True)]
    return rows if all(map(tags_agree, rows)) else [row]


def key(english: str) -> str:
    """Return what is equal for sentences that differ only in tags, case, digits or punctuation."""
    return "".join(filter(str.isalpha, TAG.sub("", english))).casefold()


def translated(row: Row) -> Row:
    """Drop the languages whose text is blank, or is a whole English sentence left as it was."""
    is_long = len(row["en"].split()) > 3
    return {c: t for c, t in row.items() if t and not (c != "en" and is_long and t == row["en"])}


def split(rows: Iterable[Row], count: int) -> dict[str, list[Row]]:
    """Split by English sentence: no training row holds one that is in the other two sets.

    Those sets have all `count` languages, and are chosen by a hash of the English.
    """
    unique: dict[str, Row] = {}
    for row in map(translated, rows):
        if key(row.get("en", "")) and len(row) > len(unique.get(row["en"], "1")):
            unique[row["en"]] = row
    single = (row for row in unique.values() if len(sentences("en", row["en"])) == 1)
    candidates = {key(row["en"]): row for row in single if len(row) == count}
    order = sorted(candidates, key=lambda text: hashlib.sha256(text.encode()).digest())
    sets, held = {}, set[str]()
    for name, size in HELD_OUT.items():
        chosen = order[len(held) : len(held) + size]
        sets[name] = [candidates[one] for one in chosen]
        held.update(chosen)
    sets["train"] = [
        row
        for english, row in unique.items()
        if held.isdisjoint(map(key, [english, *sentences("en", TAG.sub("", english))]))
    ]
    return sets


def cut(rows: Sequence[Row], code: str, size: int) -> None:
    """Take a language out of all but `size` rows, which are chosen by a hash."""
    own = [row for row in rows if code in row]
    own.sort(key=lambda row: hashlib.sha256(f"{code} {row['en']}".encode()).digest())
    for row in own[size:]:
        del row[code]


def write_templates(messages: Iterable[tuple[str, Row]], test: Sequence[Row], folder: Path) -> None:
    """Write each catalogue's test messages, and all that have a directive, as a PO template."""
    held = {key(row["en"]) for row in test}
    templates: dict[str, Catalog] = {}
    for name, row in messages:
        flags = {flag for flag, pattern in FORMATS.items() if pattern.search(row["en"])}
        if flags or key(row["en"]) in held:
            catalogue = templates.setdefault(name, Catalog(project="LibreOffice"))
            catalogue.add(row["en"]).flags = flags  # in place of Babel's guesses
    folder.mkdir(parents=True, exist_ok=True)
    for name, catalogue in templates.items():
        with (folder / f"{name}.pot").open("wb") as file:
            pofile.write_po(file, catalogue)


def main(unpacked: str, output: str, codes: str = "de,fr") -> None:
    sizes = dict(entry.partition(":")[::2] for entry in codes.split(","))
    root, folder, languages = Path(unpacked), Path(output), list(sizes)
    places = [CATALOGUES, HELP] if (root / HELP / "en-US").is_dir() else [CATALOGUES]
    for path in (root / place / code for place in places for code in languages):
        if not path.is_dir():
            sys.exit(f"There is no {path}. Unpack that language's packages with dpkg -x.")
    messages = list(interface(root, languages))
    rows = [*(without_accelerators(row) for _, row in messages), *help_pages(root, languages)]
    sets = split((part for row in rows for part in in_sentences(row)), len(languages) + 1)
    for code in filter(sizes.get, languages):
        cut(sets["train"], code, int(sizes[code]))
    write_templates(messages, sets["test"], folder / "templates")
    for name, own in sets.items():
        for code in ("en", *languages):
            lines = "".join(f"{row.get(code, '')}\n" for row in own)
            (folder / f"{name}.{code}").write_text(lines, encoding="utf-8")
        print(f"{name}: {len(own):,} rows")


if __name__ == "__main__":
    main(*sys.argv[1:]) if 3 <= len(sys.argv) <= 4 else sys.exit(__doc__)
