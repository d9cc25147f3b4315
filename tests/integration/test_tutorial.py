"""The tutorial's commands work when they are run in order."""

import os
import re
import subprocess
import sys
from pathlib import Path

import samples
from clusters import PATH

import raymt

PAGE = Path(__file__).parents[2] / "docs/guides/tutorial.md"
SMALL = (
    "train.steps=200 train.batch_tokens=150 train.learning_rate=0.005 train.warmup=80 "
    "model.width=32 model.heads=2 model.feed_forward=64 model.encoder_layers=1 "
    "model.decoder_layers=1 model.dropout=0 cluster.threads=1 tracking.enabled=false"
)


def test_from_a_tmx_file_to_an_export(corpus, tmp_path):
    """Only the model's size and the sentence to translate are the test's own."""
    rows = list(raymt.read_corpus(corpus / "train.{lang}", ["en", "de"]))
    Path(samples.write("tmx", tmp_path, rows)).rename(tmp_path / "memory.tmx")
    page = PAGE.read_text().replace("The door is open.", "one two six")
    page = page.replace("raymt train config.yaml", f"raymt train config.yaml {SMALL}")
    printed = []
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        command = [sys.executable, "-c"] if language == "python" else ["bash", "-ec"]
        done = subprocess.run(
            [*command, code],
            cwd=tmp_path,
            env=os.environ | {"PATH": PATH},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        assert "Error" not in done.stderr
        printed.append(done.stdout)
    shown, _, checked, trained, exported, shipped = printed
    assert len(shown.splitlines()) == 3
    assert "No leak, swap, shift or fault" in checked
    assert "Mean BLEU" in trained
    assert exported.endswith(shipped)
    assert shipped == "eins zwei sechs\n"
