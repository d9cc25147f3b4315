"""Measure how many of the source's spans, numbers and terms the translations keep."""

from collections import Counter
from collections.abc import Sequence

from raymt.data.spans import Marked, find_numbers, number_key
from raymt.inference.text.glossary import TermUses
from raymt.inference.text.icu import syntax_of
from raymt.inference.text.pipeline import Pipeline


def kept_rates(
    pipeline: Pipeline, sources: Sequence[str], translations: Sequence[str]
) -> dict[str, float | None]:
    """Return the percentages `spans_kept`, `numbers_kept` and `terms_kept`, or None for no items.

    They are read from the finished text, whether or not it was protected. A span counts if it comes
    exactly as often as in its source line. A term may be in any case, and have a short ending.
    """
    total: Counter[str] = Counter()
    kept: Counter[str] = Counter()
    for source, output in zip(sources, translations, strict=True):
        if not (spans := pipeline.mark(source).spans):
            continue
        found = pipeline.spans(output)
        written = Counter(syntax_of(span.text) for _, _, span in found)
        own = Counter(syntax_of(span.text) for _, _, span in pipeline.spans(source))
        total["spans"] += own.total()
        kept["spans"] += sum(count for text, count in own.items() if written[text] == count)

        given = find_numbers("|".join(span.text for span in spans if span.kind == "number"))
        numbers = Counter(number_key(span.text) for _, _, span in given)
        rest = find_numbers(Marked(output).marking(found).text)
        total["numbers"] += numbers.total()
        kept["numbers"] += (numbers & Counter(number_key(s.text) for _, _, s in rest)).total()

        terms = Counter(s.translation or s.text for s in spans if s.kind in ("term", "name"))
        total["terms"] += terms.total()
        uses = TermUses(output if terms else "", inflected=True)
        kept["terms"] += sum(min(n, len(list(uses.of(term)))) for term, n in terms.items())
    return {
        # Rounding down keeps 100 for a set in which nothing at all was lost.
        f"{kind}_kept": 1000 * kept[kind] // total[kind] / 10 if total[kind] else None
        for kind in ("spans", "numbers", "terms")
    }
