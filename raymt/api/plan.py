"""`raymt.plan`: predict a run without training it."""

from collections.abc import Sequence

from raymt.api.results import Plan
from raymt.cluster.data_pool import pool_at_hand
from raymt.cluster.precision import resolve_precision
from raymt.config.sources import ConfigSource
from raymt.messages import showing_messages
from raymt.planning.prepare import prepare
from raymt.planning.report import plan_report
from raymt.planning.run_config import read_run_config
from raymt.tracking.registry import fetch_base


def plan(config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True) -> Plan:
    """Check a config and its data, and predict the run. Nothing is written but the data cache.

    Args:
        config: A YAML file's path, or a dict or DictConfig of the same shape. It may be a config
            for `train`, `add_language` or `finetune`.
        overrides: Settings to change, such as "cluster.workers=4".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        Each direction's share of the training, and each worker's modules, memory and traffic.
    """
    with showing_messages(progress):
        run = resolve_precision(read_run_config(None, config, overrides, fetch_base))
        run.warn_of_unused_settings()
        with pool_at_hand() as pool:
            prepared = prepare(run, pool)
        return Plan.from_dict(plan_report(prepared))
