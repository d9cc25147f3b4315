"""`make setup` finds the required Python version, or reports how to install it."""

import os
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
VERSION = (ROOT / ".python-version").read_text().strip()
INTERPRETER = str(Path(sys.executable).resolve())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.fixture
def bin_directory(tmp_path: Path) -> Path:
    """The only entry of PATH. It has the shell tools, and a pyenv shim that fails."""
    (directory := tmp_path / "bin").mkdir()
    for name in ("bash", "dirname"):
        (directory / name).symlink_to(shutil.which(name))
    write_script(directory / f"python{VERSION}", "echo 'pyenv: command not found' >&2; exit 127")
    shutil.copy(ROOT / ".python-version", tmp_path)
    return directory


def write_script(path: Path, body: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_script(name: str, *arguments: str, path: list[Path]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        [ROOT / "scripts" / name, *arguments],
        cwd=path[0].parent,
        env={"PATH": os.pathsep.join(map(str, path))},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("location", ["path", "pyenv", "uv"])
def test_the_interpreter_is_found_behind_a_failing_shim(bin_directory: Path, location: str) -> None:
    root = bin_directory.parent / "with space"
    name = "python" if location == "pyenv" else f"python{VERSION}"
    interpreter = root / "versions" / f"{VERSION}.1" / "bin" / name
    write_script(interpreter, f'exec {shlex.quote(INTERPRETER)} "$@"')
    path = [bin_directory]
    if location == "path":
        path.append(interpreter.parent)
    else:
        output = root if location == "pyenv" else interpreter
        write_script(bin_directory / location, f"echo {shlex.quote(str(output))}")
    result = run_script("find-python.sh", VERSION, path=path)
    assert (result.returncode, result.stdout, result.stderr) == (0, f"{INTERPRETER}\n", "")


def test_another_version_is_rejected(bin_directory: Path) -> None:
    (bin_directory / "python3").symlink_to(INTERPRETER)
    assert run_script("find-python.sh", "3.99", path=[bin_directory]).returncode == 1
    result = run_script("find-python.sh", "3.99", "python3", path=[bin_directory])
    assert result.stderr.startswith("python3 is not Python 3.99")


def test_a_missing_interpreter_is_reported_in_one_line(bin_directory: Path) -> None:
    write_script(old_interpreter := bin_directory.parent / ".venv/bin/python", "exit 1")
    result = run_script("create-venv.sh", path=[bin_directory])
    assert result.returncode == 1
    (message,) = result.stderr.splitlines()
    assert f"uv python install {VERSION}" in message
    assert old_interpreter.exists()


def test_only_an_environment_of_another_version_is_replaced(bin_directory: Path) -> None:
    (bin_directory / "python3").symlink_to(INTERPRETER)
    write_script(bin_directory.parent / ".venv/bin/python", "exit 1")
    (marker := bin_directory.parent / ".venv/marker").touch()
    result = run_script("create-venv.sh", path=[bin_directory])
    assert (result.returncode, marker.exists()) == (0, False)
    assert "Replacing .venv" in result.stderr
    marker.touch()
    result = run_script("create-venv.sh", path=[bin_directory])
    assert (result.returncode, marker.exists(), result.stderr) == (0, True, "")


def test_the_package_requires_the_same_version() -> None:
    specifier = SpecifierSet(PROJECT["requires-python"])
    assert list(specifier.filter(f"3.{minor}" for minor in range(8, 20))) == [VERSION]


def test_the_constraints_satisfy_the_requirements() -> None:
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = (line.split("==") for line in lines if not line.startswith("#"))
    versions = {canonicalize_name(name): version for name, version in pins}
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()):
        for requirement in map(Requirement, group):
            if version := versions.get(canonicalize_name(requirement.name)):
                assert version in requirement.specifier, requirement
