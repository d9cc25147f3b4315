"""The benchmarks that need no corpus and no peer still run, at small sizes."""

import json
import os
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest
import toy
from clusters import need_namespaces

from benchmarks import gpu

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
ENGINE = "torch numpy sentencepiece safetensors sacrebleu omegaconf babel ftfy langcodes sentencex"
THEIR_NEEDS = (
    "filelock fsspec jinja2 markupsafe mpmath networkx sympy typing_extensions "
    "colorama lxml portalocker pyyaml regex tabulate wcwidth"
)


def test_the_gpu_command_needs_only_the_engines_packages(tmp_path):
    (packages := tmp_path / "packages").mkdir()
    for name in f"{ENGINE} {THEIR_NEEDS}".split():
        for top in {file.parts[0] for file in distribution(name).files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    python, output = tmp_path / "bare/bin/python", tmp_path / "results"
    done = subprocess.run(
        [python, "-m", "benchmarks.gpu", "--rehearse", "--presets", "tiny", "--output", output],
        cwd=ROOT,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join([str(packages), toy.FAST_START["PYTHONPATH"]])},
    )
    assert done.returncode == 0, (output / "log.txt").read_text()
    names = {path.name for path in output.iterdir()}
    assert names == {"events.jsonl", "log.txt", "summary.json", "table.md"}
    stages = json.loads((output / "summary.json").read_text())["stages"]
    assert list(stages) == list(gpu.STAGES)
    speed = stages["presets"]["presets"]["tiny"]["graphs"]["tokens_per_second"]
    assert f"| {speed:,} |" in (output / "table.md").read_text()
    assert stages["training"]["path"] == "packed"
    assert stages["training"]["test_bleu"] > 5
    assert list(stages["memory"]["directions"]) == ["en-de", "de-en"]
    (case,) = stages["offloading"]["mb"].values()
    assert 0 < case["gradients"] <= case["weights"] < case["peak"]


def test_the_gpu_command_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    (tmp_path / "train.en.gz").write_text("not a corpus")
    monkeypatch.setitem(gpu.STAGES, "presets", (None, 0.1))
    stages = ["--stages", "presets", "training", "deepspeed"]
    places = ["--data", str(tmp_path), "--output", str(tmp_path / "results")]
    monkeypatch.setattr(sys, "argv", ["gpu", "--rehearse", *stages, *places])
    with pytest.raises(SystemExit, match="True"):
        gpu.main()
    stages = json.loads((tmp_path / "results/summary.json").read_text())["stages"]
    assert [stage["outcome"].split()[0] for stage in stages.values()] == ["stopped", "failed", "ok"]
    assert "train.de.gz" in (tmp_path / "results/log.txt").read_text()


def test_memory_and_speed_for_each_direction_of_a_config(trained, corpus, tmp_path):
    """Of a new language, whose partner's modules are frozen."""
    tree = toy.config(corpus, tmp_path / "run", base=str(trained.folder), languages=["en", "cs"])
    arguments = toy.save(tree, tmp_path / "c.yaml"), "train.accumulate=2", "--output", tmp_path
    command = [sys.executable, "-m", "benchmarks.memory", *arguments]
    printed = subprocess.run(
        command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    assert [line.split()[0] for line in printed.splitlines()] == ["direction", "en-cs", "cs-en"]
    for row in json.loads((tmp_path / "memory-directions.json").read_text())["directions"].values():
        sizes = row["mb"]
        assert sizes["gradients"] < sizes["weights"] < sizes["peak"]
        assert 0 < sizes["activations"] < 10
        assert row["tokens_per_second"] > 0
    assert {path.name for path in tmp_path.glob("*.png")} == {
        *("memory-directions-peak.png", "memory-directions-speed.png")
    }
    assert not (tmp_path / "run").exists()


def test_the_network_benchmark_counts_what_the_link_carried(corpus, tmp_path):
    need_namespaces("tc")
    for code in toy.WORDS:
        (tmp_path / f"train.{code}.gz").write_bytes((corpus / f"train.{code}").read_bytes())
    options = f"--rates 400 --turns 1 --steps 1 --batch-tokens 100 --data {tmp_path}".split()
    command = [sys.executable, "-m", "benchmarks.network", *options, "--output", tmp_path]
    subprocess.run(command, check=True, cwd=ROOT)
    sent = json.loads((tmp_path / "network-tiny.json").read_text())["all pairs, 400 Mbit/s"]
    assert 0 < 10 * sent["mb_a_step"]["raymt"] < sent["mb_a_step"]["data-parallel"]
