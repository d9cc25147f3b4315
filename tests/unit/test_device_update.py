"""The update on the device, in Triton's interpreter, against the update from the host."""

import threading
from pathlib import Path
from unittest import mock

import pytest
import ranks
import torch
import toy
from torch.utils._python_dispatch import TorchDispatchMode
from triton_process import needs_triton, run_in_process

from raymt.config.schema import TrainSettings
from raymt.errors import RaymtError
from raymt.training import fast_path
from raymt.training.optimisers import DeepSpeedAdamW, Muon, TorchAdamW
from raymt.training.step import Step
from raymt.training.trainer import Trainer

pytestmark = needs_triton

CPU = torch.device("cpu")


def create_trainer(corpus, output, on_device, **changes):
    from benchmarks.stand_in import RerunPool
    from raymt.training.device_update import DeviceUpdater

    trainer = Trainer(toy.plan_of(toy.brief(Path(corpus), output, **changes)), ranks.alone())
    worker = trainer.worker
    if on_device:
        arguments = worker.optimiser, worker.plan.settings, CPU, RerunPool
        worker.updater = DeviceUpdater(worker.modules, *arguments)
    return trainer


def get_contents(trainer):
    modules = trainer.worker.modules
    return {name: (module.flat.clone(), module.state()) for name, module in modules.items()}


def compare_runs(corpus, output, changes):
    from raymt.training import device_update

    device_update.GROUP_VALUES = 20_000  # two encoders together, and decoders singly
    expected = create_trainer(corpus, f"{output}/host", False, **changes)
    expected.run()
    stop = threading.Event()
    stop.set()
    create_trainer(corpus, f"{output}/device", True, **changes).run(stop)
    (actual := create_trainer(corpus, f"{output}/device", True, **changes)).run()
    assert [event["step"] for event in toy.events(actual.plan.folder, "resumed")] == [1]
    torch.testing.assert_close(get_contents(actual), get_contents(expected), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"train": {"steps": 3, "learning_rate": 1e-4, "weight_decay": 10}},
        pytest.param(
            {
                "model": {"recipe": "papers"},
                "train": {
                    "schedule": "sequential",
                    "amsgrad": True,
                    "clip": 0,
                    "learning_rate": 1e-4,
                },
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=["muon", "amsgrad"],
)
def test_a_run_ends_as_with_updates_from_the_host(corpus, tmp_path, changes):
    run_in_process(compare_runs, str(corpus), str(tmp_path), changes, interpret=True)


class HostReads(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, arguments, options=None):
        self.count += function is torch.ops.aten._local_scalar_dense.default
        return function(*arguments, **options or {})


def skip_and_overlap(corpus, output):
    changes = {"languages": ["en", "de"], "train": {"steps": 1000, "checkpoint_every": 1000}}
    trainer = create_trainer(corpus, output, True, **changes)
    worker, calls = trainer.worker, []
    with (
        HostReads() as reads,
        mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError),
    ):
        Step(worker, 0).launch()
    assert reads.count == 0

    worker.modules["decoder/de"].flat[0] = torch.nan
    before = torch.utils._pytree.tree_map(torch.clone, get_contents(trainer))
    launch, wait = Step.launch, Step.wait
    with (
        mock.patch.object(Step, "launch", lambda s, *a, **k: calls.append(1) or launch(s, *a, **k)),
        mock.patch.object(Step, "wait", lambda step: calls.append(-1) or wait(step)),
        mock.patch.object(trainer.meter, "overdue", lambda: False),
        pytest.raises(RaymtError, match="not finite, 5 steps in a row"),
    ):
        trainer.run()
    assert calls == [1, *[1, -1] * 5]  # each step is launched before the last one's result is read
    torch.testing.assert_close(get_contents(trainer), before, rtol=0, atol=0, equal_nan=True)
    skipped = [event["message"].split()[-3] for event in toy.events(output, "warning")]
    assert skipped == list("12345")


def test_the_host_runs_a_step_ahead_and_a_skipped_step_changes_nothing(corpus, tmp_path):
    run_in_process(skip_and_overlap, str(corpus), str(tmp_path), interpret=True)


def check_optimisers(kernel):
    from raymt.training import device_update

    settings = TrainSettings(weight_decay=0.1)
    adam = TorchAdamW(settings) if kernel == "torch" else DeepSpeedAdamW(settings, CPU, False)
    # DeepSpeed's epsilon is larger in the first updates.
    device_update._TOLERANCE = 1e-4 if kernel == "torch" else 2e-3
    for optimiser in (adam, Muon(settings, adam, CPU)):
        assert device_update.compare_updates(optimiser, settings, CPU, None) is None
    device_update.MUON_MOMENTUM = 0.0
    device_update._TOLERANCE = 0.1
    assert "is off by" in device_update.compare_updates(optimiser, settings, CPU, None)


@pytest.mark.parametrize("kernel", ["torch", pytest.param("deepspeed", marks=pytest.mark.slow)])
def test_the_startup_check_passes_and_finds_a_wrong_momentum(kernel):
    run_in_process(check_optimisers, kernel, interpret=True)


def train_without_kernels(corpus, output):
    """They cannot run, since the interpreter is off and the tensors are not on a GPU."""
    with mock.patch.object(fast_path, "has_gpu_kernels", lambda _: True):
        trainer = create_trainer(corpus, output, False, model={"backbone": "lstm"})
    trainer.run()
    assert trainer.worker.updater is None
    (warning,) = toy.events(output, "warning")
    assert "All workers update one module at a time from the host" in warning["message"]


def test_a_worker_whose_kernels_do_not_run_updates_from_the_host(corpus, tmp_path):
    run_in_process(train_without_kernels, str(corpus), str(tmp_path))
