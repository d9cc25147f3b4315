"""A toy translation task that small models learn in seconds, and helpers to run and read it."""

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import SkipTest, mock

import raymt
from raymt.config.load import build_config, read_tree
from raymt.config.trees import overlay
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.storage.events import EventLog
from raymt.training import trainer

_NUMBERS = {
    "en": "one two three four five six seven eight nine ten eleven twelve",
    "de": "eins zwei drei vier fünf sechs sieben acht neun zehn elf zwölf",
    "fr": "un deux trois quatre cinq six sept huit neuf dix onze douze",
    "cs": "jedna dva tři čtyři pět šest sedm osm devět deset jedenáct dvanáct",
    "uk": "один два три чотири пʼять шість сім вісім девʼять десять одинадцять дванадцять",
}
WORDS = {code: numbers.split() for code, numbers in _NUMBERS.items()}
SPLITS = {"test": 40, "valid": 40, "train": 1500}
ENGLISH_CENTRED = ["en-de", "de-en", "en-fr", "fr-en"]
VARIANTS = {  # of the Transformer, as in public models
    "post-norm": {"norm_placement": "post", "activation": "swish", "output_bias": True},
    "relative": {"norm": "rms", "positions": "relative", "head_width": 12, "gated": True},
    "unscaled": {"positions": "fairseq", "scale_embeddings": False, "activation": "gelu"},
}
CORPORA = Path(os.environ.get("RAYMT_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")
MULTI30K = CORPORA / "multi30k"
# Add this to an environment that is built from nothing. Other processes inherit it.
FAST_START = {
    "PYTHONPATH": str(Path(__file__).with_name("startup")),
    "OMP_WAIT_POLICY": "PASSIVE",  # a thread that spins takes a core from the test beside it
    # Where these choose OpenBLAS's kernels, every process needs them, or it would round otherwise.
    **{name: value for name, value in os.environ.items() if name.startswith("OPENBLAS_")},
}


def write_toy_corpus(folder):
    """Write rising lists of numbers, spelled out in each language. No list occurs twice."""
    chooser, rows = random.Random(0), {}
    while len(rows) < sum(SPLITS.values()):
        rows[tuple(sorted(chooser.sample(range(12), chooser.randint(3, 6))))] = None
    rows = list(rows)
    chooser.shuffle(rows)
    for split, count in SPLITS.items():
        part, rows = rows[:count], rows[count:]
        for code, words in WORDS.items():
            text = "".join(" ".join(words[n] for n in row) + "\n" for row in part)
            (folder / f"{split}.{code}").write_text(text, encoding="utf-8")
    return folder


def inference_examples(count, code="en", seed=0):
    """Return NLI examples whose label says if the hypothesis has low, middle or high numbers."""
    chooser, words, examples = random.Random(seed), WORDS[code], []
    for number in range(count):
        low = 4 * (number % 3)
        rows = chooser.sample(range(12), 5), chooser.sample(range(low, low + 4), 3)
        premise, hypothesis = (" ".join(words[n] for n in sorted(row)) for row in rows)
        examples.append(
            (premise, hypothesis, ("entailment", "neutral", "contradiction")[number % 3])
        )
    return examples


def write_xnli(path, examples):
    """Write a file in XNLI's format from each language's examples."""
    rows = [("language", "gold_label", "sentence1_parse", "sentence1", "sentence2")]
    rows += [(code, label, "", a, b) for code, own in examples.items() for a, b, label in own]
    path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
    return path


def config(corpus, output, **changes):
    """Return a config that learns the toy task in en, de and fr, with `changes` laid over it."""
    defaults = {
        "languages": ["en", "de", "fr"],
        "output": str(output),
        "data": {
            "root": str(corpus),
            "cache": str(corpus / "cache"),
            "train": ["train.{lang}"],
            "valid": ["valid.{lang}"],
        },
        "train": {
            "steps": 250,
            "batch_tokens": 150,
            "learning_rate": 0.005,
            "warmup": 80,
            "augment": 0,
            "precision": "fp32",  # `auto` depends on the CPU
        },
        "cluster": {"threads": 1, "device": "cpu"},
        "tracking": {"enabled": False},
    }
    if "base" not in changes:
        sizes = {"width": 32, "heads": 2, "feed_forward": 64, "dropout": 0.0}
        defaults["model"] = {"encoder_layers": 1, "decoder_layers": 1, **sizes}
    return overlay(defaults, changes)


def brief(corpus, output, **changes):
    """Return a config for a few steps with dropout, and nothing to score."""
    short = {"train": {"steps": 6, "warmup": 2}, "model": {"dropout": 0.1}, "data": {"valid": []}}
    return config(corpus, output, **overlay(short, changes))


def interrupt(tree, after, job=None):
    """Train, and fail in the step that follows `after`."""
    original = trainer.Step

    def failing(worker, number):
        if number == after:
            raise ConnectionError
        return original(worker, number)

    with mock.patch.object(trainer, "Step", failing), suppress(ConnectionError):
        (job or raymt.train)(tree)
        raise AssertionError("the run ended before it could be interrupted")


def train_studies_in_this_process(patch):
    """Spare each run the seconds that a new process takes to import torch. List those started."""
    started = []

    def start(self, name, command, config):
        getattr(raymt, command.replace("-", "_"))(config)
        started.append(name)
        self.active[name] = SimpleNamespace(returncode=0)
        self._ended.put((name, ""))

    patch.setattr("raymt.studies.processes.Processes.start", start)
    return started


def load_config(source, overrides=()):
    return build_config(read_tree(source, overrides))


def plan_of(tree):
    plan = prepare(read_run_config(None, tree, ())).plan
    plan.folder.mkdir(parents=True, exist_ok=True)
    return plan


def save(tree, path):
    path.write_text(json.dumps(tree))
    return path


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def events(run, name=None):
    return [event for event in EventLog(Path(run)).read()[0] if name in (None, event["event"])]


def files_of(folder):
    """Return every file's bytes, by its path inside the folder."""
    found = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert found
    return found


def modules_of(run):
    return files_of(Path(run) / "model" / "modules")


def in_a_browser(url, profile):
    """Return the page once its scripts have run. Only the loopback can be reached."""
    if not shutil.which("chromium"):
        raise SkipTest("needs Chromium")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-first-run"
    local_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    browser = ["chromium", *flags.split(), local_only, f"--user-data-dir={profile}"]
    return subprocess.run(
        [*browser, "--virtual-time-budget=30000", "--dump-dom", url],
        capture_output=True,
        text=True,
        timeout=180,
    ).stdout


def command(*arguments):
    return [sys.executable, "-m", "raymt", *map(str, arguments)]


def cli(*arguments, stdin=None, expect=0, **options):
    """Run `raymt` in a new process, and check its exit code and that it shows no traceback."""
    done = subprocess.run(
        command(*arguments), input=stdin, capture_output=True, encoding="utf-8", **options
    )
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done
