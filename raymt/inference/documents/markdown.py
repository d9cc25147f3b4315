"""Translate the text of a Markdown document, which markdown-it parses."""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from raymt.data.readers.xml import MAX_DEPTH
from raymt.errors import RaymtError
from raymt.inference.documents import html
from raymt.inference.documents.job import Edit, Job
from raymt.inference.documents.segments import Code, Passage, Piece, joined, with_codes, written

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

_HOLDERS = {"paragraph_open", "heading_open", "dt_open", "th_open", "td_open"}  # of text
_TOML_FRONT_MATTER = re.compile(r"\+\+\+\n.*?\n\+\+\+$", re.DOTALL | re.MULTILINE)
_LEAD = re.compile(r"\[[ xX]\] +|\[!\w+\][+-]?\s+|\s*")  # a task's box, or the kind of an alert
# What the parser takes for text, and other dialects do not: templates, addresses, wiki links,
# references to other pages, emoji, a table of contents, footnotes, and a heading's attributes.
_EXTENSIONS = re.compile(
    rf"{html.TEMPLATE}|(?:(?<![\w+.-])[a-z][a-z+.-]{{1,20}}://|\bwww\.)[!-;=?-~]*[\w/=#-]"
    r"|\[\[[^\[\]]*\]\]|\[[^\[\]]*\]\[[^\[\]]*\]|(?<![\w:]):[a-z][a-z\d_+-]*:(?![\w:])|^\[TOC\]$"
    r"|(?P<mark>\[\^[^\[\] ]+\])|(?P<break>\{[#:.][^{}]*\})",
    re.ASCII,
)
_SYNTAX = re.compile(
    r"[\\`*\[\]~]|(?<![^\W_])_|_(?![^\W_])|\{(?=[{%#:.])|:(?=//)|(?<=www)\.|!$", re.IGNORECASE
)
_BLOCK_START = re.compile(
    r"^( *\d*?)((?<=\d)[.)](?= |$)|(?<!\d)(?:[#>+=-]|:(?=[ :])|!(?=!!)|\?(?=\?\?)))", re.MULTILINE
)


@dataclass(frozen=True)
class _Inline:
    """The text of a paragraph, a heading or a cell."""

    start: int
    end: int
    holder: str  # the type of the token that opens it
    underlined: bool  # whether it is a heading above a line of - or =
    indent: str  # what starts each of its lines but the first, such as "> "
    tokens: Sequence["Token"]


def edits(text: str, job: Job) -> Iterator[Edit]:
    skipped = found.end() if (found := _TOML_FRONT_MATTER.match(text)) else 0
    lines = text[skipped:].split("\n")
    starts = list(accumulate((len(line) + 1 for line in lines), initial=skipped))
    env: dict[str, Any] = {"references": {}}
    tokens = _parser().parse(text[skipped:], env)
    if any(token.level >= MAX_DEPTH - 1 for token in tokens):
        raise RaymtError(
            f"{job.name} is nested over {MAX_DEPTH} deep. Flatten its lists or quotes."
        )
    inlines = list(_inlines(tokens, text, starts, env, job))

    def is_valid(index: int, pieces: Passage) -> bool:
        """Return whether the translation parses to the same markup as its source."""
        inline, own = inlines[index], {"references": ChainMap({}, env["references"])}
        content = _content(pieces, inline)
        if inline.underlined or inline.holder in ("paragraph_open", "dt_open"):
            types = [token.type for token in _parser().parse(content, own)]
            if types != ["paragraph_open", "inline", "paragraph_close"]:
                return False
        return _markup(_parse_inline(content, own)) == _markup(inline.tokens)

    passages = [_pieces(inline.tokens, job.name) for inline in inlines]
    outputs = job.translate(passages, [inline.start for inline in inlines], is_valid)
    for inline, pieces in zip(inlines, outputs, strict=True):
        if pieces is not None:
            content = _content(pieces, inline).replace("\n", f"\n{inline.indent}")
            is_cell = inline.holder in ("th_open", "td_open")
            yield Edit(
                inline.start, inline.end, content.replace("|", r"\|") if is_cell else content
            )
    yield from html.translated(list(_html_blocks(tokens, text, starts, job)), job)


def _html_blocks(
    tokens: Sequence["Token"], text: str, starts: Sequence[int], job: Job
) -> Iterator[html.Block]:
    """Yield the passages of each block of HTML whose lines have no prefix of a list or quote."""
    for token in tokens:
        if token.type == "html_block" and token.map:
            start = starts[token.map[0]]
            if text.startswith(token.content, start):
                start += len(token.content) - len(token.content.lstrip())
                with suppress(RaymtError):  # a block may end inside a tag, and then it stays
                    yield from html.blocks(token.content.strip(), "", start)
                    continue
            if any(map(str.isalpha, re.sub("<[^<>]*>?", "", token.content))):
                job.problems[start] = "untranslated"


def _inlines(
    tokens: Sequence["Token"], text: str, starts: Sequence[int], env: dict[str, Any], job: Job
) -> Iterator[_Inline]:
    """Find each inline token's place in the text. The parser gives only its first line."""
    done = 0
    for holder, token in pairwise(tokens):
        if token.type != "inline" or holder.type not in _HOLDERS or not token.map:
            continue
        lead = found[0] if (found := _LEAD.match(token.content)) else ""
        content, line = token.content[len(lead) :], token.map[0] + lead.count("\n")
        if holder.type in ("th_open", "td_open"):
            raw = content.replace("|", r"\|")
            places = [text.find(raw, max(done, starts[line]), starts[line + 1])]
            parts = [raw]
        else:  # each line ends with its text, but for spaces and a heading's closing marks
            parts = [part.strip(" \t") for part in content.split("\n")]
            places = [text.rfind(p, starts[n], starts[n + 1]) for n, p in enumerate(parts, line)]
        if content and min(places) >= 0:
            done = places[-1] + len(parts[-1])
            indent = text[starts[line + 1] : places[1]] if places[1:] else ""
            parsed, underlined = _parse_inline(content, env), holder.markup in ("-", "=")
            yield _Inline(places[0], done, holder.type, underlined, indent, parsed)
        elif content:
            job.problems[starts[line]] = "untranslated"


def _parse_inline(content: str, env: dict[str, Any]) -> list["Token"]:
    return _parser().inline.parse(content, _parser(), env, [])


def _markup(tokens: Sequence["Token"]) -> list[tuple[str, str]]:
    plain = ("text", "text_special", "softbreak")
    return sorted((token.type, _raw(token)) for token in tokens if token.type not in plain)


def _raw(token: "Token") -> str:
    """Return how a token is spelt, on one line unless it is a hard line break."""
    raw: str = token.meta.get("raw", token.content if token.type == "text" else token.markup)
    if token.type == "hardbreak":
        return "\\\n" if raw.startswith("\\") else "  \n"
    return re.sub("\n *", " ", raw)


def _pieces(tokens: Sequence["Token"], name: str) -> Passage:
    """Return an inline token's text and codes. Tags among them are treated as in HTML."""
    found = []
    for token in tokens:
        raw = _raw(token)
        if token.type == "html_inline":
            try:
                found += html.tokenise(raw, name)
            except RaymtError:  # such as <script>, whose end is in another token
                tag = re.match(r"<(\w*)", raw)
                found.append(html.Token(raw, "start", tag[1].lower() if tag else "", kept=True))
        elif raw:
            found.append(html.Token(raw, pieces=[_piece(token, raw)]))
    pieces = joined(piece for token in html.as_pieces(found) for piece in token.pieces)
    return [part for piece in pieces for part in _with_extensions(piece)]


def _piece(token: "Token", raw: str) -> Piece:
    if token.meta.get("whole") or token.type == "hardbreak":
        return Code(raw, "line" if token.type == "hardbreak" else "word")
    if token.nesting:
        return Code(raw, "open" if token.nesting > 0 else "close", f"markdown {token.tag}")
    if token.type == "text_special":
        return html.entity(raw) if token.info == "entity" else token.content
    if token.type in ("text", "softbreak"):
        return raw
    return Code(raw, "mark" if token.type == "image" else "word")


def _with_extensions(piece: Piece) -> Passage:
    def code(found: re.Match[str]) -> Code:
        return Code(found[0], "break" if found["break"] else "mark" if found["mark"] else "word")

    return with_codes(piece, _EXTENSIONS, code) if isinstance(piece, str) else [piece]


def _content(pieces: Passage, inline: _Inline) -> str:
    """Return a passage as Markdown, in which its text can start no block and end no heading."""
    if inline.holder in ("th_open", "td_open"):
        return written(pieces, _escape)
    bar = "&#124;" if inline.underlined else "|"  # a line with a bar, above dashes, is a table
    content = written(pieces, lambda text: _escape(text).replace("|", bar))
    return _BLOCK_START.sub(r"\1\\\2", re.sub(r"(?<= )#(?=#*$)", r"\\#", content))


def _escape(text: str) -> str:
    # Entities work in every dialect, which \< does not.
    text = re.sub(r"&(?=#?\w+;)", "&amp;", text).replace("<", "&lt;").replace("\xa0", "&nbsp;")
    return _SYNTAX.sub(r"\\\g<0>", text.replace("\n", " "))


@cache
def _parser() -> "MarkdownIt":
    """Build a parser of blocks, whose inline rules record how each token was spelt."""
    from markdown_it import MarkdownIt
    from mdit_py_plugins import admon, container, deflist, dollarmath, footnote, front_matter

    parser = MarkdownIt("commonmark", {"maxNesting": MAX_DEPTH})
    parser.enable(["table", "strikethrough"]).disable(["inline", "text_join"])
    parser.use(front_matter.front_matter_plugin).use(deflist.deflist_plugin).use(admon.admon_plugin)
    parser.use(footnote.footnote_plugin, inline=False, move_to_end=False)
    parser.disable("footnote_ref")  # its search is quadratic, so `_EXTENSIONS` finds them
    parser.use(dollarmath.dollarmath_plugin, allow_space=False, allow_digits=False)
    parser.use(container.container_plugin, "any", validate=lambda *_: True)
    ruler = parser.inline.ruler
    for name, rule in zip(ruler.get_active_rules(), ruler.getRules(""), strict=True):
        if name not in ("text", "emphasis", "strikethrough"):
            ruler.at(name, _recording(name, rule))
    return parser


def _recording(name: str, rule: Callable[[Any, bool], bool]) -> Callable[[Any, bool], bool]:
    """Wrap an inline rule, so that its tokens have their own spelling in `meta["raw"]`."""

    def run(state: Any, silent: bool) -> bool:
        start, first = state.pos, len(state.tokens)
        if not rule(state, silent):
            return False
        made = state.tokens[first:]
        made = made[1:] if made and made[0].type == "text" else made  # the text before it
        if name == "link" and made:
            middle = state.md.helpers.parseLinkLabel(state, start, True)
            label, closing = state.src[start + 1 : middle], state.src[middle : state.pos]
            # A link that is named by its own text must keep that name.
            made[0].meta["raw"] = "["
            made[-1].meta["raw"] = f"][{label}]" if closing in ("]", "][]") else closing
        elif made:
            for token in made:
                token.meta["raw"] = ""
            made[0].meta |= {"raw": state.src[start : state.pos], "whole": len(made) > 1}
        return True

    return run
