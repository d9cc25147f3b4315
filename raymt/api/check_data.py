"""`raymt.check_data`: look for problems in a config's corpora."""

from collections.abc import Sequence

from raymt.api.results import DataReport
from raymt.cluster.data_pool import pool_at_hand
from raymt.config.sources import ConfigSource
from raymt.messages import showing_messages
from raymt.planning.data_report import data_report
from raymt.planning.run_config import read_run_config
from raymt.tracking.registry import fetch_base


def check_data(
    config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True
) -> DataReport:
    """Read a config's corpora as training would. Nothing is written but the data cache.

    Args:
        config: A YAML file's path, or a dict or DictConfig of the same shape.
        overrides: Settings to change, such as "data.max_length=100".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        Each corpus's statistics, and warnings about leaks, swapped or shifted sides and bad text.
    """
    with showing_messages(progress):
        run = read_run_config(None, config, overrides, fetch_base)
        run.warn_of_unused_settings()
        with pool_at_hand() as pool:
            return DataReport.from_dict(data_report(run, pool))
