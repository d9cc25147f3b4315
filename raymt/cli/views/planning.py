"""Print what `doctor`, `plan` and `data check` find before any training."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raymt.api.results import CorpusReport, DataReport, Diagnosis, Plan
from raymt.cli.views.table import show_table
from raymt.languages import row_name
from raymt.messages import tally

# Longer lists than these are cut short. `--json` always has everything.
_MAX_DIRECTIONS = 24
_MAX_WORKERS = 8
_MAX_MODULES = 12
_MAX_SAMPLES = 2  # for each cleaning rule
_EXTREMES = 3  # the entries that are shown from each end of a list that is cut


def show_diagnosis(diagnosis: Diagnosis) -> None:
    """Print one line for each check. It is not wrapped, so that a command in it can be copied."""
    width = max(len(check.name) for check in diagnosis.checks)
    for check in diagnosis.checks:
        print(f"{'ok' if check.ok else 'FAILED':6}  {check.name:{width}}  {check.detail}")
    failed = [check.name for check in diagnosis.checks if not check.ok]
    print(f"Failed: {', '.join(failed)}." if failed else "All checks passed.")


def show_plan(plan: Plan) -> None:
    print(
        f"{plan.action}: {plan.architecture}, {plan.parameters:,} parameters loaded, "
        f"{plan.steps:,} steps, about {plan.target_tokens:,} target tokens\n"
    )
    _show_directions(plan)
    print()
    _show_workers(plan)
    print(
        f"Expected balance {plan.balance:.0%}. Traffic {_bytes(plan.traffic)} a step; "
        f"data-parallel training would send {_bytes(plan.data_parallel_traffic)} and need "
        f"{_bytes(plan.data_parallel_memory)} on each worker."
    )
    for note in plan.notes:
        print(f"\n{note}")


def _show_directions(plan: Plan) -> None:
    directions = plan.directions
    if len(directions) > _MAX_DIRECTIONS:
        kinds = tally(Counter(row.kind for row in directions))
        print(f"Directions: {kinds}. These get the most and the fewest batches; --json has all.")
        directions = _extremes(directions, lambda row: row.target_tokens)
    show_table(
        {
            "direction": row_name(row),
            "kind": row.kind,
            "pairs": f"{row.pairs:,}" if row.pairs else "",
            "dropped": tally(row.dropped),
            "batches": f"{row.share:.1%}",
            "epochs": "" if row.epochs is None else f"{row.epochs:.1f}",
        }
        for row in directions
    )


def _show_workers(plan: Plan) -> None:
    workers = list(enumerate(plan.workers))
    if len(workers) > _MAX_WORKERS:
        print(f"Of {len(workers):,} workers, these need the most and the least memory.")
        workers = _extremes(workers, lambda item: sum(item[1].memory.values()))
    show_table(
        {
            "worker": str(rank),
            "modules": _modules(worker.modules, plan.replicas),
            "parameters": f"{worker.parameters:,}",
            "memory": _bytes(sum(worker.memory.values())),
            "sent a step": _bytes(worker.traffic),
            "busy": f"{worker.busy:.0%}",
        }
        for rank, worker in workers
    )
    if plan.replicas:
        print("* has replicas on other workers.")
    print(
        "Memory is weights, gradients, optimiser state and activations, without the process's own."
    )


def show_data_report(report: DataReport) -> None:
    for corpus in report.corpora:
        _show_corpus(corpus)
    for entry in report.cleaning:
        _show_cleaning(entry)
    for warning in report.warnings:
        print(f"Warning: {warning}")
    if not report.warnings:
        print("No leak, swap, shift or fault in the text was found.")


def _show_corpus(corpus: CorpusReport) -> None:
    print(f"{corpus.role}: {corpus.path}, {corpus.rows:,} rows of {corpus.format}\n")
    if corpus.pairs:
        show_table(
            {
                "pair": "-".join(pair["languages"]),
                **{key: f"{pair[key]:,}" for key in ("read", "kept", "duplicates", "identical")},
                "dropped": tally(pair["dropped"]),
            }
            for pair in corpus.pairs
        )
        print()
    show_table(
        {
            "language": code,
            "lines": f"{side['lines']:,}",
            **{f"{key}\npieces": f"{count:,}" for key, count in side["pieces"].items()},
            "pieces\na word": f"{side['pieces_per_word']:.2f}",
            "spelled\nin bytes": f"{side['byte_pieces']:.2f}%",
            "vocabulary": side["vocabulary"],
        }
        for code, side in corpus.languages.items()
    )
    for sample in corpus.samples:
        print("".join(f"\n  {code}  {text[:200]}" for code, text in sample.items()))
    print()


def _show_cleaning(entry: Mapping[str, Any]) -> None:
    """Print what data.clean drops from one corpus in one language pair, with a few of the rows."""
    print(
        f"cleaning: {entry['path']}, {'-'.join(entry['languages'])}: of {entry['rows']:,} rows, "
        f"dropped {tally(entry['dropped']) or 'none'}"
    )
    for rule in entry["dropped"]:
        for sample in [one for one in entry["samples"] if one["rule"] == rule][:_MAX_SAMPLES]:
            texts = "".join(f"\n    {code}  {text[:200]}" for code, text in sample["text"].items())
            print(f"  {rule}, row {sample['row']:,}:{texts}")
    print()


def _extremes[T](items: Sequence[T], key: Callable[[T], float]) -> list[T]:
    """Return the few largest items, and then the few smallest."""
    ranked = sorted(items, key=key, reverse=True)
    return ranked[:_EXTREMES] + ranked[-_EXTREMES:]


def _modules(names: Sequence[str], replicas: Mapping[str, int]) -> str:
    """List a worker's modules or, if they are many, whose they are. A star marks replicas."""
    if len(names) > _MAX_MODULES:
        replicated = {name.rpartition("/")[2] for name in names if name in replicas}
        owners = sorted({name.rpartition("/")[2] for name in names})
        if len(owners) > 2 * _MAX_MODULES:
            count = sum(name in replicas for name in names)
            return f"{len(names):,} modules" + (f", {count:,}*" if count else "")
        return f"{len(names):,} modules of " + " ".join(o + "*" * (o in replicated) for o in owners)
    return " ".join(f"{name}*" if name in replicas else name for name in names) or "none"


def _bytes(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
