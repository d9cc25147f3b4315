"""The rules of `data.clean`, which drop noisy lines and sentence pairs from the training corpora.

Each side of a corpus is read once, into a few bytes of `marks` for each line. Everything else is
arithmetic on those, so a multi-way corpus is not read again for each pair of its languages.

    language.py    whether a line is in its language and script
    numbers.py     a line's numbers as bits, and whether two lines' numbers disagree
    marks.py       the marks of a line, and their file
    verdicts.py    from marks to a file with the rule that drops each row
    duplicates.py  finds repeated hashes in bounded memory
    summary.py     the counts and samples of what was dropped

A change to what a rule drops needs a new `_CLEANING` in `data/cache.py`. A run that is cleaned by
that rule can then resume only if it still drops the same rows.
"""
