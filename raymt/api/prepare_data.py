"""`raymt.prepare_data`: fill the data cache ahead of a run."""

import logging
from collections.abc import Sequence

from raymt.cluster.checks.preflight import check_job_paths
from raymt.cluster.data_pool import prepare_on_ray
from raymt.config.sources import ConfigSource
from raymt.messages import showing_messages
from raymt.planning.notes import cleaning_notes, dropped_notes, garbled_notes
from raymt.planning.run_config import read_run_config
from raymt.tracking.registry import fetch_base

log = logging.getLogger(__name__)


def prepare_data(
    config: ConfigSource, overrides: Sequence[str] = (), *, progress: bool = True
) -> None:
    """Clean, tokenise and index a config's corpora into the data cache, so that training need not.

    Large corpora are spread over the CPUs of the config's cluster, or else of this machine. No GPU
    is asked for, and nothing is written but the cache. A repeated call goes on where it stopped.

    Args:
        config: A YAML file's path, or a dict or DictConfig of the same shape. It may be a config
            for `train`, `add_language` or `finetune`.
        overrides: Settings to change, such as "data.clean=all".
        progress: Whether to print progress to standard error. Warnings are always printed.
    """
    with showing_messages(progress):
        run = read_run_config(None, config, overrides, fetch_base)
        run.warn_of_unused_settings()
        check_job_paths(run.config)
        prepared = prepare_on_ray(run)
        for note in (*dropped_notes(prepared), *cleaning_notes(prepared)):
            log.info("%s", note)
        for note in garbled_notes(run):
            log.warning("%s", note)
        parts = prepared.curriculum.parts
        pairs = sum(part.size for own in parts.values() for part in own)
        log.info("The data is ready: %s pairs in %d direction(s).", f"{pairs:,}", len(parts))
