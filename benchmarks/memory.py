"""Peak memory: of each direction of a config, or by architecture, languages and offloading.

With a CONFIG, each direction that has parallel data trains alone for a few steps in a new process,
with the config's batches and nothing offloaded. The result is a table of its peak, split by kind,
and its target tokens a second, with a heat map of each. The kinds are those that training logs, and
`other` is the rest of the peak: scratch space, casts of the weights and, on a CPU, libraries' code.

Without one, it compares a worker's peak under the sequential schedule.
Each case is a whole short run in a fresh process: it starts, trains every language, validates and
saves. On a GPU the peak is CUDA's count of reserved bytes. On a CPU it is the process's peak
resident memory, less what it had before the run; `host` saves nothing there. Weights, gradients
and optimiser state are worked out from the modules that the run held, and `activations` is the rest
of the peak, scratch space included. The corpus is generated. Its N directions form a ring, so
`pairwise` has N models here, where all pairs would need N(N-1).
"""

import dataclasses
import itertools
import shutil
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import directions, ranks, report, synthetic
from raymt.errors import RaymtError, describe
from raymt.model.device import choose_device, peak_resident
from raymt.planning.plan import TrainPlan
from raymt.training.collectives import World
from raymt.training.gradients import StepWeights
from raymt.training.trainer import Trainer

PARTS = ("weights", "gradients", "optimiser", "activations")


def measure(world: World, plan: TrainPlan) -> dict[str, int]:
    """Train a whole short run, and return its peak memory in MB, split by kind."""
    on_gpu, before = world.device.type == "cuda", ranks.resident()
    trainer = Trainer(plan, world)
    modules, maxima = trainer.worker.modules, dict.fromkeys(PARTS[:3], 0)
    optimiser = trainer.worker.optimiser
    finish, learned = StepWeights.finish, set()

    def counting(weights: StepWeights) -> Any:
        gradients = finish(weights)
        learned.update(gradients)
        sizes = [optimiser.state_bytes(modules[name].layout) for name in learned]
        offloads = plan.cluster.offload == "disk" or (on_gpu and trainer.worker.offloads)
        held = [name for name, module in modules.items() if module.is_resident or not offloads]
        now = {
            "weights": sum(4 * plan.sizes[name] for name in held),
            "gradients": sum(gradient.nbytes for gradient in gradients.values()),
            "optimiser": max(sizes) if offloads else sum(sizes),
        }
        if on_gpu and optimiser.on_host:
            now["optimiser"] = 0
        maxima.update({part: max(maxima[part], now[part]) for part in maxima})
        return gradients

    StepWeights.finish = counting
    trainer.run()
    peak = ranks.peak_memory(world.device, before)
    parts = maxima | {"activations": max(0, peak - sum(maxima.values())), "peak": peak}
    parts |= {"whole process": peak_resident()}
    return {part: round(size / 1e6) for part, size in parts.items()}


def cases(options: Any, scratch: Path) -> dict[str, dict[str, int]]:
    """Measure each combination of architecture, number of languages and offloading."""
    codes, words = synthetic.codes(max(options.languages)), 3000
    train = synthetic.write_corpus(scratch / "train.{lang}", codes, 2000, words)
    valid = synthetic.write_corpus(scratch / "valid.{lang}", codes, 2, words, seed=1)
    results = {}
    for architecture, count in itertools.product(options.architectures, options.languages):
        ring = [f"{codes[i]}-{codes[(i + 1) % count]}" for i in range(count)]
        settings = {"schedule": "sequential", "directions": ring, "bridge": "none", "accumulate": 1}
        settings |= {"steps": max(options.languages) + 1, "batch_tokens": options.batch_tokens}
        tree = {
            "languages": codes[:count],
            "output": str(scratch / "run"),
            "data": {"train": [train], "valid": [valid]},
            "model": {"architecture": architecture, "preset": options.preset, "recipe": "papers"},
            "train": settings,
            "cluster": {"kernels": "torch"},
        }
        plan = ranks.plan_of(tree)
        for offload in options.offload:
            own = dataclasses.replace(
                plan, cluster=dataclasses.replace(plan.cluster, offload=offload)
            )
            own.folder.mkdir(exist_ok=True)
            label = f"{architecture}, {count} languages, {offload}"
            (results[label],) = ranks.on_ranks(1, options.device, measure, own)
            shutil.rmtree(own.folder)
            report.say(f"{label}: {results[label]}")
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = report.parser(__doc__)
    parser.add_argument("config", nargs="?", metavar="CONFIG")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=5, help="timed for each direction of a CONFIG")
    cases_only = parser.add_argument_group("without a CONFIG")
    case_options = [
        cases_only.add_argument("--preset", default="tiny"),
        cases_only.add_argument(
            "--architectures", nargs="+", default=["modular", "shared", "pairwise", "cpg"]
        ),
        cases_only.add_argument("--languages", type=int, nargs="+", default=[4, 16]),
        cases_only.add_argument("--offload", nargs="+", default=["none", "host", "disk"]),
        cases_only.add_argument("--batch-tokens", type=int, default=500),
    ]
    parser.add_argument("--device", choices=["cpu", "cuda"], help="by default the CONFIG's, or cpu")
    options = parser.parse_intermixed_args(arguments)
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    for option in case_options if options.config else ():
        if getattr(options, option.dest) != option.default:
            parser.error(f"With a CONFIG, give key=value in place of {option.option_strings[0]}.")
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        if options.config:
            given = options.config, options.overrides, options.device, options.steps
            directions.run(*given, options.output)
            return
        options.device = choose_device(options.device or "cpu").type
    except RaymtError as error:
        parser.exit(2, f"Error: {error}\n")
    except OSError as error:
        parser.exit(2, f"Error: {describe(error)}\n")
    # Not under /tmp, which may be memory.
    with tempfile.TemporaryDirectory(dir=options.output) as scratch:
        results = cases(options, Path(scratch).absolute())
    source = "CUDA's counters" if options.device == "cuda" else "process memory on a CPU"
    series = {part: [row[part] for row in results.values()] for part in PARTS}
    panel = report.Bars(f"Peak MB, {options.preset} ({source})", list(results), series, True)
    result = {"measured": source, "mb": results}
    report.publish(f"memory-{options.preset}", result, [panel], options.output)


if __name__ == "__main__":
    main()
