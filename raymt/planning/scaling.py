"""Scale the `fast` recipe's defaults to the size of the data: the run's length, and its dropout.

Both follow from the passes that a run makes over a language's text. A model that sees its text once
cannot overfit and is only slowed by dropout, and one that sees it thirty times needs a lot.
"""

import dataclasses
import math
from collections.abc import Collection

from raymt.config.load import fit_warmup
from raymt.config.schema import Config
from raymt.planning.run_config import RunConfig

_PASSES = 8  # of a run whose length is not given
_FEWEST_STEPS = 500
_MOST_PRESET_LENGTHS = 4  # a default run is at most this many times as long as the preset's
_DROPOUTS = ((3, 0.0), (10, 0.1), (25, 0.2), (math.inf, 0.3))  # up to so many passes, this rate


def scaled_to_data(run: RunConfig, tokens: Collection[float]) -> RunConfig:
    """Return the run with its defaults scaled. `tokens` has the size of each language's text."""
    config = run.config
    steps_a_pass = max(1.0, sum(tokens)) / _tokens_a_step(config, max(1, len(tokens)))
    steps = _length(config, steps_a_pass)
    train, model = config.train, config.model
    if "train.steps" not in run.given:
        train = dataclasses.replace(train, steps=steps)
        train = train if "train.warmup" in run.given else fit_warmup(train)
    dropout = next(rate for most, rate in _DROPOUTS if train.steps / steps_a_pass <= most)
    if "model.dropout" not in run.given:
        model = dataclasses.replace(model, dropout=dropout)
    return dataclasses.replace(
        run,
        config=dataclasses.replace(config, train=train, model=model),
        scaled={"train.steps": steps, "model.dropout": dropout},
    )


def _tokens_a_step(config: Config, languages: int) -> float:
    """Return a step's target tokens, as if all of the languages were trained as targets."""
    train = config.train
    turns = {"sequential": 1, "rounds": languages, "all": max(1, languages * (languages - 1))}
    return train.batch_tokens * train.accumulate * turns[train.schedule]


def _length(config: Config, steps_a_pass: float) -> int:
    """Return the default number of steps, in whole hundreds."""
    train = config.train
    if train.back_translate_every:  # which is counted in steps, and reads more text
        return train.steps
    fewest = max(_FEWEST_STEPS, 2 * train.warmup)
    steps = min(max(fewest, _PASSES * steps_a_pass), _MOST_PRESET_LENGTHS * train.steps)
    return 100 * math.ceil(steps / 100)
