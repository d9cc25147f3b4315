"""Install each peer toolkit in its own virtual environment, with the newest torch it allows."""

import subprocess
import sys
from pathlib import Path

TORCH = "torch==2.16.0"
# Sockeye and MAMMOTH pin an old torch, so their other requirements are listed by hand.
INSTALLS = {
    "eole": ["torch==2.14.1", "eole==0.6.4 aiohttp"],  # eole requires torch below 2.15
    "sockeye": [TORCH, "--no-deps sockeye==3.1.34", "pyyaml numpy<2 sacrebleu"],
    "mammoth": [
        TORCH,
        "--no-deps mammoth-nlp==0.2.1",
        "configargparse einops==0.8.0 pyonmttok pyyaml sacrebleu==2.3.1 sentencepiece tensorboard "
        "tqdm x-transformers==1.32.14 scikit-learn==1.2.0 numpy<2",
    ],
}
# numpy 1 has no wheels for Python 3.13 or later, and scikit-learn 1.2 has none for 3.12 or later.
PYTHON_VERSIONS = {"sockeye": "3.11", "mammoth": "3.11"}

_FIND_PYTHON = Path(__file__).parents[1] / "scripts" / "find-python.sh"


def find_base_interpreter(peer: str) -> str:
    """Return the interpreter that creates the peer's environment, or exit if there is none."""
    if peer not in PYTHON_VERSIONS:
        return sys.executable
    result = subprocess.run([_FIND_PYTHON, PYTHON_VERSIONS[peer]], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"Cannot install {peer}. {result.stderr.strip()}")
    return result.stdout.strip()


def python_of(peer: str, folder: Path) -> Path:
    """Return the peer's Python interpreter, first installing it under `folder` if need be."""
    home = folder.absolute() / peer
    python, done = home / "bin" / "python", home / ".installed"
    if not done.exists():
        print(f"Installing {peer} in {home}", file=sys.stderr)
        subprocess.run([find_base_interpreter(peer), "-m", "venv", "--clear", home], check=True)
        for packages in INSTALLS[peer]:
            pip = [python, "-m", "pip", "install", "--quiet", "--no-compile", *packages.split()]
            subprocess.run(pip, check=True, stdout=sys.stderr)
        done.touch()
    return python
