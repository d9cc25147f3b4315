"""Compute cased BLEU and chrF with sacreBLEU, and test differences by bootstrap resampling."""

import logging
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from raymt.languages import script_of

RESAMPLES = 1000

References = Sequence[Sequence[str]]  # one or more for each line
Samples = NDArray[np.float64]  # [1 + RESAMPLES]: a score on the test set, then on each resample


def bleu(translations: Sequence[str], references: Sequence[str], language: str) -> float:
    """Return the corpus BLEU against one reference for each line, in the target `language`."""
    return round(float(_bleu_metric(language).corpus_score(translations, [references]).score), 2)


def uncased_bleu(translations: Sequence[str], references: References, language: str) -> float:
    """Return the corpus BLEU after case folding, under which STRASSE equals Straße."""
    streams = _streams([[line.casefold() for line in own] for own in references])
    folded = [line.casefold() for line in translations]
    return round(float(_bleu_metric(language).corpus_score(folded, streams).score), 2)


def score(translations: Sequence[str], references: References, language: str) -> dict[str, Any]:
    """Return the corpus BLEU and chrF, with sacreBLEU's signature for each."""
    words, characters, streams = _bleu_metric(language), CHRF(), _streams(references)
    return {
        "bleu": round(words.corpus_score(translations, streams).score, 2),
        "chrf": round(characters.corpus_score(translations, streams).score, 2),
        "signature": str(words.get_signature()),
        "chrf_signature": str(characters.get_signature()),
    }


def compare(
    translations: Sequence[str], others: Sequence[str], references: References, language: str
) -> dict[str, Any]:
    """Return the scores of `others`, and the p-values of sacreBLEU's paired bootstrap test."""
    logging.getLogger("sacrebleu").setLevel(logging.WARNING)
    metrics = {"bleu": _bleu_metric(language), "chrf": CHRF()}
    systems = [("other", others), ("this", translations)]
    signatures, results = PairedTest(systems, metrics, _streams(references), test_type="bs")()
    compared: dict[str, Any] = {}
    for name, title in zip(metrics, signatures, strict=True):
        other, this = results[title]
        # With no difference at all, no resample exceeds it, and sacreBLEU calls that significant.
        p_value = 1.0 if this.score == other.score else round(float(this.p_value), 4)
        compared |= {name: round(float(other.score), 2), f"{name}_p": p_value}
    return compared | {"signature": str(next(iter(signatures.values())))}


class Bootstrap:
    """Draws resamples of a test set's rows once, for all directions and systems to share.

    sacreBLEU's own test covers one direction. Shared resamples also give a valid interval for a
    mean over directions, whose sentences are the same in a multi-way corpus.
    """

    def __init__(self, rows: int) -> None:
        draws = np.random.default_rng(0).multinomial(rows, np.full(rows, 1 / rows), RESAMPLES)
        self._times_drawn = np.vstack([np.ones(rows), draws])  # [1 + RESAMPLES, rows]

    def bleu(
        self, rows: Sequence[int], lines: Sequence[str], references: References, language: str
    ) -> Samples:
        """Return the BLEU of each resample. `rows` gives each line's row in the test set."""
        sums = self._times_drawn[:, rows] @ np.array(_line_counts(lines, references, language))
        return np.array([_bleu_of_counts(counts) for counts in sums.astype(int).tolist()])


def difference(these: Samples, baseline: Samples) -> dict[str, float]:
    """Return a score's difference from a baseline, its 95% margin and its two-sided p-value."""
    actual, resampled = (these - baseline)[0], (these - baseline)[1:]
    errors = np.abs(resampled - resampled.mean())
    return {
        "difference": round(float(actual), 2),
        "margin": round(float(np.quantile(errors, 0.95)), 2),
        "p": round((1 + int((errors >= abs(actual)).sum())) / (1 + RESAMPLES), 4),
    }


def _bleu_metric(language: str) -> BLEU:
    """Build BLEU with a tokeniser that fits the language's script.

    Japanese and Korean are scored by character, since their word tokenisers need dictionaries.
    """
    script = script_of(language)
    tokeniser = "13a" if script is None else "zh" if script == "chinese" else "char"
    return BLEU(tokenize=tokeniser, force=True)


def _streams(references: References) -> list[list[str | None]]:
    """Transpose references into sacreBLEU's form: all the first ones, all the second, and so on."""
    return [list(stream) for stream in zip_longest(*references)]


def _line_counts(
    translations: Sequence[str], references: References, language: str
) -> list[list[int]]:
    """Return BLEU's ten statistics for each line: 4 match counts, 4 n-gram totals and 2 lengths."""
    metric = _bleu_metric(language)
    scores = (
        metric.corpus_score([line], _streams([own]))
        for line, own in zip(translations, references, strict=True)
    )
    return [[*s.counts, *s.totals, s.sys_len, s.ref_len] for s in scores]


def _bleu_of_counts(sums: list[int]) -> float:
    return float(BLEU.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], "exp").score)
