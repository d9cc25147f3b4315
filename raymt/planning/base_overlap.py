"""Find the sentences that a run's base model was trained on, so that the run does not test on them.

A model does not store its training text, so this reads the corpora that the run folders in its
lineage list.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from raymt.buckets.uris import mirror
from raymt.data import versions
from raymt.data.cache import DataCache
from raymt.data.corpus import CorpusReader
from raymt.data.held_out import SentenceKeys, is_pair_in, keys_of, merge_keys, read_rows
from raymt.data.readers.base import Row
from raymt.data.shards import Pool
from raymt.data.sides import Sides
from raymt.errors import RaymtError
from raymt.planning.run_config import RunConfig
from raymt.storage.run_folder import RunFolder, RunRecord, is_run, read_run

log = logging.getLogger(__name__)


class _TrainingData(NamedTuple):
    """The parallel corpora of one run, and the sentences that it excluded from them."""

    cache: DataCache
    corpora: list[Sides]
    excluded_keys: SentenceKeys


class BaseTrainingData:
    """The parallel corpora of all runs in the lineage of `run.base`. They are opened lazily."""

    def __init__(self, run: RunConfig, pool: Pool | None) -> None:
        self._run, self._pool = run, pool

    def find_keys(self, rows: Sequence[Row]) -> SentenceKeys:
        """Return the keys of the sentences in `rows` that the base was trained on."""
        query = keys_of(rows)
        return merge_keys(
            {code: data.cache.find_overlap((sides, code), keys).keys}
            for data in (self._lineage if rows else ())
            for sides in data.corpora
            for code in sides.files
            if (keys := query.get(code, frozenset()) - data.excluded_keys.get(code, frozenset()))
        )

    def remove_trained_rows(self, rows: list[Row]) -> list[Row]:
        """Return `rows` without the sentence pairs that the base was trained on."""
        keys = self.find_keys(rows)
        return [row for row in rows if not is_pair_in(row, keys)] if keys else rows

    @cached_property
    def _lineage(self) -> list[_TrainingData]:
        lineage = []
        try:
            for directory, record in _iterate_base_runs(self._run.config.base):
                lineage.append(self._open_training_data(directory, record))
        except RaymtError as error:
            log.warning("The test set is not checked against the base's training data. %s", error)
        return lineage

    def _open_training_data(self, directory: Path, record: RunRecord) -> _TrainingData:
        data, version, paths = record.config.data, record.data_version, RunFolder(directory)
        cache = DataCache(self._run.config.cache, paths.vocabularies, version, self._pool)
        languages = record.config.languages
        corpora = [
            cache.sides(CorpusReader(corpus, languages, data.root, version=version))
            for corpus in data.train
        ]
        excluded = [row for name in ("valid", "test") for row in read_rows(paths.held_out(name))]
        if version >= versions.STRICT or "overlap" in data.cleaning_rules:
            for corpus in (*data.valid, *data.test):
                reader = CorpusReader(corpus, self._run.languages, data.root, version=version)
                excluded += reader.rows(reader.reading())
        return _TrainingData(cache, corpora, keys_of(excluded))


def _iterate_base_runs(base: str | None) -> Iterator[tuple[Path, RunRecord]]:
    """Yield the run that contains the path `base`, then that run's base, and so on."""
    visited: set[Path] = set()
    while base:
        path = mirror(base)  # of a run, its model or one of its checkpoints
        directory = next(filter(is_run, (path, path.parent, path.parent.parent)), None)
        if directory is None or directory in visited:
            return
        visited.add(directory)
        record = read_run(directory)
        yield directory, record
        base = record.config.base
