"""Add typing errors to text, for training and for perturbed test sets."""

import random

_SHORTEST_WORD = 4  # letters; a slip in a shorter word tends to make another word
_ROWS = ("qwertyuiop", "asdfghjkl", "zxcvbnm")
_NEIGHBOURS = {
    key: row[max(0, n - 1) : n] + row[n + 1 : n + 2] for row in _ROWS for n, key in enumerate(row)
}


def with_typo(line: str, chooser: random.Random) -> str:
    """Return a line with one letter of one word swapped, dropped, doubled or mistyped."""
    words = line.split(" ")
    fitting = [n for n, w in enumerate(words) if len(w) >= _SHORTEST_WORD and w[:-1].isalpha()]
    if not fitting:
        return line
    word = words[place := chooser.choice(fitting)]
    at = chooser.randrange(1, len(word) - 2)
    first, second = word[at], word[at + 1]
    mistyped = chooser.choice(_NEIGHBOURS.get(first, second))
    slip = chooser.choice([second + first, second, first + first + second, mistyped + second])
    words[place] = word[:at] + slip + word[at + 2 :]
    return " ".join(words)
