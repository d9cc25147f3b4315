"""`raymt.doctor`: check a machine or a cluster before a long job."""

import dataclasses
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

from raymt.api.results import Check, Diagnosis
from raymt.cluster.checks.doctor import run_checks
from raymt.config.sources import ConfigSource
from raymt.messages import showing_messages


def doctor(
    config: ConfigSource | None = None, overrides: Sequence[str] = (), *, progress: bool = True
) -> Diagnosis:
    """Check the devices, the workers and the paths that a run needs, without training.

    Args:
        config: A YAML file's path, or a dict or DictConfig of the same shape. Without one, this
            machine is checked.
        overrides: Settings to change, such as "cluster.workers=4".
        progress: Whether to print progress to standard error. Warnings are always printed.

    Returns:
        Every check, with what it found. A failed check raises nothing, so look at `ok`.
    """
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    with showing_messages(progress), redirect_stdout(sys.stderr):  # Ray prints to standard output
        checks = run_checks(config, overrides)
    return Diagnosis(checks=[Check(dataclasses.asdict(check)) for check in checks])
