"""A worker's augmenters: one for each corpus, built when its first batch is read."""

from collections.abc import Callable
from functools import cache, lru_cache

from raymt.data.augmentation import Augmenter
from raymt.data.casing import Casing
from raymt.data.lexicon import Lexicon, learn_lexicon
from raymt.data.pairs import Pairs
from raymt.data.vocabulary import Vocabulary
from raymt.data.words import WordLinker, Words, strong_links
from raymt.languages import Direction
from raymt.planning.plan import TrainPlan

# The cells of word alignment for one corpus: at least, at most, and in a whole run.
_FEWEST_CELLS, _MOST_CELLS, _CELLS_A_RUN = 100_000, 2_000_000, 60_000_000
_KEPT = 1024  # augmenters, as many as there are open batch streams


class Augmenters:
    """Builds augmenters. Each depends only on its corpus and the plan, so all workers agree."""

    def __init__(self, plan: TrainPlan, vocabulary: Callable[[str], Vocabulary]) -> None:
        self._plan = plan
        self._words = cache(lambda name: Words(vocabulary(name)))
        self._casing = cache(lambda name, language: Casing(vocabulary(name), language))
        self._links = lru_cache(_KEPT // 2)(self._learn_links)
        self.of = lru_cache(_KEPT)(self._build)

    def _build(self, corpus: str, direction: Direction) -> Augmenter:
        plan, pairs = self._plan, self._plan.corpora[corpus]
        source, target = (half.vocabulary for half in plan.architecture.halves(direction))
        if pairs.source.name <= pairs.target.name:  # both directions share one alignment
            links = self._links(pairs)
        else:
            backwards = self._links(pairs.reverse())
            links = Lexicon(backwards.targets, backwards.sources, backwards.counts)
        words = self._words(source), self._words(target)
        return Augmenter(
            words,
            self._casing(source, direction[0]),
            WordLinker(links, words),
            plan.settings.augment,
            plan.row_filter.max_length,
        )

    def _learn_links(self, pairs: Pairs) -> Lexicon:
        tasks = len(self._plan.phases[0].tasks)  # which, unlike the phases, a longer run keeps
        cells = min(_MOST_CELLS, max(_FEWEST_CELLS, _CELLS_A_RUN // tasks))
        return strong_links(learn_lexicon([pairs], cells))
