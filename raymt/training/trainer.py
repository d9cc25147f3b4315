"""The training loop: steps, reports, validation, checkpoints and the choice of the final weights.

Every worker runs it, and all take the same decisions. Only rank 0 writes events.
"""

import dataclasses
import math
import os
import re
import shutil
import threading
import time
from collections import deque
from contextlib import closing
from typing import Any, NamedTuple

import torch

from raymt.buckets import transfers
from raymt.errors import MEMORY_CURE, RaymtError, masked
from raymt.model.parameters import load_flat, save_tensors
from raymt.planning.plan import TrainPlan
from raymt.planning.schedule import learning_rate
from raymt.storage.events import EventLog
from raymt.storage.model_folder import module_path
from raymt.storage.run_folder import RunFolder
from raymt.training.checkpoints import Checkpoints, TrainState
from raymt.training.collectives import World
from raymt.training.metrics import Meter
from raymt.training.step import Step, StepResult
from raymt.training.synthetic import discard_if_damaged, synthesise
from raymt.training.validation import Scorer, Validator
from raymt.training.worker import Worker

_MAX_SKIPS = 5  # skipped updates in a row that end the run
_MIN_REPORTS = 50  # in a run; a slow one also reports every few seconds
_STAYS_PLAIN = (
    "This run began on the plain path, and resumes on it. To take the faster packed path, give "
    "cluster.pack_tokens a number, such as 8192."
)


def train(
    plan: TrainPlan,
    world: World,
    scorer: Scorer | None,
    stop: threading.Event,
    events: EventLog | None = None,
) -> None:
    """Train on this worker until the run ends. If `stop` is set on any rank, save and return."""
    try:
        trainer = Trainer(plan, world, scorer, events)
        with closing(trainer.worker):
            trainer.run(stop)
    except (MemoryError, RuntimeError) as error:
        exhausted = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if exhausted or re.search("can't allocate memory|out of memory|bad_alloc", str(error)):
            raise RaymtError(f"Worker {world.rank} ran out of memory. {MEMORY_CURE}") from None
        raise


class _LaunchedStep(NamedTuple):
    step: Step
    started: float  # by `time.perf_counter`
    bytes_sent: int


class Trainer:
    """Runs the training loop on one worker. `scorer` computes BLEU in validation."""

    def __init__(
        self,
        plan: TrainPlan,
        world: World,
        scorer: Scorer | None = None,
        events: EventLog | None = None,
    ) -> None:
        self.plan, self.settings, self.world = plan, plan.settings, world
        self.worker = Worker(plan, world)
        self.events = events or EventLog(plan.folder)
        self.checkpoints = Checkpoints(self.worker, self.events)
        self.validator = Validator(self.worker, scorer) if plan.valid else None
        self.meter = Meter(self.worker)
        self.state = TrainState()
        self._launched: deque[_LaunchedStep] = deque()  # whose results have not been read
        self._last_finished = 0.0

    def run(self, stop: threading.Event | None = None) -> None:
        """Train from the newest checkpoint until the last step, early stopping or `stop`."""
        self._start_or_resume()
        self.world.has_started = True
        state, settings, schedule = self.state, self.settings, self.plan.schedule
        phase = None
        while self._should_continue():
            if phase is not schedule.phase_at(state.step):
                phase = schedule.phase_at(state.step)
                self._enter_phase()
            self._launch_step(stop is not None and stop.is_set())
            step = state.step
            last = step == settings.steps
            validate = self.validator is not None and (last or step % settings.validate_every == 0)
            ending = last or schedule.phase_at(step) is not phase
            save = validate or ending or step % settings.checkpoint_every == 0
            report = save or step % max(1, settings.steps // _MIN_REPORTS) == 0
            is_stopping, is_overdue = self._finish_steps(wait=report)
            save |= is_stopping
            if report or is_stopping or is_overdue:
                self._report()
            if save:
                self._log("measured", directions=self.meter.directions())
                self._check_weights()
            if validate:
                self._validate()
            if save:
                self.checkpoints.save(state)
            if is_stopping:
                self.checkpoints.wait()
                self._log("stopped")
                return
        if self.validator and state.validated < state.step:  # train.steps was lowered to here
            self._validate()
            self.checkpoints.save(state)
        self.checkpoints.wait()
        self._write_final_modules()

    def _start_or_resume(self) -> None:
        """Load the newest checkpoint if there is one, and record how the run is set up."""
        resumed = self.checkpoints.resume()
        self.state = resumed or self.state
        packing, modules = self.worker.packing, self.worker.modules
        if resumed and self.plan.cluster.pack_tokens == "auto":  # it is chosen once for a run
            packing = self.worker.packing = dataclasses.replace(packing, tokens=resumed.pack_tokens)
        self.state.pack_tokens = packing.tokens
        held = sum(self.plan.sizes[name] for name in modules)
        share = {"modules": list(modules), "parameters": held}
        shares = self.world.gather(share | {"node": self.world.node, "process": os.getpid()})
        self._log(
            "started",
            steps=self.settings.steps,
            device=self.world.device.type,
            optimiser=self.worker.optimiser.name,
            path=packing.path.name,
            pack_tokens=packing.tokens,
            cuda_graphs=packing.uses_graphs,
            workers=shares,
        )
        stays_plain = _STAYS_PLAIN if packing.packed and not packing.tokens else None
        warnings = self.worker.optimiser_warning, packing.warning, self.worker.updater_warning
        for message in filter(None, [*warnings, stays_plain]):
            self._warn(message)
        if resumed:
            self._log("resumed")

    def _should_continue(self) -> bool:
        """Return whether there is another step to train.

        Early stopping ends the run, or jumps to the pivot phase if that is still to come.
        """
        state, last = self.state, self.plan.schedule.phases[-1]
        if state.step < self.settings.steps and 0 < self.settings.patience <= state.since_best:
            self._log("early_stop")
            if last.name != "pivot" or state.step > last.start:
                return False
            state.step = last.start
        return state.step < self.settings.steps

    def _enter_phase(self) -> None:
        """Generate the synthetic data of the phase that the next step belongs to, if it has any."""
        phase = self.plan.schedule.phase_at(self.state.step)
        if phase.name == "pivot" and self.state.step == phase.start:
            # The final model has to be one that has trained on the pivot's synthetic data.
            self.state.best, self.state.since_best = [], 0
        if phase.syntheses:
            self.checkpoints.wait()  # since its end prunes synthetic data
            self._log("phase", name=phase.name)
            if self.world.rank == 0 and (warning := discard_if_damaged(self.plan.folder, phase)):
                self._warn(warning)
            started = time.perf_counter()
            pairs = synthesise(self.worker, phase)
            seconds = time.perf_counter() - started
            self.state.seconds += seconds
            if pairs is not None:
                self._log("made", name=phase.name, pairs=pairs, seconds=round(seconds, 1))

    def _launch_step(self, stop: bool) -> None:
        started, sent = time.perf_counter(), self.world.bytes_sent
        step = Step(self.worker, self.state.step)
        step.launch(stop, report=self.world.rank == 0 and self.meter.overdue())
        self._launched.append(_LaunchedStep(step, started, self.world.bytes_sent - sent))
        self.state.step += 1

    def _finish_steps(self, wait: bool) -> tuple[bool, bool]:
        """Count the launched steps, and return whether any worker asked to stop, and to report.

        A GPU's newest step is left running, so that the next is queued behind it, unless `wait` is
        set or there is such a request.
        """
        stop = report = False
        while len(self._launched) > (0 if wait or stop or report or not self.worker.updater else 1):
            result = self._finish_step(self._launched.popleft())
            stop, report = stop or result.stop, report or result.report
        return stop, report

    def _finish_step(self, launched: _LaunchedStep) -> StepResult:
        """Wait for a step and count it. Raise an error if too many in a row were not finite."""
        step, result = launched.step, launched.step.wait()
        started, self._last_finished = (
            max(launched.started, self._last_finished),
            time.perf_counter(),
        )
        seconds = self._last_finished - started
        self.state.seconds += seconds
        self.state.target_tokens += self.meter.add(result, step.usage, seconds, launched.bytes_sent)
        self.state.skips = 0 if result.updated else self.state.skips + 1
        if self.state.skips:
            self._warn(f"{_not_finite(result)}, so step {step.number + 1} is skipped.")
        if self.state.skips >= _MAX_SKIPS:
            self.checkpoints.wait()
            raise _diverged(result, f"{_MAX_SKIPS} steps in a row")
        return result

    def _check_weights(self) -> None:
        """Raise an error if the last update made the model diverge, so that it is not saved.

        No loss has been computed with the newest weights yet, so the step of that update is run
        again, without updating. An update of an earlier phase was checked when that phase ended.
        """
        updated = self.state.step - self.state.skips - 1
        unchecked = updated >= self.plan.schedule.phase_at(self.state.step - 1).start
        if unchecked and not (result := Step(self.worker, updated).rehearse()).updated:
            self.checkpoints.wait()
            raise _diverged(result, f"under the weights of step {updated + 1}, which are not saved")

    def _report(self) -> None:
        if warning := self.worker.fall_back_if_capture_failed():
            self._warn(warning)
        self._log(
            "step",
            **self.meter.report(),
            learning_rate=learning_rate(self.settings, self.state.step - 1, self.plan.rewarm),
            target_tokens=self.state.target_tokens,
        )

    def _validate(self) -> None:
        """Validate, and update the list of best checkpoints and the count for early stopping."""
        assert self.validator
        state, started = self.state, time.perf_counter()
        result = self.validator.run()
        improved = math.isfinite(result.loss) and all(result.loss < loss for loss, _ in state.best)
        state.validated = state.step
        state.since_best = 0 if improved else state.since_best + 1
        if math.isfinite(result.loss):
            ranked = sorted([*state.best, (result.loss, state.step)])
            state.best = ranked[: self.settings.average]
        seconds = round(time.perf_counter() - started, 1)
        self._log("validated", loss=result.loss, best=improved, **result.details, seconds=seconds)

    def _load_best_weights(self) -> tuple[list[int], float | None, bool]:
        """Give the modules the weights that validate best, or else leave them the last step's.

        The candidates are the best checkpoint, the average of the best few and, if a finished run
        was extended, its earlier model. Return the steps that the winner comes from, its validation
        loss, and whether it is the earlier model.
        """
        whole = [entry for entry in self.state.best if self.checkpoints.is_whole(entry[1])]
        best = whole[: self.settings.average]  # train.average may have been lowered on resuming
        if not best or not self.validator:
            return [self.state.step], None, False
        loss, steps = best[0][0], [best[0][1]]
        if len(best) > 1:
            several = sorted(step for _, step in best)
            self.checkpoints.load_weights(several)
            if (averaged := self.validator.run(translate=False).loss) < loss:
                loss, steps = averaged, several
        if (earlier := self.plan.earlier) and self.state.step >= earlier.beaten_from:
            held = [name for name in earlier.modules if name in self.worker.modules]
            for name, module in self.worker.one_by_one(held):
                module.set_weights(load_flat(transfers.fetch(earlier.modules[name]), module.layout))
            if (earlier_loss := self.validator.run(translate=False).loss) < loss:
                return earlier.steps, earlier_loss, True
        self.checkpoints.load_weights(steps)
        return steps, loss, False

    def _write_final_modules(self) -> None:
        """Write the best weights to the folder from which the driver publishes the model."""
        steps, loss, kept = self._load_best_weights()
        folder = RunFolder(self.plan.folder).next_model
        if self.world.rank == 0:
            shutil.rmtree(folder, ignore_errors=True)
            transfers.remove_folder(folder, guard=self.plan.check_lease)
        self.world.barrier()
        for name, module in self.worker.one_by_one(self.worker.modules_to_save()):
            save_tensors(module_path(folder, name), module.tensors)
            transfers.send(module_path(folder, name))
        self.world.barrier()
        tokens, seconds = self.state.target_tokens, round(self.state.seconds, 1)
        work = {"target_tokens": tokens, "training_seconds": seconds}
        self._log("chosen", steps=steps, loss=loss, earlier_model=kept, **work)

    def _warn(self, message: str) -> None:
        self._log("warning", message=masked(message))

    def _log(self, event: str, **fields: Any) -> None:
        if self.world.rank == 0:
            self.events.write(event, step=self.state.step, **fields)


def _not_finite(result: StepResult) -> str:
    """Return the start of a message that names the tasks whose loss was not finite."""
    tasks = [task for task, loss, _ in result.losses if not math.isfinite(loss)]
    names = dict.fromkeys(task.name for task in tasks or [t for t, _, _ in result.losses])
    return f"The loss or gradient of {', '.join(names)} is not finite"


def _diverged(result: StepResult, how: str) -> RaymtError:
    return RaymtError(
        f"{_not_finite(result)}, {how}. Train into a new output folder with a lower "
        "train.learning_rate or a longer train.warmup."
    )
