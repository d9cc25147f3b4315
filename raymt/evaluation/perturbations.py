"""Make perturbed copies of a test set, as real text differs from a clean corpus."""

import random
from collections.abc import Callable, Sequence

from raymt.data.spans import Marked, find_spans
from raymt.data.typos import with_typo
from raymt.inference.text.sentences import space_in
from raymt.languages import Direction

PERTURBATIONS = ("capitals", "title", "lower", "typos", "no_stop", "joined", "spans")

_STOPS = ".。।"


def perturbed(
    name: str, sources: Sequence[str], references: Sequence[Sequence[str]], direction: Direction
) -> tuple[list[str], list[list[str]]]:
    """Return the sources and references of the named copy, or for `clean` those that were given.

    The copy is the same on every call. Its references are meant for an uncased score. In `spans`
    they have no spans, so the output is scored without its own.
    """
    chooser = random.Random(0)
    if name == "joined":
        before, after = map(space_in, direction)
        pairs = [slice(first, first + 2) for first in range(0, len(sources), 2)]
        return [before.join(sources[pair]) for pair in pairs], [
            [after.join(own) for own in zip(*references[pair], strict=False)] for pair in pairs
        ]
    changes: dict[str, Callable[[str], str]] = {
        "clean": str,
        "capitals": lambda line: _between_spans(line, str.upper),
        "title": lambda line: _between_spans(line, _title),
        "lower": lambda line: _between_spans(line, str.lower),
        "typos": lambda line: _between_spans(line, lambda text: with_typo(text, chooser)),
        "no_stop": _without_stop,
        "spans": lambda line: _between_spans(line, lambda text: _with_spans(text, chooser)),
    }
    also = _without_stop if name == "no_stop" else str
    return list(map(changes[name], sources)), [list(map(also, own)) for own in references]


def without_added_spans(line: str) -> str:
    """Return a translation of the `spans` copy without the spans that the copy added."""
    return line.replace("<g1>", "").replace("</g1>", "").replace("<x2/>", " ")


def _between_spans(line: str, change: Callable[[str], str]) -> str:
    marked = Marked(line).marking(find_spans(line))
    return marked._replace(text=change(marked.text)).plain()


def _title(text: str) -> str:
    return " ".join(word[:1].title() + word[1:] for word in text.split(" "))


def _without_stop(line: str) -> str:
    return line.rstrip(_STOPS).rstrip() or line


def _with_spans(text: str, chooser: random.Random) -> str:
    """Put a pair of tags around one to three words, and an empty tag between two words."""
    words = text.split(" ")
    first = chooser.randrange(len(words))
    last = min(first + chooser.randrange(3), len(words) - 1)
    words[first] = f"<g1>{words[first]}"
    words[last] += "</g1>"
    words.insert(chooser.randrange(len(words) + 1), "<x2/>")
    return " ".join(words)
