"""Tell whether the numbers of two lines disagree, from 16 bytes about each line.

A set of numbers is a Bloom filter of 64 bits. A collision can hide a disagreement, but never
makes one up.
"""

import re
import zlib
from functools import lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint64]

_DIGITS = re.compile(r"\d+")
_RUN = re.compile(r"\d+(?:[.,:'’ \u066b\u066c]\d+)*")
# A mark between groups of three digits, or of two in India's 12,34,567.
_THOUSANDS = re.compile(r"(?<=\d)(?:[.,'’ \u066c](?=\d{3}(?!\d))|,(?=(?:\d\d,){1,4}\d{3}(?!\d)))")


def number_bits(line: str) -> tuple[int, int]:
    """Return a line's numbers, and every form in which a translation might write them."""
    numbers = forms = 0
    for run in _RUN.findall(line):
        own, other = _bits_of_run(run)
        numbers, forms = numbers | own, forms | other
    return numbers, forms


def disagree(numbers_a: Bits, forms_a: Bits, numbers_b: Bits, forms_b: Bits) -> NDArray[np.bool_]:
    """Return where each side has a number that the other has in no form.

    One side's extra number is no disagreement, since the other may spell it out.
    """
    return np.asarray((numbers_a & ~forms_b != 0) & (numbers_b & ~forms_a != 0))


@lru_cache(4096)
def _bits_of_run(run: str) -> tuple[int, int]:
    """Return the numbers and the forms of digits with marks between them, such as 1,234.5."""
    run = run if run.isascii() else "".join(str(int(c)) if c.isdecimal() else c for c in run)
    numbers = _DIGITS.findall(_THOUSANDS.sub("", run))
    forms = [*numbers, *_DIGITS.findall(run)]
    forms += [whole + part for whole, part in pairwise(numbers)]  # 1.5 million is 150万
    for number in numbers:
        if len(number) == 2 and 12 < int(number) <= 24:
            forms.append(str(int(number) - 12))  # 17 Uhr is 5 pm
        elif len(number) == 4:
            forms.append(number[2:])  # the 1990s are die 90er
    return _bits(numbers), _bits(forms)


def _bits(numbers: list[str]) -> int:
    """Return the filter of some numbers. Zeros at their ends are ignored, as 10,000 is 1万."""
    bits = 0
    for digits in filter(None, (number.strip("0") for number in numbers)):
        mixed = zlib.crc32(digits.encode()) * 0x9E3779B1 >> 20
        bits |= 1 << (mixed & 63) | 1 << (mixed >> 6 & 63)
    return bits
