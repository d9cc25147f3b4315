"""Offloading, the optimiser interface, and the choice of optimiser kernels."""

import mmap
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import ranks
import torch
import toy
from filelock import FileLock

import raymt
from raymt import RaymtError
from raymt.config.schema import TrainSettings
from raymt.model.parameters import ParameterSpec, size_of, unflatten
from raymt.training import optimisers
from raymt.training.deepspeed_kernels import build_folder
from raymt.training.metrics import module_memory
from raymt.training.module import Module
from raymt.training.offload import DiskStore, HostStore, OffloadedModule
from raymt.training.optimisers import BaseOptimiser, DeepSpeedAdamW, TorchAdamW, choose_optimiser
from raymt.training.step import Step
from raymt.training.trainer import Trainer
from raymt.training.worker import Worker

CPU = torch.device("cpu")
FIVE = list(toy.WORDS)


def settings(corpus, output, architecture="modular", **changes):
    """With validation, an average of checkpoints and scoring."""
    train = {"steps": 9, "validate_every": 3, "valid_lines": 3, "valid_directions": 3, "warmup": 2}
    common = {
        "train": train,
        "model": {"architecture": architecture, "dropout": 0.1},
        "decode": {"beam": 1},
    }
    return toy.config(corpus, output, **toy.overlay(common, changes))


@pytest.mark.parametrize(
    ("architecture", "train"),
    [
        ("modular", {"schedule": "sequential", "amsgrad": True}),
        ("modular", {"directions": toy.ENGLISH_CENTRED, "bridge": "pivot", "alignment": 1}),
        ("cpg", {"schedule": "sequential"}),
    ],
)
def test_offloading_changes_no_bit_even_across_a_resume(corpus, tmp_path, architecture, train):
    expected = raymt.train(settings(corpus, tmp_path / "none", architecture, train=train))
    tree = settings(
        corpus, tmp_path / "run", architecture, train=train, cluster={"offload": "host"}
    )
    toy.interrupt(tree, after=4)
    run = raymt.train(tree, ["cluster.offload=disk", f"cluster.scratch={tmp_path / 'scratch'}"])
    assert toy.modules_of(run) == toy.modules_of(expected)
    assert os.listdir(tmp_path / "scratch") == []


def test_replicas_can_be_offloaded(corpus, tmp_path):
    def weights(offload):
        tree = toy.brief(
            corpus,
            tmp_path / offload,
            model={"architecture": "shared"},
            cluster={"offload": offload},
        )
        return ranks.on_ranks(2, ranks.train, toy.plan_of(tree))

    np.testing.assert_equal(weights("disk"), weights("none"))


@pytest.mark.parametrize("schedule", ["sequential", "rounds"])
def test_a_whole_run_holds_one_steps_modules_at_most(corpus, tmp_path, monkeypatch, schedule):
    """Counted in the vectors that are alive, through starting, training, validating and saving."""
    import weakref

    alive, peaks, get, put = weakref.WeakValueDictionary(), [], DiskStore.get, DiskStore.put

    def seen(vector):
        alive[id(vector)] = vector.untyped_storage()
        peaks.append(len(set(map(id, alive.values()))))
        return vector

    monkeypatch.setattr(DiskStore, "get", lambda *arguments: seen(get(*arguments)))
    monkeypatch.setattr(DiskStore, "put", lambda store, key, vector: put(store, key, seen(vector)))
    train = {"schedule": schedule, "valid_directions": 20}
    model = {"architecture": "modular" if schedule == "sequential" else "pairwise"}
    raymt.train(
        settings(
            corpus, tmp_path, languages=FIVE, train=train, model=model, cluster={"offload": "disk"}
        )
    )
    in_a_step, moments = 4 * (1 if schedule == "sequential" else len(FIVE)), 3  # with Muon's
    assert in_a_step <= max(peaks) <= in_a_step + moments


def test_the_next_steps_modules_are_prefetched(corpus, tmp_path, monkeypatch):
    tree = toy.brief(
        corpus, tmp_path, train={"schedule": "sequential"}, cluster={"offload": "disk"}
    )
    worker, fetched = Worker(toy.plan_of(tree), ranks.alone()), []
    monkeypatch.setattr(OffloadedModule, "prefetch", lambda module, _: fetched.append(module))
    Step(worker, 0).run()
    assert {
        name for name, module in worker.modules.items() if module in fetched
    } == worker.architecture.modules(("de", "fr"))


def test_the_plan_counts_offloading(corpus, tmp_path):
    def memory(languages):
        tree = toy.brief(
            corpus,
            tmp_path / "run",
            languages=languages,
            train={"schedule": "sequential", "steps": 40},
        )
        return sum(raymt.plan(tree, ["cluster.offload=disk"])["workers"][0]["memory"].values())

    assert memory(FIVE) == pytest.approx(memory(FIVE[:2]), rel=0.05)


def test_pinned_vectors_take_their_own_size_until_the_store_goes(monkeypatch):
    """One of these is just over a power of two, which torch's pinned allocator would double."""
    cuda = mock.Mock(**{"cudaHostRegister.return_value": 0})
    monkeypatch.setattr(torch.cuda, "cudart", lambda: cuda)
    store, vectors = HostStore(torch.device("cuda")), [torch.randn(n) for n in (2**16 + 1, 8)]
    for number, vector in [*enumerate(vectors)] * 2:
        store.put((number, "weights"), vector)
        assert torch.equal(store.get((number, "weights")), vector)
    places = [store.get((number, "weights")).data_ptr() for number in range(2)]
    pinned = [call.args[:2] for call in cuda.cudaHostRegister.call_args_list]
    assert pinned == [(at, 4 * len(vector)) for at, vector in zip(places, vectors, strict=True)]
    assert not any(at % mmap.PAGESIZE for at in places)
    assert not cuda.cudaHostUnregister.called
    del store
    assert {call.args[0] for call in cuda.cudaHostUnregister.call_args_list} == set(places)

    cuda.cudaHostRegister.return_value = 2
    with pytest.raises(RaymtError, match=r"cluster\.offload=disk"):
        HostStore(torch.device("cuda")).put((0, "weights"), vectors[0])


class MatrixMomentum(BaseOptimiser):
    """Normalised momentum on matrices, and stateless sign descent on vectors."""

    name = "matrix momentum"

    @staticmethod
    def matrices(layout):
        return {name: spec for name, spec in layout.items() if len(spec.shape) == 2}

    def state_sizes(self, layout):
        return {"momentum": size_of(self.matrices(layout)), "unused": 0}

    def update(self, layout, weights, grad, state, steps_done, rate):
        grads = unflatten(grad, layout)
        momenta = unflatten(state["momentum"], self.matrices(layout))
        for name, tensor in unflatten(weights, layout).items():
            if name in momenta:
                momentum = momenta[name].mul_(0.9).add_(grads[name])
                tensor -= rate * momentum / momentum.norm()
            else:
                tensor -= rate * grads[name].sign()


def test_an_optimiser_can_treat_matrices_apart_and_declare_its_state(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "raymt.training.worker.choose_optimiser", lambda *_: (MatrixMomentum(), None)
    )

    def train(name, offload, steps):
        changes = {"steps": steps, "decay": "none", "warmup": 0, "learning_rate": 0.01}
        tree = toy.brief(corpus, tmp_path / name, train=changes, cluster={"offload": offload})
        trainer = Trainer(toy.plan_of(tree), ranks.alone())
        trainer.run()
        return trainer.worker

    def contents(worker):
        return {name: (module.flat, module.state()) for name, module in worker.modules.items()}

    worker = train("resumed", "host", steps=1)
    encoder = worker.modules["encoder/en"]
    start = worker.architecture.initial("encoder/en", worker.plan.settings.seed)
    for change in unflatten(encoder.flat - start, encoder.layout).values():
        size = change.norm() if change.dim() == 2 else change.abs().max()
        assert float(size) == pytest.approx(0.01, rel=1e-3)
    assert 0 < len(encoder.state()["momentum"]) < len(encoder.flat)
    states = [worker.modules[name].state() for name in worker.architecture.modules(("en", "de"))]
    held = sum(state["momentum"].nbytes for state in states)
    assert module_memory(worker, ("en", "de"))["optimiser"] == held

    resumed, resident = train("resumed", "disk", steps=4), train("resident", "none", steps=4)
    assert [event["step"] for event in toy.events(tmp_path / "resumed", "resumed")] == [1]
    torch.testing.assert_close(contents(resumed), contents(resident), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["weights", "steps"])
def test_an_optimisers_state_cannot_take_a_name_of_the_modules_own(name):
    optimiser = mock.Mock(**{"state_sizes.return_value": {name: 1}})
    with pytest.raises(ValueError, match=name):
        Module({"w": ParameterSpec((1,))}, torch.zeros(1), optimiser, CPU)


def test_auto_falls_back_with_one_line_and_deepspeed_refuses(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    tree = toy.brief(corpus, tmp_path / "run", cluster={"kernels": "deepspeed"})
    done = toy.cli(
        "train", toy.save(tree, tmp_path / "c.yaml"), expect=2, env=os.environ | {"CXX": "false"}
    )
    assert "set cluster.kernels=torch" in done.stderr.splitlines()[-1]
    assert done.stdout == ""
    with pytest.raises(RaymtError, match="no AMSGrad"):
        raymt.plan(tree, ["train.amsgrad=true"])

    def unbuildable(*_):
        raise RuntimeError("no nvcc\nand much else")

    monkeypatch.setattr(optimisers, "DeepSpeedAdamW", unbuildable)
    world = ranks.alone()
    assert choose_optimiser("auto", TrainSettings(), world, False)[1] is None
    world.device = torch.device("cuda")
    optimiser, line = choose_optimiser("auto", TrainSettings(), world, False)
    assert (optimiser.name, line) == (
        "torch",
        "DeepSpeed's optimiser is not available (no nvcc); using torch's.",
    )


@pytest.mark.slow
@pytest.mark.parametrize("offloaded", [False, True])
def test_deepspeed_agrees_with_torch(offloaded):
    torch.manual_seed(0)
    chosen, start = TrainSettings(weight_decay=0.1), torch.randn(1003)
    theirs = DeepSpeedAdamW(chosen, CPU, offloaded)
    assert type(theirs._adam).__name__ == ("DeepSpeedCPUAdam" if offloaded else "FusedAdam")
    modules = [
        Module({"w": ParameterSpec((1003,))}, start.clone(), own, CPU)
        for own in (TorchAdamW(chosen), theirs)
    ]
    for scale in (5, 1, 1e-8, 0.1, 0.1):
        gradient = scale * torch.randn(1003)
        for module in modules:
            module.update(gradient.clone(), 0.01)
    assert (modules[0].flat - start).abs().mean() > 0.01
    torch.testing.assert_close(*((m.flat, m.state()) for m in modules), atol=2e-6, rtol=1e-5)


@pytest.mark.slow
def test_a_built_kernel_loads_with_no_lock_and_no_compiler():
    DeepSpeedAdamW(TrainSettings(), CPU, False)
    program = (
        "import torch; from raymt.training.optimisers import *; "
        "DeepSpeedAdamW(TrainSettings(), torch.device('cpu'), False)"
    )
    with FileLock(build_folder(CPU) / ".lock"):  # as another worker would hold it
        environment = os.environ | {"CXX": "false"}
        done = subprocess.run([sys.executable, "-c", program], env=environment, timeout=90)
    assert done.returncode == 0


@pytest.mark.slow
def test_a_checkpoint_resumes_under_either_kernel(corpus, tmp_path):
    def run(name, first, second):
        tree = toy.brief(
            corpus, tmp_path / name, train={"checkpoint_every": 3}, cluster={"replicas": "never"}
        )
        toy.interrupt(toy.overlay(tree, {"cluster": first}), after=4)
        toy.cli("train", toy.save(toy.overlay(tree, {"cluster": second}), tmp_path / "c.yaml"))
        starts = toy.events(tmp_path / name, "started")
        assert all(event["optimiser"].startswith("Muon and ") for event in starts)
        return [event["optimiser"].removeprefix("Muon and ") for event in starts]

    ours, fused = {"kernels": "torch"}, {"kernels": "deepspeed"}
    assert run("there", ours, fused) == ["torch", "FusedAdam"]
    assert run("back", fused | {"offload": "host"}, ours) == ["DeepSpeedCPUAdam", "torch"]
    assert run("host", *[fused | {"offload": "host"}] * 2) == ["DeepSpeedCPUAdam"] * 2
    run("disk", fused | {"offload": "disk"}, fused | {"offload": "disk", "workers": 2})
    assert toy.modules_of(tmp_path / "host") == toy.modules_of(tmp_path / "disk")
    losses = [toy.events(tmp_path / name, "step")[-1]["loss"] for name in ("there", "back", "host")]
    assert losses == pytest.approx([losses[0]] * 3, abs=1e-3)
