"""Find what is not text in a program's message: directives, layout and the accelerator's mark."""

import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from raymt.inference.documents.segments import Code, Passage, Piece, with_codes, written

_LAYOUT = re.compile(r"[ \n]*[\x00-\x09\x0b-\x1f](?:(?<=\x1b)\[[\d;]*m)?| *\n\s*| {3,}")
_MARKED_LABEL = re.compile(r"([_~&])[A-Z][a-z]")  # as _Open is
_NO_ACCELERATOR = re.compile(r"&\w+;|[A-Z][_&][A-Z]|[\n/=<{]")
_LONGEST_LABEL = 100


@dataclass(frozen=True)
class _Syntax:
    """One kind of format string."""

    flags: str  # the names that come before -format in a PO file's flags
    directive: str  # a regular expression; its group `ordered` matches if it has no name or number
    escape: Callable[[str], str]  # makes a text hold no directive


_SYNTAXES = (
    _Syntax(
        "c objc python php perl ruby javascript java-printf awk lua tcl go d elisp librep boost "
        "gcc-internal gfc-internal object-pascal",
        r"%%|%[<>]|%\d+%(?!\w)|%\{\w+\}|%(?:\d+\$|\([^()]*\)|<\w+>(?<![\dXR]>)|(?P<ordered>))"
        r"[-+ #0'I]{0,6}(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\d*|\*(?:\d+\$)?))?"
        r"(?:<PRI\w+>|(?:hh|ll|[hlLqjzZt])?(?:[A-Z][A-Z_]{2,}|[A-Za-z@]))",
        lambda text: text.replace("%", "%%"),
    ),
    _Syntax(
        "qt qt-plural kde kde-kuit smalltalk ycp",
        r"%L?(?:\d\d?|n)",
        lambda text: re.sub(r"%(?=L?[\dn])", "% ", text),
    ),
    _Syntax(
        "python-brace perl-brace csharp java c++ rust",
        r"\{\{|\}\}|\{(?:(?P<ordered>)(?=[:!}]))?(?:[^{}]|\{[^{}]*\})*+\}",
        lambda text: text.replace("{", "(").replace("}", ")"),
    ),
    _Syntax("java", r"(?!)", lambda text: re.sub("''?", "''", text)),
    _Syntax("sh", r"\$\w+|\$\{\w+\}", lambda text: re.sub(r"\$(?=[\w{(]|$)", "$ ", text)),
)


class Message:
    """One source string of a catalogue, and the way from its translated pieces to a string."""

    def __init__(self, text: str, flags: Collection[str], markers: Collection[str]) -> None:
        """`markers` are the characters that mark accelerators in its catalogue."""
        self.text = text
        self._syntaxes = [
            syntax
            for syntax in _SYNTAXES
            if any(f"{name}-format" in flags for name in syntax.flags.split())
        ]
        pieces: Passage = [text]
        for syntax in self._syntaxes:
            pieces = _split(pieces, re.compile(syntax.directive), _directive)
        self.directives = sorted(piece.raw for piece in pieces if isinstance(piece, Code))
        self._accelerator = ""  # its marker and its letter
        self.pieces = self._without_accelerator(with_layout(pieces), markers)

    def written(self, pieces: Passage | None) -> str:
        """Return the translation as a string. None stands for the source's own pieces."""
        if pieces is None:
            return self.text
        return written(self._with_accelerator(pieces), self._escape)

    def _escape(self, text: str) -> str:
        for syntax in self._syntaxes:
            text = syntax.escape(text)
        return text

    def _without_accelerator(self, pieces: Passage, markers: Collection[str]) -> Passage:
        """Take the mark out of a label such as Pre_view, so that the model knows the word."""
        is_label = len(self.text) <= _LONGEST_LABEL and not _NO_ACCELERATOR.search(self.text)
        for marker in markers if is_label else ():
            found = re.search(rf"{marker}[^\W_]", self.text)
            if not found or self.text.count(marker) > 1:
                continue
            is_sentence = self.text.endswith(".") and not self.text.endswith("...")
            inside_word = self.text[: found.start()][-1:].isalnum()
            if marker == "_" and inside_word and (is_sentence or not self.text[0].isupper()):
                continue  # a name such as file_name
            if any(isinstance(piece, str) and found[0] in piece for piece in pieces):
                self._accelerator = found[0]
                return [p.replace(marker, "") if isinstance(p, str) else p for p in pieces]
        return pieces

    def _with_accelerator(self, pieces: Passage) -> Passage:
        """Mark the source's letter if the translation has it, or else the first letter."""
        if not self._accelerator:
            return pieces
        marker, letter = self._accelerator[0], self._accelerator[1]
        result = [p.replace(marker, "") if isinstance(p, str) else p for p in pieces]
        for wanted in (rf"\b{letter}", letter, r"[^\W\d_]"):
            # The first alternative passes over placeholders that have no flag, such as $(ARG1).
            pattern = re.compile(rf"[%$#][\w(){{}}]+|({wanted})", re.IGNORECASE)
            for place, piece in enumerate(result):
                for found in pattern.finditer(piece) if isinstance(piece, str) else ():
                    if found[1]:
                        result[place] = found.string[: found.start()] + marker
                        result.insert(place + 1, found.string[found.start() :])
                        return result
        return result


def accelerator_markers(texts: Iterable[str], declared: str) -> list[str]:
    """Return the characters that mark accelerators: the declared one, and any that start labels."""
    used = {found[1] for text in texts if (found := _MARKED_LABEL.match(text))}
    return [marker for marker in "_~&" if marker in used or marker == declared]


def with_layout(pieces: Passage) -> Passage:
    """Turn the line breaks, tabs, control characters and wide gaps of a text into codes."""

    def code(found: re.Match[str]) -> Code:
        return Code(found[0], "line" if found[0].replace(" ", "") == "\n" else "break")

    return _split(pieces, _LAYOUT, code)


def _directive(found: re.Match[str]) -> Code:
    return Code(found[0], ordered=found.groupdict().get("ordered") is not None)


def _split(
    pieces: Passage, pattern: re.Pattern[str], code: Callable[[re.Match[str]], Piece]
) -> Passage:
    parts = (with_codes(p, pattern, code) if isinstance(p, str) else [p] for p in pieces)
    return [piece for own in parts for piece in own]
