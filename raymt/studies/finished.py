"""Read what a report needs from a finished run: its model, test text, costs and curves."""

from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from raymt.data.held_out import HeldOut
from raymt.errors import RaymtError
from raymt.evaluation.evaluator import Evaluator, held_out_readers
from raymt.storage.events import Event, EventLog
from raymt.storage.model_folder import StoredModel
from raymt.storage.run_folder import RunFolder, read_run

Curve = list[tuple[int, float]]  # (target tokens trained on, value)


class FinishedRun:
    """A run folder that has its final model."""

    def __init__(self, folder: Path) -> None:
        record = read_run(folder)
        self.folder, self.model = folder, StoredModel(folder).in_domain(record.config.train.domain)
        self.config, self._base = record.config, record.base_folder
        self._events = EventLog(folder).read()[0]

    @cached_property
    def text(self) -> HeldOut:
        """The run's test text, or else its validation text."""
        return HeldOut.of(held_out_readers(self.model))

    @cached_property
    def evaluation(self) -> Evaluator:
        device = self.config.cluster.scoring_device
        return Evaluator(self.model, self.text, device=device, cache=self.config.cache)

    def summary(self) -> dict[str, Any]:
        """Return the run's row in the report: its size, training cost and validation BLEU."""
        manifest, size = self.model.manifest, self.model.architecture.size
        old = StoredModel(self._base).manifest.modules if self._base else {}
        changed = [name for name, digest in manifest.modules.items() if old.get(name) != digest]
        if not self._all("chosen"):
            raise RaymtError(
                f"{RunFolder(self.folder).events} has lost the run's record. Restore it, or delete "
                "the run's folder to train it anew."
            )
        chosen, started = self._all("chosen")[-1], self._all("started")[-1]
        return {
            "name": self.folder.name,
            "folder": str(self.folder),
            "model": manifest.id,
            "action": manifest.lineage[-1].action,
            "architecture": manifest.model.architecture,
            "backbone": manifest.model.backbone,
            "parameters": sum(map(size, manifest.modules)),
            "trained_parameters": sum(map(size, changed)),
            "steps": chosen["step"],
            "target_tokens": chosen["target_tokens"],
            "training_seconds": chosen["training_seconds"],
            "peak_memory": max(max(event["peak_memory"]) for event in self._all("step")),
            "worker_parameters": max(worker["parameters"] for worker in started["workers"]),
            "traffic": round(fmean(event["bytes_per_step"] for event in self._all("step"))),
            "workers": len(started["workers"]),
            "device": started["device"],
            "valid_bleu": next((e["mean_bleu"] for e in self._all("validated")[::-1]), None),
        }

    def curves(self) -> dict[str, Curve]:
        """Return the learning curves. Steps that were trained again after a restart count once."""
        steps = {event["step"]: event for event in self._all("step")}
        validated = {event["step"]: event for event in self._all("validated")}

        def curve(events: dict[int, Event], key: str) -> Curve:
            known = [n for n in sorted(events) if n in steps and events[n][key] is not None]
            return [(steps[n]["target_tokens"], events[n][key]) for n in known]

        return {
            "training_loss": curve(steps, "loss"),
            "valid_loss": curve(validated, "loss"),
            "valid_bleu": curve(validated, "mean_bleu"),
        }

    def _all(self, name: str) -> list[Event]:
        return [event for event in self._events if event["event"] == name]
