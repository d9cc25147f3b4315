"""Turn a run's events into MLflow parameters, metrics, tags and artifacts.

Settings are taken only from the `configured` event, in which values from the environment are
unresolved. The run's own config.yaml and run.json must never be sent.
"""

import html
import threading
import uuid
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from mlflow import MlflowClient
from mlflow.entities import Metric, Param
from mlflow.exceptions import MlflowException

from raymt.config.addresses import Address, is_address
from raymt.config.trees import path_parts, unflatten
from raymt.errors import masked, without_secrets
from raymt.evaluation.evaluator import Row, mean_bleu
from raymt.evaluation.faults import FAULTS
from raymt.evaluation.pictures import curves, draw_stacked_bars, heat_map
from raymt.files import file_hash, write_json
from raymt.languages import direction_name, row_name
from raymt.storage.events import Event, EventLog
from raymt.storage.history import card_files
from raymt.storage.run_folder import RunFolder
from raymt.tracking.costs import compute_mean_speeds, compute_peak_memory
from raymt.tracking.session import escaped

_KINDS = {"train": "joint", "add-language": "incremental", "finetune": "fine-tuning"}
_ENDINGS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_PARAMETER = 6000  # characters; MLflow's limit
# MLflow sorts charts by name, so the main metrics are repeated under names that come first.
_HEADLINE_METRICS = {
    "train/loss": "average/train_loss",
    "valid/loss": "average/valid_loss",
    "valid/bleu": "average/valid_bleu",
}
# The title of each panel of curves.png, and the event and the field that it shows.
_CURVE_PANELS = {
    "Training loss": ("step", "losses"),
    "Validation loss": ("validated", "losses"),
    "Validation BLEU (greedy)": ("validated", "bleu"),
}
_MAX_MEMORY_BARS = 60  # with more directions, memory.png is a heat map


class MlflowStore:
    """One MLflow experiment, which is created if need be, and look-ups of runs."""

    def __init__(self, uri: str, experiment: str, artifacts: Path | None) -> None:
        self.client, self.address = MlflowClient(escaped(uri)), without_secrets(uri)
        found = self.client.get_experiment_by_name(experiment)
        location = artifacts.as_uri() if artifacts else None
        self.experiment = (
            found.experiment_id if found else self.client.create_experiment(experiment, location)
        )

    def run_with(self, key: str, name: str, tags: dict[str, str], start_time: float) -> str:
        """Return the id of the run whose tag `raymt.key` is `key`, and create it if need be.

        `start_time` is in seconds since the epoch. After an outage it is long past.
        """
        found = self.client.search_runs([self.experiment], f"tags.`raymt.key` = '{key}'")
        tags = tags | {"raymt.key": key}
        start_ms = int(start_time * 1000)
        run = found[0] if found else self.client.create_run(self.experiment, start_ms, tags, name)
        return str(run.info.run_id)

    def find(self, key: str, value: str) -> str | None:
        """Return the id of a run, in any experiment, whose field `key` has this value."""
        experiments = [experiment.experiment_id for experiment in self.client.search_experiments()]
        runs = self.client.search_runs(experiments, f"{key} = '{value}'", max_results=1)
        return str(runs[0].info.run_id) if runs else None

    def version_of(self, model: str) -> str | None:
        """Return the address of the first registered version of the model with this id."""
        with suppress(MlflowException):  # a store may have no registry, or keep the user out of it
            if found := self.client.search_model_versions(f"tags.model = '{model}'"):
                first = min(found, key=lambda version: version.creation_timestamp)
                return str(Address(first.name, str(first.version)))
        return None


class MlflowRecorder:
    """Copies one run folder's events to its MLflow run.

    `tracking.json` counts the events that were copied, so a later command goes on from there.
    """

    def __init__(self, store: MlflowStore, run: Path) -> None:
        self._store, self._client = store, store.client
        self._folder, self._events = run, EventLog(run)
        self._state_file = RunFolder(run).tracking
        self._state: dict[str, Any] = {}  # the content of tracking.json, once the run is open
        self._offset = self._seen = 0  # bytes and events that have been read
        self._configuration: Event = {}  # the latest `configured` event
        self._measurements: dict[int, Event] = {}  # the `measured` events, by step
        # The points of curves.png, by panel, direction and step.
        self._curves: dict[str, defaultdict[str, dict[int, float]]] = {
            title: defaultdict(dict) for title in _CURVE_PANELS
        }

    @property
    def _id(self) -> str:
        return str(self._state["run_id"])

    def catch_up(self, abandoned: threading.Event) -> None:
        """Copy the events that MLflow lacks, and stop early once `abandoned` is set."""
        events, offset = self._events.read(self._offset)
        plot_events = [event for event in events if event["event"] in ("validated", *_ENDINGS)]
        for number, event in enumerate(events, self._seen + 1):
            if abandoned.is_set():
                return
            if event["event"] == "configured":
                self._configuration = event
            if not self._state:
                self._state = self._open_run(start_time=event["time"])
            if event["event"] == "measured":
                self._measurements[event["step"]] = event
            self._add_curve_points(event)
            if number > self._state["events"]:
                if plot_events and event is plot_events[-1]:  # earlier ones would be overwritten
                    self._draw_curves()
                self._record(event)
                self._state["events"] = number
                write_json(self._state_file, self._state)
        self._offset, self._seen = offset, self._seen + len(events)
        if self._state and not abandoned.is_set():
            self._log_model_card()

    def _log_model_card(self) -> None:
        """Log the generated card whenever it changes. An older run gets one with no new event."""
        model_directory = RunFolder(self._folder).model
        for name in card_files(model_directory):
            card = model_directory / name
            if card.suffix == ".md" and (digest := file_hash(card)) != self._state.get("card"):
                self._client.log_text(self._id, card.read_text(encoding="utf-8"), "model_card.md")
                self._state["card"] = digest
                write_json(self._state_file, self._state)

    def _open_run(self, start_time: float) -> dict[str, Any]:
        """Find this folder's MLflow run, or else create one, and return the tracking state."""
        where = {"uri": self._store.address, "experiment_id": self._store.experiment}
        state = RunFolder(self._folder).tracking_state()
        known = where.items() <= state.items() and "run_id" in state
        if not known or not self._store.find("attributes.run_id", state["run_id"]):
            # The key is stored first, so a run whose creation went unanswered is found again.
            key = state.get("key") or uuid.uuid4().hex
            write_json(self._state_file, {"key": key})
            run_id = self._store.run_with(key, self._run_name(), {}, start_time)
            state = where | {"key": key, "run_id": run_id, "events": 0, "steps": {}}
            write_json(self._state_file, state)
        return state

    def _run_name(self) -> str:
        """Return the run folder's name, left unresolved if it comes from the environment."""
        output = str(self._configuration.get("settings", {}).get("output", ""))
        name = path_parts(output.rstrip("/"))[-1]
        return name if "oc.env" in name else masked(self._folder.name)

    def _record(self, event: Event) -> None:
        name = event["event"]
        loggers = {"step": self._stepped, "validated": self._validated, "measured": self._measured}
        if name == "configured":
            self._configured(event)
        elif name == "evaluated":
            self._evaluated(event)
        elif name in _ENDINGS:
            self._ended(event)
        # Steps after the last checkpoint are trained again on resuming, but logged only once.
        elif name in loggers and event["step"] > self._state["steps"].get(name, 0):
            loggers[name](event)
            self._state["steps"][name] = event["step"]

    def _configured(self, event: Event) -> None:
        """Log the settings. Parameters cannot change, so one changed on resuming becomes a tag."""
        self._client.update_run(self._id, status="RUNNING")
        logged = self._client.get_run(self._id).data.params
        values = {key: str(value)[:_LONGEST_PARAMETER] for key, value in event["settings"].items()}
        new = [Param(key, value) for key, value in values.items() if key not in logged]
        self._client.log_batch(self._id, params=new)
        tags = {f"changed.{k}": v for k, v in values.items() if logged.get(k, v) != v}
        tags |= {"kind": _KINDS[event["action"]], **self._base_tags(event["base"], values["base"])}
        tags["architecture"] = values["model.architecture"]
        for key, value in tags.items():
            self._client.set_tag(self._id, key, value)
        # Not the run's own config.yaml, which has the environment's values.
        config = yaml.safe_dump(unflatten(event["settings"]), sort_keys=False, allow_unicode=True)
        self._client.log_text(self._id, config, "config.yaml")
        if event.get("cleaning"):
            self._cleaned(event)

    def _cleaned(self, event: Event) -> None:
        """Log how many rows each rule of data.clean drops, and the report with its samples."""
        dropped: Counter[str] = Counter()
        for entry in event["cleaning"]:
            dropped.update(entry["dropped"])
        values = {f"cleaning/dropped/{rule}": count for rule, count in dropped.items()}
        values["cleaning/rows"] = sum(entry["rows"] for entry in event["cleaning"])
        self._log(self._id, values, event | {"step": 0})
        self._client.log_dict(self._id, {"cleaning": event["cleaning"]}, "cleaning.json")

    def _stepped(self, event: Event) -> None:
        values = {f"train/loss/{name}": loss for name, loss in event["losses"].items()}
        values |= {"train/loss": event["loss"], "train/learning_rate": event["learning_rate"]}
        self._log(self._id, values, event)
        values = {f"memory/worker_{i}_mb": n / 1e6 for i, n in enumerate(event["peak_memory"])}
        values |= {
            "speed/target_tokens_per_second": event["tokens_per_second"],
            "speed/traffic_mb_per_step": event["bytes_per_step"] / 1e6,
            "speed/share_of_matrix_rate": event.get("matrix_rate_share"),  # since format 2
        }
        waiting = enumerate(event.get("waiting_share", ()))
        values |= {f"speed/waiting_share/worker_{i}": share for i, share in waiting}
        self._log_system_metrics(values, event)

    def _measured(self, event: Event) -> None:
        values = {}
        for row in event["directions"]:
            name, memory = row_name(row), row["memory"] | {"peak": sum(row["memory"].values())}
            values[f"speed/target_tokens_per_second/{name}"] = row["tokens_per_second"]
            values |= {f"memory/{kind}_mb/{name}": size / 1e6 for kind, size in memory.items()}
        self._log_system_metrics(values, event)

    def _log_system_metrics(self, values: Mapping[str, float | None], event: Event) -> None:
        """Log metrics under `system/`, which MLflow shows apart from the model's."""
        self._log(self._id, {f"system/{key}": value for key, value in values.items()}, event)

    def _add_curve_points(self, event: Event) -> None:
        for title, (event_name, field) in _CURVE_PANELS.items():
            if event["event"] == event_name:
                for direction, value in event[field].items():
                    if value is not None:
                        self._curves[title][direction].setdefault(event["step"], value)

    def _draw_curves(self) -> None:
        """Log one figure with the losses and the BLEU of every direction."""
        panels = {
            title: {direction: sorted(lines[direction].items()) for direction in sorted(lines)}
            for title, lines in self._curves.items()
        }
        if any(panels.values()):
            self._client.log_figure(self._id, curves(panels, "step"), "curves.png")

    def _draw_costs(self) -> None:
        """Log each direction's speed and memory over the whole run."""
        languages, events = self._configuration["languages"], self._measurements.values()
        figure = heat_map(
            compute_mean_speeds(events), languages, "Target tokens a second", digits=0
        )
        self._client.log_figure(self._id, figure, "speed.png")
        memory, title = compute_peak_memory(events), "Peak memory, MB"
        if len(memory) <= _MAX_MEMORY_BARS:
            bars = {direction_name(direction): memory[direction] for direction in sorted(memory)}
            figure = draw_stacked_bars(bars, title)
        else:
            totals = {direction: sum(sizes.values()) for direction, sizes in memory.items()}
            figure = heat_map(totals, languages, title, digits=0)
        self._client.log_figure(self._id, figure, "memory.png")

    def _validated(self, event: Event) -> None:
        values = {"valid/loss": event["loss"], "valid/bleu": event["mean_bleu"]}
        values |= {f"valid/loss/{name}": loss for name, loss in event["losses"].items()}
        values |= {f"valid/bleu/{name}": bleu for name, bleu in event["bleu"].items()}
        self._log(self._id, values, event)
        self._client.log_text(
            self._id, _samples_page(event), f"samples/step-{event['step']:06}.html"
        )
        rows = [
            {**row, "bleu": event["bleu"][name]}
            for row in self._configuration["valid"]
            if (name := row_name(row)) in event["bleu"]
        ]
        self._draw_bleu(
            self._id, rows, f"Validation BLEU (greedy), step {event['step']}", "bleu_valid.png"
        )

    def _evaluated(self, event: Event) -> None:
        """Log the final scores. Zero-shot ones also get a nested run of their own."""
        rows, split = event["directions"], event["split"]
        self._scores(self._id, rows, event)
        before = {f"before/bleu/{row_name(row)}": row["bleu"] for row in event["before"]}
        self._log(self._id, before, event)
        if zero_shot := [row for row in rows if row["kind"] == "zero-shot"]:
            tags = {"kind": "zero-shot", "mlflow.parentRunId": self._id}
            tags |= {"base_model": event["model"], "base_run": self._id}
            child_name = f"{self._run_name()} zero-shot"
            child_id = self._store.run_with(f"{self._id}-0", child_name, tags, event["time"])
            self._scores(child_id, zero_shot, event)
            keys = (*FAULTS, "pivot_bleu")
            extras = {
                f"{split}/{key}/{row_name(row)}": row[key]
                for row in zero_shot
                for key in keys
                if key in row  # an older run's has fewer
            }
            self._log(child_id, extras, event)
            self._client.set_terminated(child_id, end_time=int(event["time"] * 1000))

    def _scores(self, run_id: str, rows: list[Row], event: Event) -> None:
        split = event["split"]
        values = {f"{split}/bleu/mean_{kind}": mean for kind, mean in mean_bleu(rows).items()}
        values |= {
            f"{split}/{key}/{row_name(row)}": row[key] for row in rows for key in ("bleu", "chrf")
        }
        self._log(run_id, values, event)
        self._client.log_dict(run_id, {"directions": rows}, "scores.json")
        self._draw_bleu(run_id, rows, f"BLEU ({split.replace('_', ' ')})", f"bleu_{split}.png")

    def _ended(self, event: Event) -> None:
        if any(measured["directions"] for measured in self._measurements.values()):
            self._draw_costs()
        if event["event"] == "finished":
            self._client.set_tag(self._id, "model", event["model"])
            if table := event["language_distances"]:
                cells = {(a, b): value for a, row in table.items() for b, value in row.items()}
                title = "Cosine distance of language embeddings"
                figure = heat_map(cells, list(table), title, digits=2, axes=("", ""))
                self._client.log_figure(self._id, figure, "language_distances.png")
        self._client.set_terminated(self._id, _ENDINGS[event["event"]], int(event["time"] * 1000))

    def _base_tags(self, base: str | None, setting: str) -> dict[str, str]:
        """Return tags with the base model's id and, if this store has them, its run and version."""
        if base is None:
            return {}
        base_run = self._store.find("tags.model", base)
        version = setting if is_address(setting) else self._store.version_of(base)
        tags = {"base_model": base, "base_run": base_run, "base_version": version}
        return {key: value for key, value in tags.items() if value}

    def _draw_bleu(self, run_id: str, rows: list[Row], title: str, file: str) -> None:
        cells = {(row["source"], row["target"]): row["bleu"] for row in rows}
        starred = [(row["source"], row["target"]) for row in rows if row["kind"] == "zero-shot"]
        figure = heat_map(cells, self._configuration["languages"], title, starred=starred)
        self._client.log_figure(run_id, figure, file)

    def _log(self, run_id: str, values: Mapping[str, float | None], event: Event) -> None:
        moment = int(event["time"] * 1000)
        headlines = {alias: values.get(key) for key, alias in _HEADLINE_METRICS.items()}
        metrics = [
            Metric(key, value, moment, event["step"])
            for key, value in {**values, **headlines}.items()
            if value is not None
        ]
        self._client.log_batch(run_id, metrics=metrics)


def _samples_page(event: Event) -> str:
    """Return an HTML table of a validation's sample translations."""
    rows = ""
    for direction, samples in event["samples"].items():
        for texts in samples:
            cells = (f"<td dir=auto>{html.escape(text)}</td>" for text in (direction, *texts))
            rows += f"<tr>{''.join(cells)}</tr>"
    return (
        "<!doctype html><meta charset=utf-8><style>body{font:14px sans-serif;background:#fff}"
        "td,th{padding:4px 10px;text-align:left;border-bottom:1px solid #ddd}</style>"
        f"<h3>Step {event['step']}</h3><table><tr><th>Direction<th>Source<th>Reference"
        f"<th>Machine translation</tr>{rows}</table>"
    )
