"""Find protected spans: placeholders, tags, code, addresses, paths, emoji and numbers.

Every built-in pattern takes time in proportion to the line's length, whatever the line holds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import regex

# The roles of a span. A cleaned line has no control characters, so these can mark its place.
ALONE, OPEN, CLOSE = "\x01", "\x02", "\x03"
ROLES = re.compile("[\x01-\x03]")

DEEPEST_BRACES = 8

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
WORD = rf"[[\w]--[{_UNSPACED}]]"  # a character of a word, in a script that has spaces
_IN_ADDRESS = rf"[^\s\x00-\x1f<>\"`(){{}}\[\]«»“”„\u3000-\u303f\uff00-\uffef{_UNSPACED}\p{{So}}]"
_ADDRESS_REST = rf"(?:{_IN_ADDRESS}|\({_IN_ADDRESS}*+\)|\{{\w*+\}})++"
_IN_PATH = rf"[{WORD}.@+~%$-]"
_ENDINGS = (
    "com|org|net|edu|gov|info|io|dev|app|eu|de|fr|uk|ch|cz|ru|cn|jp|txt|md|html?|xml|json|ya?ml"
    "|toml|ini|cfg|conf|log|csv|tsv|pdf|docx?|xlsx?|pptx?|od[tsp]|png|jpe?g|gif|svg|mp[34]|zip|gz"
    "|exe|dll|sh|py|js|css"
)
_PICTURE = r"\p{Extended_Pictographic}[\ufe0e\ufe0f\p{Emoji_Modifier}\U000e0020-\U000e007f]*+"
_NAME = r"[A-Za-z_][\w:.-]*+"
_ATTRIBUTES = r"(?:\s(?:=\s?\"[^\"<]*+\"|=\s?'[^'<]*+'|[^<>\x00-\x1f])*+)?"
_FLAGS = r"[-+#0']{0,5}(?:\d{1,4}|\*)?(?:\.(?:\d{1,4}|\*))?(?:hh|ll|[hlLzjt](?=[diouxXfgsc]))?"


def _braces(depth: int) -> str:
    inner = f"|{_braces(depth - 1)}" if depth > 1 else ""
    return rf"\{{(?:[^{{}}\x00-\x1f]++{inner})*+\}}"


# In order of precedence, where two start at one place.
_KINDS = {
    "prefix": r"^(?:(?:#{1,6}|>+|[-*+•](?: \[[ xX]\])?) )++",
    "code": r"(?<!`)(?:```[^`]++```|``(?:[^`]|`(?!`))++``|`[^`]++`)"
    r"|<(?P<verbatim>code|kbd|samp|var|tt)(?:\s[^<>]*+)?>[^<]*+</(?P=verbatim)>",
    "tag": rf"</?{_NAME}{_ATTRIBUTES}/?>|</?\d{{1,3}}/?>|<!--[^<>]*+>|<[?%][^<>]*+>",
    "link": r"!?\[(?=[^\[\]]*+\]\()|\]\((?:[^()]|\([^()]*+\))*+\)",
    "entity": r"&(?:[A-Za-z][\w.-]{0,40}|#\d{1,7}|#[xX][0-9A-Fa-f]{1,6});",
    "address": rf"(?<![{WORD}.+-])(?:(?i:[a-z][a-z0-9+.-]{{1,20}}://|www\.|mailto:){_ADDRESS_REST}"
    rf"|[{WORD}.+%-]{{1,64}}+@[{WORD}-]{{1,63}}+(?:\.[{WORD}-]{{1,63}}+){{1,9}})",
    "placeholder": rf"[$%#]?{_braces(DEEPEST_BRACES)}|\$\(\w++\)|%%|%\d{{1,2}}\${_FLAGS}[A-Za-z@]"
    rf"|%\([^()\s]{{1,100}}\){_FLAGS}[A-Za-z]|%[A-Z][A-Z0-9_]++(?:%(?![\w(]))?"
    r"|%[A-Za-z]\w{2,60}%(?![\w(])"
    rf"|(?<!\d)%{_FLAGS}[A-Za-z@]|%{_FLAGS}[A-Za-z@](?![[\w]--[_]])|(?<!\d)%\d{{1,2}}(?!\d)"
    r"|\$[A-Za-z_][A-Za-z0-9_]*+(?:\$(?!\w))?",
    "path": rf"(?<![{WORD}/\\.:~<-])(?:(?:~|\.\.?)?(?:/{_IN_PATH}++)++/?"
    rf"|(?:[A-Za-z]:|\\\\{_IN_PATH}++)(?:\\{_IN_PATH}++)++\\?"
    rf"|(?:[{WORD}-]{{1,63}}+[./]){{1,9}}(?<=\.)(?:{_ENDINGS})(?!{WORD})(?:/{_ADDRESS_REST})?)",
    "escape": r"\\[nrt]",
    "emoji": r"\p{Regional_Indicator}{2}|[#*0-9]\ufe0f?\u20e3"
    rf"|{_PICTURE}(?:\u200d{_PICTURE})*+",
    "emphasis": r"\*++|(?<!\w)_++|(?<!_)_++(?!\w)|~~",
}
# Where a span can start. This spares the other places a try of every kind.
_START = rf"(?=[^\w ,]|[_ℹ]|(?<!{WORD})[{WORD}+%-]{{1,64}}+[.:/@]\S|\d[\ufe0f\u20e3])"
_ANY_KIND = "|".join(f"(?P<{kind}>{pattern})" for kind, pattern in _KINDS.items())
_SPAN = regex.compile(f"{_START}(?:{_ANY_KIND})", regex.V1)
# Ordinary prose fails this test, which is far quicker than `_SPAN`.
_MAY_HAVE_SPANS = re.compile(r"[^\w ,.;:!?'\"()„“”‘’«»–—。，-]|[_ℹ]|\.\w|^-|mailto:")
_SPACED_THOUSANDS = r"(?<![A-Za-z])\d{1,3}(?:[ \xa0\u202f]\d{3}(?!\d))++"
_DIGITS = rf"(?:{_SPACED_THOUSANDS}|\d++)(?:[.,:'’]\d++)*+"
_NUMBER = regex.compile(
    rf"(?:\p{{Sc}}|(?<![A-Za-z])[A-Za-z]++)?{_DIGITS}"
    rf"(?:[A-Za-z0-9]*+(?<=[A-Za-z0-9])(?!{WORD}))?(?:[ \xa0\u202f]?[%\p{{Sc}}](?![\w(]))?",
    regex.V1,
)
_DIGIT = re.compile(r"\d")
_JOINING_GAPS = ("-", "–", "/")
_TELEPHONE_GAPS = (*_JOINING_GAPS, " ", " (", ")", ") ")
_NUMBER_PREFIX = re.compile(r"(?:(?<![^ (=\x02])[-−+.]|\b[A-Z]{2,}-)\Z")  # as in -5, .5 and UTF-8
_LONGEST_PREFIX = 10
_THOUSANDS = re.compile(r"[.,'’ \xa0\u202f](?=\d{3}(?!\d))")
_SIGN = regex.compile(r"[%\p{Sc}]")
_TAG_NAME = re.compile(r"</?([^\s/>]+)")
_UNNUMBERED = re.compile(rf"%{_FLAGS}[A-Za-z@]|\{{(?:[:!][^{{}}]*)?\}}")


class Span(NamedTuple):
    """A stretch of a line that a translation has to keep."""

    text: str
    kind: str  # a key of `_KINDS`, or pattern, number, name, term, verbatim or symbol
    role: str = ALONE
    pair: int = -1  # the number that an opening tag shares with its closing tag
    translation: str = ""  # of a glossary's term

    @property
    def keeps_order(self) -> bool:
        """Whether it may not change places with its like: `%s` and `{}` are filled in by order."""
        if self.kind == "tag":  # one that the line does not close, or does not open
            return self.role == ALONE and not self.text.endswith("/>")
        return self.kind == "placeholder" and bool(_UNNUMBERED.fullmatch(self.text))


Part = str | Span
Found = tuple[int, int, Span]  # a span, after its start and end in a text


class Marked(NamedTuple):
    """A text in which each span has been replaced by its role's character."""

    text: str
    spans: tuple[Span, ...] = ()

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Marked":
        listed = list(parts)
        text = "".join(part if isinstance(part, str) else part.role for part in listed)
        return cls(text, tuple(part for part in listed if not isinstance(part, str)))

    def parts(self) -> list[Part]:
        """Return the spans and the texts between them, in order. No text is empty."""
        first, *texts = ROLES.split(self.text)
        pairs = zip(self.spans, texts, strict=True)
        return [part for part in (first, *(part for pair in pairs for part in pair)) if part]

    def plain(self) -> str:
        """Return the text with its spans put back."""
        if not self.spans:
            return self.text
        return "".join(part if isinstance(part, str) else part.text for part in self.parts())

    def marking(self, found: Sequence[Found]) -> "Marked":
        """Return this text with more spans, which lie between the others."""
        if not found:
            return self
        places = (match.start() for match in ROLES.finditer(self.text))
        old = [(place, place + 1, span) for place, span in zip(places, self.spans, strict=True)]
        parts: list[Part] = []
        done = 0
        for start, end, span in sorted([*found, *old]):
            parts += [self.text[done:start], span]
            done = end
        return Marked.of([*parts, self.text[done:]])


def find_spans(line: str) -> list[Found]:
    """Return a cleaned line's built-in spans in order, with opening and closing tags paired."""
    if not _MAY_HAVE_SPANS.search(line):
        return []
    found = []
    for match in _SPAN.finditer(line):
        text, kind = match[0], match.lastgroup
        if kind in ("address", "path"):
            text = text.rstrip(".,;:!?'’*…")  # that is the sentence's punctuation
            if len(text) < 2:
                continue
        found.append((match.start(), match.start() + len(text), Span(text, kind)))
    return list(_paired(found, line))


def find_numbers(text: str) -> list[Found]:
    """Return the numbers, each with any currency or percent sign, or the letters of a code."""
    if not _DIGIT.search(text):
        return []
    return [(m.start(), m.end(), Span(m[0], "number")) for m in _NUMBER.finditer(text)]


def find_compound_numbers(text: str) -> list[Found]:
    """Return the numbers with their signs. A date, a range or a telephone number is one span."""
    runs: list[tuple[int, int]] = []
    was_plain = False
    for start, end, span in find_numbers(text):
        is_plain = span.text == span.text.upper()  # unlike 3rd, whose letters need translating
        first, last = runs[-1] if runs else (0, 0)
        gaps = _TELEPHONE_GAPS if text[first] == "+" else _JOINING_GAPS
        if was_plain and is_plain and text[last:start] in gaps:
            runs[-1] = first, end
        else:
            prefix = _NUMBER_PREFIX.search(text, max(last, start - _LONGEST_PREFIX), start)
            runs.append((prefix.start() if prefix else start, end))
        was_plain = is_plain
    return [(start, end, Span(text[start:end], "number")) for start, end in runs]


def number_key(number: str) -> str:
    """Return what a translation has to keep of a number: `$1,200.5` and `1.200,5 $` agree.

    `1,200,5` agrees with neither, since it has one mark for both the thousands and the decimals.
    """
    plain = _THOUSANDS.sub("", number)
    is_ambiguous = any(mark in ".," and mark in plain for mark in _THOUSANDS.findall(number))
    return ".".join(re.findall(r"\d+", plain)) + "?" * is_ambiguous + "".join(_SIGN.findall(number))


def is_nested(spans: Iterable[Span]) -> bool:
    """Return whether every opening tag is closed, in the reverse order of opening."""
    stack = []
    for span in spans:
        if span.role == OPEN:
            stack.append(span.pair)
        elif span.role == CLOSE and (not stack or stack.pop() != span.pair):
            return False
    return not stack


def _paired(found: list[Found], line: str) -> Iterator[Found]:
    """Give each closing tag and its opening tag their roles, and drop stray Markdown marks."""
    spans = [span for _, _, span in found]
    stack: list[tuple[str, int]] = []  # the open tags' names and places
    names: Counter[str] = Counter()
    for place, (start, end, span) in enumerate(found):
        name, opens, closes = _as_tag(span, line[start - 1 : start], line[end : end + 1])
        if closes and names[name]:
            other = None
            while other != name:  # those in between were never closed, as <br> is not
                other, first = stack.pop()
                names[other] -= 1
            spans[first] = spans[first]._replace(role=OPEN, pair=first)
            spans[place] = span._replace(role=CLOSE, pair=first)
        elif opens:
            stack.append((name, place))
            names[name] += 1
    for (start, end, _), span in zip(found, spans, strict=True):
        if span.role != ALONE or not (span.kind == "emphasis" or span.text in ("[", "![")):
            yield start, end, span


def _as_tag(span: Span, before: str, after: str) -> tuple[str, bool, bool]:
    """Return the name by which a span pairs up, and whether it can open and close a pair."""
    if span.kind == "emphasis":
        inside_word = len(span.text) == 1 and before.isalnum() and after.isalnum()  # as in 2*3
        return span.text, bool(after.strip()) and not inside_word, bool(before.strip())
    if span.kind == "link":
        return "[", span.text.endswith("["), span.text.startswith("]")
    if span.kind == "tag" and not span.text.endswith("/>") and (m := _TAG_NAME.match(span.text)):
        return m[1].lower(), span.text[1] != "/", span.text[1] == "/"
    return "", False, False
