"""Join a Ray cluster, or start a private Ray that contacts nothing outside the machine."""

import logging
import os
import re
import secrets
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path

from raymt.environment import environment, restored_environment
from raymt.errors import RaymtError
from raymt.files import writing_to

_OBJECT_STORE_BYTES = 200 * 2**20  # only plans, and a few shards of text at a time, pass through it


def cluster_address(configured: str | None) -> str | None:
    """Return the address in `cluster.address`, or else in RAY_ADDRESS, which a Ray job sets."""
    return configured or os.environ.get("RAY_ADDRESS") or None


def ray_is_running() -> bool:
    """Return whether this process is connected to Ray, without importing Ray to find out."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@contextmanager
def connected_ray(address: str | None, cpus: int = 0, gpus: int = 0) -> Iterator[None]:
    """Connect to Ray for a block.

    This uses the caller's connection if there is one, or else the cluster at `address`. With
    neither, it starts a private Ray on the loopback interface, with `cpus` and `gpus` to offer.
    """
    if ray_is_running():
        yield
        return
    settings = {"RAY_USAGE_STATS_ENABLED": "0"} | ({} if address else _private_settings())
    try:
        with restored_environment(), environment(settings):
            import ray

            _reload_settings()
            try:
                with _keeping_sigterm_handler(), writing_to(Path(tempfile.gettempdir(), "ray")):
                    if address:
                        _join(address)
                    else:
                        _start_private(cpus, gpus)
                yield
            finally:
                ray.shutdown()
    finally:
        if "ray" in sys.modules:
            _reload_settings()


def _reload_settings() -> None:
    """Have Ray read its token and its choice of interface again, which it would do only once."""
    from ray._private import ray_constants

    import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()
    ray_constants.ENABLE_RAY_CLUSTER = ray_constants.env_bool(
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", sys.platform == "linux"
    )


@contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler after the block. `ray.init` replaces it with one that exits."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


def _private_settings() -> dict[str, str]:
    """Return the environment that keeps a private Ray on the loopback, and behind a token."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # binds the loopback, on Linux too
        "RAY_worker_niceness": "0",  # at Ray's 15, any other busy program stalls all the workers
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


def _join(address: str) -> None:
    import ray

    setting = "RAY_ADDRESS" if address == os.environ.get("RAY_ADDRESS") else "cluster.address"
    if "://" in address:
        raise RaymtError(
            f"The driver must run on the cluster, and {address} (from {setting}) is for "
            "clients. Use `ray job submit`, give the head as HOST:6379, or unset it to work on "
            "this machine."
        )
    try:
        if named := re.fullmatch(r"\[?([^/]+?)\]?:(\d{1,5})", address):
            # Ray would keep trying for many minutes.
            socket.create_connection((named[1], int(named[2])), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, OverflowError, ValueError, ray.exceptions.RayError) as error:
        raise RaymtError(
            f"Cannot join the Ray cluster at {address}: {str(error).rstrip('.')}. Check "
            f"that it is up, and check {setting} and RAY_AUTH_TOKEN."
        ) from None


def _start_private(cpus: int, gpus: int) -> None:
    """Start Ray on this machine, with a temporary home folder.

    Ray would ask the cloud metadata address where it runs, unless its home has a bootstrap file.
    """
    import ray

    workers = {"env_vars": {"HOME": str(Path.home())}}
    home = _scratch_home()
    try:
        with environment({"HOME": home.name}):
            ray.init(
                "local",
                num_cpus=cpus,
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
                runtime_env=workers,
            )
    except Exception as error:  # Ray raises a bare one when its start times out
        raise RaymtError(
            f"Ray did not start on this machine: {str(error).rstrip('.')}. If the machine is busy, "
            "repeat the command when it has room."
        ) from None


@cache
def _scratch_home() -> tempfile.TemporaryDirectory[str]:
    """Create a home folder with an empty bootstrap file for Ray.

    It lasts as long as this process, since Ray's own processes read it after they start.
    """
    home = tempfile.TemporaryDirectory(prefix="raymt-home-")
    (Path(home.name) / "ray_bootstrap_config.yaml").write_text("{}\n")
    return home
