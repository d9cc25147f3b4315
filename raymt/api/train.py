"""The three calls that train: `raymt.train`, `raymt.add_language` and `raymt.finetune`."""

from collections.abc import Sequence

from raymt.api.results import Run, Score
from raymt.cluster.driver import drive
from raymt.config.sources import ConfigSource
from raymt.evaluation.report import final_scores
from raymt.messages import showing_messages
from raymt.planning.run_config import Action


def train(config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True) -> Run:
    """Train a new model. The same call again resumes the run, or returns it if it has finished.

    Args:
        config: A YAML file's path, or a dict or DictConfig of the same shape.
        overrides: Settings to change, such as "train.steps=500".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        The run's folder, and the model's scores on its test data, or else its validation data.
    """
    return _run("train", config, overrides, progress)


def add_language(
    config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True
) -> Run:
    """Train new languages against the frozen modules of the config's `base` model.

    The base's own directions do not change. The arguments and the result are those of `train`.
    """
    return _run("add-language", config, overrides, progress)


def finetune(config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True) -> Run:
    """Train chosen modules of the config's `base` model further, with a fresh optimiser.

    The arguments are those of `train`. The result also has the base's scores, as `scores_before`.
    """
    return _run("finetune", config, overrides, progress)


def _run(action: Action, config: ConfigSource, overrides: Sequence[str], progress: bool) -> Run:
    with showing_messages(progress):
        folder = drive(action, config, overrides)
    scores, before = final_scores(folder)
    return Run(folder, list(map(Score.from_dict, scores)), list(map(Score.from_dict, before)))
