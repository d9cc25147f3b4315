"""Turn a run's budget of target tokens (`tokens`) into a number of training steps."""

import math
from contextlib import suppress

from raymt.config.schema import TrainSettings
from raymt.config.study_schema import StudyRun
from raymt.config.trees import Tree
from raymt.files import read_json, write_json
from raymt.planning.prepare import PreparedRun, prepare
from raymt.planning.report import target_tokens
from raymt.planning.resumption import Resumption
from raymt.planning.run_config import RunConfig, read_run_config
from raymt.records import DAMAGE
from raymt.storage.run_folder import RunFolder
from raymt.tracking.registry import fetch_base

_FEWEST_STEPS = 2  # which a run with two phases needs
_VALIDATIONS = 5  # at least, so that a short run has a curve


def fitted(run: StudyRun) -> tuple[Tree, PreparedRun]:
    """Return a run's config with train.steps set from its budget, and the prepared run.

    A run that has begun keeps its steps, so that it still resumes if the estimate changes.
    """
    run_config = read_run_config(None, run.tree, (), fetch_base)
    if run.tokens is None:
        return run.tree, prepare(run_config)
    usual, steps = run_config.config.train.validate_every, None
    with suppress(*DAMAGE):
        kept = read_json(RunFolder(run_config.folder).token_budget)
        if kept["tokens"] == run.tokens and Resumption(run_config).has_work():
            steps = kept["steps"]
    tree = _with_steps(
        run.tree, steps or _estimate(run, run.tokens, run_config.config.train), usual
    )
    return tree, prepare(read_run_config(None, tree, (), fetch_base))


def keep_budget(run: StudyRun, run_config: RunConfig) -> None:
    """Record in the run's folder how many steps its budget came to."""
    if run.tokens:
        write_json(
            RunFolder(run_config.folder).token_budget,
            {"tokens": run.tokens, "steps": run_config.config.train.steps},
        )


def _estimate(run: StudyRun, tokens: int, train: TrainSettings) -> int:
    """Return the number of steps that train on about `tokens` target tokens.

    It takes trial plans, since a step's tokens depend on the directions, bridge and vocabularies.
    """
    steps = train.steps
    if train.back_translate_every >= steps * (1 - train.pivot_share):
        # The first guess must be long enough for the setting to act in.
        steps = math.ceil(2 * train.back_translate_every / (1 - train.pivot_share))
    for _ in range(2):  # phases and uneven turns make the first estimate a little off
        trial = prepare(
            read_run_config(
                None, _with_steps(run.tree, steps, train.validate_every), (), fetch_base
            )
        )
        steps = max(_FEWEST_STEPS, round(steps * (tokens / target_tokens(trial))))
    return steps


def _with_steps(tree: Tree, steps: int, validate_every: int) -> Tree:
    """Set train.steps, and validate more often in a short run unless the config says how often."""
    every = min(validate_every, math.ceil(steps / _VALIDATIONS))
    return tree | {
        "train": {"validate_every": every} | (tree.get("train") or {}) | {"steps": steps}
    }
