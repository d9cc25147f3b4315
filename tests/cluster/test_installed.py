"""raymt installs from a wheel and from a git URL, and the installed copy runs the demo."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import toy

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    """Run a command that cannot see the checkout, and return what it prints."""
    environment = os.environ | toy.FAST_START
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(requirement, venv):
    """Install into a new environment, and return the folder of its packages.

    The environment borrows the dependencies, which would take minutes to install again.
    """
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=venv.parent)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    run(*pip, "install", "--no-deps", requirement, cwd=venv)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return packages


def sources_in(packages):
    files = toy.files_of(packages / "raymt")
    return {name: content for name, content in files.items() if not name.endswith(".pyc")}


def test_an_installed_copy_runs_the_demo(tmp_path):
    """Both ways must install the same bytes, so one run of the demo checks both."""
    copy = tmp_path / "checkout"
    shutil.copytree(ROOT / "raymt", copy / "raymt", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        run(*git, *arguments, cwd=copy)
    run(sys.executable, "-m", "build", "--wheel", "-o", tmp_path / "dist", cwd=copy)
    (wheel,) = (tmp_path / "dist").iterdir()

    requirements = {tmp_path / "wheel": wheel, tmp_path / "git": f"git+{copy.as_uri()}"}
    installed = {venv: install(requirement, venv) for venv, requirement in requirements.items()}
    shutil.rmtree(copy)
    for venv, packages in installed.items():
        found = run(venv / "bin/python", "-c", "import raymt; print(raymt.__file__)", cwd=tmp_path)
        assert found.startswith(str(packages))
        assert "demo" in run(venv / "bin/raymt", "--help", cwd=tmp_path)
    from_wheel, from_git = map(sources_in, installed.values())
    assert from_wheel == from_git
    for packages in installed.values():
        assert (packages / "raymt/serving/page/index.html").is_file()

    printed = run(tmp_path / "wheel/bin/raymt", "demo", cwd=tmp_path)
    for part in ("synthetic", "ru-fr", "All 12 old directions are unchanged"):
        assert part in printed
    for name, least in (("joint", 90), ("russian", 60)):
        rows = toy.events(tmp_path / "raymt-demo" / name, "evaluated")[0]["directions"]
        assert min(row["bleu"] for row in rows) > least
