"""eole's training speed on one device, in target tokens a second without padding.

The model is that of peers.py, trained on Multi30k's en-de in raymt's pieces. One process runs for
each model, precision and `torch_compile` setting. All start and compile in parallel, and then each
times several batch sizes while it has the device to itself. When all have finished or timed out,
the fastest candidates are timed again, for longer and on an idle host.

eole's data loader builds the batches in advance, so the result is an upper bound for every
`num_workers` and `prefetch_factor`. Other settings of eole 0.6.4 need no candidates:
- With `use_amp`, autocast runs in fp16 whatever `compute_dtype` is, and Adam is torch's foreach
  implementation. Without it, eole supports only bf16, and Adam is optimi's Triton kernel.
- `torch_compile` has no modes. EOLE_COMPILE_MODE and flash-attn apply only to decoding, and eole's
  C++ extension has no operation that this model uses.
"""

import dataclasses
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks import peers, ranks, report
from raymt.config.schema import ModelSettings
from raymt.data.vocabulary import Vocabulary

UPDATE_TOKENS = {"tiny": 3600, "small": 14_400, "base": 116_000, "big": 116_000}
PRECISIONS = (
    {"compute_dtype": "fp16", "use_amp": True},
    {"compute_dtype": "bf16", "use_amp": False},
)
BATCH_TOKENS = {"cuda": (7250, 14_500, 29_000, 58_000), "cpu": (300, 600)}
MAX_BATCH_ELEMENTS = 30_000_000  # batch tokens times model width; more would not fit in 80 GB
SCREENING_SECONDS, WINDOW_SECONDS = 0.4, 2.0
RETIMING_TIMEOUT_SECONDS = 20.0
RETIMING_SPEED_RATIO = 0.7  # a candidate is timed again only above this share of the best speed
PYTHON = Path(sys.executable)

Candidate = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, the directory that `write_corpus` filled, and the target tokens in an update."""

    directory: Path
    model: ModelSettings
    update_tokens: int


def write_corpus(
    directory: Path, files: dict[str, Path], vocabularies: dict[str, Vocabulary]
) -> None:
    """Write the "en" and "de" training text in `files` as the pieces of `vocabularies`."""
    directory.mkdir(parents=True, exist_ok=True)
    peers.write_data(directory, files, {code: vocabularies[code] for code in ("en", "de")})


def list_shapes(workload: Workload, device: str) -> list[tuple[int, int]]:
    """Return each (batch_tokens, accum_count) to measure. The first is the one to compile for."""
    sizes = [n for n in BATCH_TOKENS[device] if n * workload.model.width <= MAX_BATCH_ELEMENTS][-3:]
    sizes.insert(0, sizes.pop(len(sizes) // 2))
    shapes = []
    for update_tokens in (2 * max(BATCH_TOKENS[device]), workload.update_tokens):
        accum_counts = [max(1, round(update_tokens / size)) for size in sizes]
        shapes += [(update_tokens // count, count) for count in accum_counts]
    return list(dict.fromkeys(shapes))


def build_settings(workload: Workload, variant: dict[str, Any], device: str) -> dict[str, Any]:
    """Return eole's config, with `variant` added to its `training` section."""
    model, directory = workload.model, workload.directory.absolute()
    settings = peers.eole_settings(model, workload.update_tokens)
    source, target = directory / "train.en", directory / "train.de"
    settings["training"] |= variant | {
        "gpu_ranks": [0] if device == "cuda" else [],
        "bucket_size": source.read_bytes().count(b"\n"),
        "batch_size_multiple": 8,
        "log_attention_entropy": False,
    }
    del settings["model"]["layers"]
    settings["model"] |= {
        "encoder": {"layers": model.encoder_layers},
        "decoder": {"layers": model.decoder_layers},
        "generator_bias": model.output_bias,
    }
    return settings | {
        "data": {"corpus_1": {"path_src": str(source), "path_tgt": str(target)}},
        "src_vocab": str(directory / "vocab.en"),
        "tgt_vocab": str(directory / "vocab.de"),
        "report_every": peers.STEPS,
    }


class SweepProcess:
    """One eole process under stepper.py, and the candidates that it measures."""

    def __init__(
        self, workload: Workload, variant: dict[str, Any], device: str, python: Path, scratch: Path
    ) -> None:
        shapes = list_shapes(workload, device)
        self.candidates: list[Candidate] = [
            variant
            | {"batch_tokens": tokens, "accum_count": count}
            | {"has_update_size": abs(tokens * count - workload.update_tokens) < count}
            for tokens, count in shapes
        ]
        self._directory, self._result_count = Path(tempfile.mkdtemp(dir=scratch)), 0
        sweep = {
            "shapes": shapes,
            "lock_path": str(scratch / "device.lock"),
            "screening_seconds": SCREENING_SECONDS,
            "window_seconds": WINDOW_SECONDS,
        }
        (self._directory / "sweep.json").write_text(json.dumps(sweep))
        settings = build_settings(workload, variant, device)
        (self._directory / "eole.json").write_text(json.dumps(settings))
        (self._directory / "results.jsonl").touch()
        environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
        if device == "cpu":
            environment |= {"CUDA_VISIBLE_DEVICES": "", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        with (self._directory / "log").open("w") as log:
            self._process = subprocess.Popen(
                [python.absolute(), "-P", Path(__file__).with_name("stepper.py"), "eole-sweep"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._directory,
                env=environment,
                process_group=0,
                bufsize=0,
            )
        self._start_time = time.monotonic()

    def is_running(self) -> bool:
        return self._process.poll() is None

    def is_pending(self) -> bool:
        """Read new results, and return whether the process has candidates left to measure."""
        is_running = self.is_running()
        self._read_results()
        return is_running and self._result_count < len(self.candidates)

    def end_screening(self) -> None:
        """Kill the process if it is pending, and give its unmeasured candidates a `failure`."""
        if self.is_pending():
            self.kill()
            failure = "not ready before the timeout"
        else:
            log = (self._directory / "log").read_text(errors="replace")
            failure = f"exit code {self._process.returncode}: {log[-1500:]}"
        for candidate in self.candidates[self._result_count :]:
            candidate["failure"] = failure

    def retime_candidate(self, candidate: Candidate) -> None:
        """Measure `candidate` for WINDOW_SECONDS. If that fails, it keeps its screening result."""
        assert self._process.stdin
        result_count, deadline = self._result_count, time.monotonic() + RETIMING_TIMEOUT_SECONDS
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{self.candidates.index(candidate)}\n".encode())
        while self._result_count == result_count and self.is_running():
            time.sleep(0.05)
            self._read_results()
            if time.monotonic() > deadline:
                self.kill()

    def kill(self) -> None:
        """Kill the process and its compilation workers."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read_results(self) -> None:
        lines = (self._directory / "results.jsonl").read_text().split("\n")[:-1]
        for index, result in map(json.loads, lines[self._result_count :]):
            candidate = self.candidates[index]
            if self._result_count < len(self.candidates):
                elapsed_seconds = round(time.monotonic() - self._start_time)
                candidate |= result | {"is_retimed": False, "elapsed_seconds": elapsed_seconds}
            elif "failure" not in result:
                candidate |= result | {"is_retimed": True}
            self._result_count += 1


def find_fastest(candidates: Iterable[Candidate]) -> Candidate | None:
    measured = [candidate for candidate in candidates if "tokens_per_second" in candidate]
    return max(measured, key=lambda candidate: candidate["tokens_per_second"], default=None)


def select_best(processes: list[SweepProcess], needs_update_size: bool) -> Candidate | None:
    """Time the fastest eager and compiled candidates again, and return the best result."""
    eligible = [
        (process, candidate)
        for process in processes
        for candidate in process.candidates
        if candidate["has_update_size"] or not needs_update_size
    ]
    if (fastest := find_fastest(candidate for _, candidate in eligible)) is None:
        return None
    minimum_speed = RETIMING_SPEED_RATIO * fastest["tokens_per_second"]
    finalists = [
        find_fastest(c for _, c in eligible if c["torch_compile"] == is_compiled)
        for is_compiled in (False, True)
    ]
    for process, candidate in eligible:
        is_contender = candidate in finalists and candidate["tokens_per_second"] >= minimum_speed
        if is_contender and not candidate["is_retimed"]:
            process.retime_candidate(candidate)
    return find_fastest(c for _, c in eligible if c in finalists or c.get("is_retimed"))


def measure_workloads(
    workloads: Mapping[str, Workload], device: str, timeout_seconds: float, python: Path = PYTHON
) -> dict[str, dict[str, Any]]:
    """Return `candidates`, `best_at_update_size` and `best` for each workload's name.

    A candidate has its settings, and `tokens_per_second` or `failure`. A best one is None if all
    failed. `timeout_seconds` covers start-up, compilation and screening. After it, up to four
    candidates of each workload are timed again, for twice WINDOW_SECONDS each.
    """
    deadline = time.monotonic() + timeout_seconds
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        processes: dict[str, list[SweepProcess]] = {name: [] for name in workloads}
        for name, is_compiled, precision in itertools.product(workloads, (False, True), PRECISIONS):
            variant = precision | {"torch_compile": is_compiled}
            process = SweepProcess(workloads[name], variant, device, python, Path(scratch))
            stack.callback(process.kill)
            processes[name].append(process)
        pending = all_processes = list(itertools.chain(*processes.values()))
        while pending and time.monotonic() < deadline:
            time.sleep(0.2)
            pending = [process for process in pending if process.is_pending()]
        for process in all_processes:
            process.end_screening()
        return {
            name: {
                "best_at_update_size": select_best(group, needs_update_size=True),
                "best": select_best(group, needs_update_size=False),
                "candidates": [candidate for process in group for candidate in process.candidates],
            }
            for name, group in processes.items()
        }


def prepare_workload(data: Path, directory: Path, preset: str, update_tokens: int) -> Workload:
    """Train the preset's vocabularies on Multi30k in `data`, and write the corpus."""
    corpus = {"train": [str(data / "train.{lang}.gz")], "cache": str(directory.parent / "cache")}
    config = {"languages": ["en", "de"], "output": str(directory / "run"), "data": corpus}
    plan = ranks.plan_of(config | {"model": {"preset": preset, "recipe": "papers"}})
    vocabularies = {code: Vocabulary.load(path) for code, path in plan.vocabularies.items()}
    write_corpus(directory, {c: data / f"train.{c}.gz" for c in vocabularies}, vocabularies)
    return Workload(directory, plan.architecture.settings, update_tokens)


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--data", type=Path, default=Path("data/multi30k"))
    parser.add_argument("--presets", nargs="+", choices=UPDATE_TOKENS, default=list(UPDATE_TOKENS))
    parser.add_argument("--device", choices=BATCH_TOKENS, default="cuda")
    parser.add_argument("--timeout", type=float, default=240, help="in seconds")
    parser.add_argument("--python", type=Path, default=PYTHON, help="an interpreter that has eole")
    parser.add_argument("--update-tokens", type=int, help="by default, the preset's")
    parser.add_argument("--layers", type=int, help="of the encoder and the decoder, to rehearse")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        workloads = {}
        for preset in options.presets:
            tokens = options.update_tokens or UPDATE_TOKENS[preset]
            workload = prepare_workload(
                options.data.absolute(), Path(scratch, preset), preset, tokens
            )
            if layers := options.layers:
                model = dataclasses.replace(
                    workload.model, encoder_layers=layers, decoder_layers=layers
                )
                workload = dataclasses.replace(workload, model=model)
            workloads[preset] = workload
        results = measure_workloads(workloads, options.device, options.timeout, options.python)
    report.publish("eole-speed", results, [], options.output)
    sys.exit(not all(result["best"] for result in results.values()))


if __name__ == "__main__":
    main()
