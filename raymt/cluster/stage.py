"""Describe a finished run for its model's card.

A model folder gets passed around. So the description has no value from the environment, no whole
path, and none of the settings that say where the run was trained or tracked.
"""

from typing import Any

from raymt.cluster.publish import trained_modules
from raymt.config.addresses import is_address
from raymt.config.schema import CORPUS_LISTS
from raymt.config.trees import path_parts
from raymt.evaluation.report import final_scores
from raymt.languages import direction_name
from raymt.planning.prepare import PreparedRun
from raymt.storage.events import EventLog
from raymt.storage.history import Stage, weights_hash
from raymt.storage.model_folder import StoredModel
from raymt.version import VERSION

_SECTIONS = ("data.", "model.", "train.", "decode.")
_PLACES = ("data.root", "data.cache", *(f"data.{name}" for name in CORPUS_LISTS))
_SCORE_KEYS = ("source", "target", "lines", "bleu", "chrf", "signature", "chrf_signature")


def describe_stage(prepared: PreparedRun, model: StoredModel) -> Stage:
    """Return the data, the settings and the scores of the run that has published `model`."""
    run, shown = prepared.run, prepared.run.shown_settings
    events = EventLog(run.folder).read()[0]
    chosen = next((event for event in reversed(events) if event["event"] == "chosen"), {})
    steps = chosen.get("step", run.config.train.steps)
    return Stage(
        model=model.id,
        raymt=VERSION,
        base_version=shown["base"] if is_address(shown["base"]) else None,
        steps=steps,
        chosen=chosen.get("steps", [steps]),
        target_tokens=chosen.get("target_tokens", 0),
        corpora={role: _names(shown[f"data.{role}"], shown["data.root"]) for role in CORPUS_LISTS},
        pairs={
            direction_name(direction): sum(part.size for part in parts)
            for direction, parts in prepared.curriculum.parts.items()
        },
        settings={
            key: value
            for key, value in shown.items()
            if key.startswith(_SECTIONS) and key not in (*_PLACES, "train.checkpoint_every")
        },
        scored_on="test" if prepared.test.rows else "valid",
        scores=[
            {key: row[key] for key in (*_SCORE_KEYS, "test_set") if key in row}
            | {"weights": weights_hash(model, (row["source"], row["target"]))}
            for row in final_scores(run.folder)[0]
        ],
        ended_from=run.ended_from,
        modules=sorted(trained_modules(prepared)) if run.base else [],
    )


def _names(corpora: Any, root: str | None) -> list[str]:
    """Return each corpus's file name, after that of its folder.

    Where a setting came from the environment, its text may stand for a corpus or the whole list.
    """
    names = []
    for corpus in corpora if isinstance(corpora, list) else filter(None, [corpora]):
        path = str(corpus["path"] if isinstance(corpus, dict) else corpus)
        whole = f"{root}/{path}" if root and not path.startswith(("/", "$")) else path
        names.append("/".join(path_parts(whole)[-2:]))
    return list(dict.fromkeys(names))
