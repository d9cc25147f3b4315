"""Read and change the process's environment variables and working directory."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from pathlib import Path

JOB_COPY = "/runtime_resources/working_dir_files/"  # in the path of a Ray job's working directory


def user_cache() -> Path:
    """Return the folder in which the user's programs keep their caches."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()


@contextmanager
def environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for a block."""
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        _restore(before)


@contextmanager
def restored_environment() -> Iterator[None]:
    """Undo every change that the block makes to the environment, libraries' own included."""
    before = dict(os.environ)
    try:
        yield
    finally:
        names = [name for name in {*before, *os.environ} if before.get(name) != os.getenv(name)]
        _restore({name: before.get(name) for name in names})


def _restore(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def keep_a_working_directory(fallback: os.PathLike[str]) -> None:
    """Change to `fallback` if the working directory has been deleted.

    That happens in a Ray job when a second node on the same machine unpacks the job's working
    directory again.
    """
    try:
        os.getcwd()
    except FileNotFoundError:
        os.chdir(fallback)


def outside_a_job_copy(folder: os.PathLike[str]) -> AbstractContextManager[None]:
    """Work in `folder` for a block, if the working directory is a Ray job's unpacked copy.

    Processes that run side by side need this, since the first task of one may make Ray delete the
    copy and unpack it again.
    """
    return chdir(folder) if JOB_COPY in os.getcwd() else nullcontext()
