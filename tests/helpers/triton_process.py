"""Run a test's work in a process of its own, since Triton fixes its mode when it is imported."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")


def run_in_process(function, *arguments, interpret=False):
    """Call `function` with literal `arguments`, in Triton's interpreter if `interpret` is set."""
    module = function.__module__
    code = (
        f"import torch, {module}; torch.set_num_threads(1); "
        f"{module}.{function.__name__}(*{arguments!r})"
    )
    path = os.pathsep.join(map(str, [ROOT, ROOT / "tests/unit", ROOT / "tests/helpers"]))
    settings = {"TRITON_INTERPRET": str(int(interpret)), "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
