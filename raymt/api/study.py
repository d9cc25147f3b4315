"""`raymt.study`: train a set of runs and compare them."""

from collections.abc import Sequence

from raymt.api.results import Study
from raymt.config.sources import ConfigSource
from raymt.messages import showing_messages
from raymt.studies.runner import run_study


def study(config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True) -> Study:
    """Train the runs that a study still lacks, and write its report. The same call again resumes.

    Args:
        config: A study's YAML file, or a dict or DictConfig of the same shape.
        overrides: Settings to change. "cluster.workers=4" changes every run, and
            "runs.NAME.train.seed=2" changes one.
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        Every figure of the report, and the paths of its HTML and Markdown files.
    """
    with showing_messages(progress):
        return Study.from_dict(run_study(config, overrides))
