"""Compute a study's probes and sentence maps. Each is cached by its model and its text."""

import dataclasses
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from raymt.config.schema import Corpus
from raymt.config.study_schema import MapSettings, ProbeSettings
from raymt.evaluation.probing.probe import (
    encoded_languages,
    parallel_text,
    probe_model,
    read_labelled,
)
from raymt.evaluation.probing.sentence_map import map_points, map_rows
from raymt.files import cached_json
from raymt.studies.finished import FinishedRun

log = logging.getLogger(__name__)


def probes(settings: ProbeSettings, runs: Mapping[str, FinishedRun]) -> dict[str, Any]:
    """Return what `raymt probe` gives for each of a probe's runs."""
    results = {}
    for name in settings.runs:
        log.info("%s: %s", settings.title, name)
        model, config = runs[name].model, runs[name].config
        languages = encoded_languages(model)
        labelled = read_labelled(settings.train, settings.test, settings.language, languages)
        text = parallel_text(model, labelled, _keys(settings.data))
        inputs = model.manifest.id, labelled and vars(labelled), text.rows, settings.target
        work = partial(
            probe_model, model, labelled, text, settings.target, config.cluster.scoring_device
        )
        results[name] = cached_json(config.cache / "probes", inputs, work)
    return {"title": settings.title, "runs": results}


def maps(settings: MapSettings, runs: Mapping[str, FinishedRun]) -> dict[str, Any]:
    """Return the points of each run's sentence map, from its last encoder layer."""
    results = {}
    for name in settings.runs:
        model, config = runs[name].model, runs[name].config
        rows = map_rows(model, _keys(settings.data), settings.sentences)
        layer, device = model.manifest.model.encoder_layers, config.cluster.scoring_device
        work = partial(map_points, model, rows, layer, settings.target, device)
        results[name] = cached_json(
            config.cache / "maps", (model.manifest.id, rows, settings.target), work
        )
    return {"title": settings.title, "runs": results}


def _keys(corpus: Corpus | None) -> dict[str, Any] | None:
    return dataclasses.asdict(corpus) if corpus else None
