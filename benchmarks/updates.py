"""The update that the GPU benchmarks measure: one direction, on a generated corpus."""

import argparse
import dataclasses
from pathlib import Path
from typing import Any

from benchmarks import ranks, synthetic
from raymt.planning.plan import TrainPlan


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--preset", default="base")
    parser.add_argument("--update-tokens", type=int, default=32_000)


def one_direction(
    scratch: Path, model: dict[str, Any], tokens: int, accumulate: int, words: int = 12_000
) -> TrainPlan:
    """Return a plan whose updates have `tokens` target tokens in `accumulate` micro-batches.

    It uses torch's optimiser kernel.
    """
    codes, lines = synthetic.codes(2), max(tokens, 1000)
    corpus = synthetic.write_corpus(scratch / f"train-{words}.{{lang}}", codes, lines, words)
    batches = {"batch_tokens": tokens // accumulate, "accumulate": accumulate}
    tree = {
        "languages": codes,
        "output": str(scratch / "run"),
        "data": {"train": [corpus]},
        "model": {"recipe": "papers"} | model,
        "train": batches | {"directions": ["-".join(codes)]},
        "cluster": {"kernels": "torch"},
    }
    return ranks.plan_of(tree)


def with_cluster(plan: TrainPlan, **changes: Any) -> TrainPlan:
    return dataclasses.replace(plan, cluster=dataclasses.replace(plan.cluster, **changes))
