"""Translate the text in the branches of ICU's plural and select messages.

In its sentence, a message is one placeholder. Each branch is translated as a line of its own, and
the keywords, the braces and every `#` stay.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from raymt.data.spans import Marked, find_spans

_FRAME = re.compile(
    r"\{ ?[\w.-]+ ?, ?(?:plural|selectordinal|select) ?, ?(?:offset: ?\d+\b)?"
    r"(?: ?=?[\w.-]+ ?\{\})+ ?\}"
)
_HEADER = re.compile(r"\{ ?[\w.-]+ ?, ?(?:plural|selectordinal|select) ?,")
_QUOTING = re.compile(r"''|'[{}#|](?:[^']|'')*+'")  # an apostrophe, or quoted literal text
_QUOTED = re.compile(r"\{quoted_(\d+)_\}")  # quoted text, as a placeholder
_SPECIAL_APOSTROPHES = re.compile(r"'+(?=[{}#|])|'{2,}|(?<=\})'")
_NUMBER_SIGN = re.compile(r"(?<!&)#")
_NUMBER = "{number_sign_}"  # `#`, as a placeholder that the pipeline protects


def unquote(line: str) -> tuple[str, list[str]]:
    """Resolve the quoting of a line that has a plural or select message.

    `''` becomes an apostrophe, and quoted text such as `'{'` becomes a placeholder. Also return
    the quoted texts, for `requote`.
    """
    quoted: list[str] = []

    def replace(match: re.Match[str]) -> str:
        if match[0] == "''":
            return "'"
        quoted.append(match[0])
        return f"{{quoted_{len(quoted) - 1}_}}"

    return _QUOTING.sub(replace, line), quoted


def requote(line: str, quoted: Sequence[str]) -> str:
    """Double each apostrophe that ICU would read as syntax, and restore the `quoted` texts."""
    line = _SPECIAL_APOSTROPHES.sub(lambda match: match[0] * 2, line)
    originals = {str(index): text for index, text in enumerate(quoted)}
    return _QUOTED.sub(lambda match: originals.get(match[1], match[0]), line)


def has_message(line: str) -> bool:
    """Return whether `line` has the start of a plural or select message, valid or not."""
    return bool(_HEADER.search(line))


def list_branches(message: str) -> list[str]:
    """Return the lines that `translate_messages` translates for `message`."""
    return [_NUMBER_SIGN.sub(_NUMBER, branch).strip() for branch in _split(message)[1::2]]


def messages_in(sentences: Iterable[Marked]) -> list[str]:
    """Return the different plural and select messages among some sentences' spans."""
    spans = (span for sentence in sentences for span in sentence.spans)
    placeholders = dict.fromkeys(span.text for span in spans if span.kind == "placeholder")
    return [text for text in placeholders if _split(text)[1:]]


def translate_messages(
    messages: Sequence[str], translate: Callable[[list[str]], list[str]]
) -> dict[str, str]:
    """Return each message with its branches translated, unless that would change its syntax."""
    split = {message: _split(message) for message in messages}
    branches = list(dict.fromkeys(branch for parts in split.values() for branch in parts[1::2]))
    outputs = translate([_NUMBER_SIGN.sub(_NUMBER, branch).strip() for branch in branches])
    done = dict(zip(branches, map(_fitted, branches, outputs), strict=True))
    translated = {}
    for message, parts in split.items():
        text = "".join(done[part] if place % 2 else part for place, part in enumerate(parts))
        translated[message] = text if syntax_of(text) == syntax_of(message) else message
    return translated


def with_messages(line: str, translated: Mapping[str, str]) -> str:
    """Replace the messages in a line by their translations."""
    if not translated:
        return line
    parts = Marked(line).marking(find_spans(line)).parts()
    return "".join(p if isinstance(p, str) else translated.get(p.text, p.text) for p in parts)


def syntax_of(span: str) -> str:
    """Return what a translation has to keep of a span: all of it, but for a message's own words."""
    parts = _split(span)
    for place in range(1, len(parts), 2):
        branch = _NUMBER_SIGN.sub(_NUMBER, parts[place])
        parts[place] = " ".join(sorted(syntax_of(own.text) for _, _, own in find_spans(branch)))
    return "".join(parts)


def _split(span: str) -> list[str]:
    """Return a message's syntax and its branches in turn. Any other span is a single part."""
    parts, done, depth = [], 0, 0
    for brace in re.finditer("[{}]", span):
        depth += 1 if brace[0] == "{" else -1
        if (brace[0], depth) in (("{", 2), ("}", 1)):
            stop = brace.end() if brace[0] == "{" else brace.start()
            parts.append(span[done:stop])
            done = stop
    parts.append(span[done:])
    return parts if _FRAME.fullmatch("".join(parts[::2])) else [span]


def _fitted(branch: str, output: str) -> str:
    """Return a branch's translation with its `#` and its outer spaces, and with no new syntax."""
    if _NUMBER_SIGN.search(branch):
        output = output.replace(_NUMBER, "#")
    if output.endswith(".") and not branch.rstrip().endswith((".", "。", "।")):
        output = output.rstrip(".")  # a model takes a few words for a sentence
    if not branch.strip() or not output:
        return branch
    return branch.replace(branch.strip(), output)
