"""The step, against plain PyTorch and across workers."""

import dataclasses

import numpy as np
import pytest
import ranks
import reference
import torch
import toy
from threadpoolctl import ThreadpoolController

import raymt
from raymt.config.schema import ModelSettings, TrainSettings
from raymt.model import architectures, loss
from raymt.model.dropout import Dropout
from raymt.model.kernels import cpu_matmul
from raymt.model.parameters import ParameterSpec, unflatten
from raymt.training.module import Module
from raymt.training.optimisers import TorchAdamW
from raymt.training.step import Step
from raymt.training.worker import Worker

FOUR = ["en", "de", "fr", "cs"]
STAR = [*toy.ENGLISH_CENTRED, "en-cs", "cs-en"]


@pytest.mark.parametrize(("workers", "everywhere"), [(2, True), (5, False)])
def test_gradients_with_replicas_match_plain_pytorch(corpus, tmp_path, workers, everywhere):
    train = {"directions": STAR, "bridge": "none", "accumulate": 2, "schedule": "all"}
    if workers == 2:
        train["directions"] = ["de-en", "fr-en", "cs-en"]
    model = {"encoder_layers": 2, "decoder_layers": 2}
    plan = toy.plan_of(toy.config(corpus, tmp_path, languages=FOUR, train=train, model=model))
    owners = plan.place(workers).owners["decoder/en"]
    assert len(owners) > 1
    assert (len(owners) == workers) == everywhere  # the two ways of summing

    worker = Worker(plan, ranks.alone())
    weights = reference.parameters(worker)
    reference.step_loss(
        worker,
        3,
        lambda side, pair: weights[f"{side}/{pair[side == 'decoder']}"],
        lambda code: weights[f"embedding/{code}"]["table"],
    ).backward()
    found = ranks.on_ranks(workers, ranks.gradients, plan, 3)
    assert set().union(*found) == set(weights)
    for share in found:
        for name, gradient in share.items():
            expected = reference.flat_gradient(weights[name]).numpy()
            np.testing.assert_allclose(gradient, expected, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize(
    "train",
    [
        {"schedule": "sequential", "accumulate": 3},
        {"schedule": "all", "precision": "bf16", "steps": 2},
        {"directions": STAR, "bridge": "pivot", "alignment": 1.0},
    ],
    ids=["sequential", "all-bf16", "pivot"],
)
def test_without_replicas_any_worker_count_gives_the_same_bits(corpus, tmp_path, train):
    def plan(name):
        changes = {"languages": FOUR, "train": train, "cluster": {"replicas": "never"}}
        return toy.plan_of(toy.brief(corpus, tmp_path / name, **changes))

    expected = ranks.train(ranks.alone(), plan("one"))
    shares = ranks.on_ranks(3, ranks.train, plan("three"))
    assert sorted(name for share in shares for name in share) == sorted(expected)
    for share in shares:
        for name, weights in share.items():
            assert weights.tobytes() == expected[name].tobytes(), name


def test_every_rank_issues_the_same_collectives(corpus, tmp_path):
    """As NCCL demands. One of the workers here owns nothing."""
    train = {"steps": 3, "directions": ["en-de"], "accumulate": 2}
    plan = toy.plan_of(toy.config(corpus, tmp_path, train=train))
    assert not all(map(plan.place(5).modules_of, range(5)))
    first, *others = ranks.on_ranks(5, ranks.collectives, plan)
    assert {name for name, *_ in first} == {"all_reduce", "all_to_all_single", "all_gather"}
    assert all(issued == first for issued in others)


def test_a_module_outside_the_step_does_not_move(corpus, tmp_path):
    train = {"schedule": "sequential", "weight_decay": 0.5, "steps": 20}
    worker = Worker(toy.plan_of(toy.brief(corpus, tmp_path, train=train)), ranks.alone())
    for number in range(9):
        before = {name: module.flat.clone() for name, module in worker.modules.items()}
        step = Step(worker, number)
        step.run()
        moved = {name for name, m in worker.modules.items() if not m.flat.equal(before[name])}
        assert moved == worker.architecture.modules(step.packs[0].task.direction)


def test_a_loss_that_is_not_finite_changes_nothing(corpus, tmp_path):
    worker = Worker(toy.plan_of(toy.brief(corpus, tmp_path)), ranks.alone())
    worker.modules["decoder/de"].flat[0] = torch.nan
    before = worker.modules["encoder/fr"].flat.clone()
    assert not Step(worker, 0).run().updated
    assert worker.modules["encoder/fr"].flat.equal(before)


def test_a_diverging_run_stops_and_names_the_cure(corpus, tmp_path):
    with pytest.raises(raymt.RaymtError, match=r"en-fr.* not finite, 5 steps.*learning_rate"):
        raymt.train(toy.brief(corpus, tmp_path, train={"learning_rate": 1e30, "steps": 20}))


def test_the_chunked_loss_is_torchs(monkeypatch):
    monkeypatch.setitem(loss._CHUNK, "cpu", 1)
    torch.manual_seed(0)
    outputs, projection = (
        torch.randn(300, 8, requires_grad=True),
        torch.randn(50, 8, requires_grad=True),
    )
    targets = torch.randint(50, (300,))
    options = {"ignore_index": 0, "reduction": "sum"}
    smoothed = torch.nn.functional.cross_entropy(
        outputs @ projection.T, targets, label_smoothing=0.2, **options
    )
    expected = torch.autograd.grad(smoothed * 0.5, [outputs, projection])
    plain = torch.nn.functional.cross_entropy(outputs @ projection.T, targets, **options)
    projection_grad = torch.zeros_like(projection)
    total, gradient = loss.smoothed_loss_gradient(
        outputs, projection, projection_grad, targets, 0, 0.2, 0.5
    )
    torch.testing.assert_close((gradient, projection_grad), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(total, plain)
    torch.testing.assert_close(loss.negative_log_likelihood(outputs, projection, targets, 0), plain)


@pytest.mark.parametrize("amsgrad", [False, True])
def test_the_update_is_torchs_adamw(amsgrad):
    torch.manual_seed(0)
    module = Module(
        {"w": ParameterSpec((20,))},
        torch.randn(20),
        TorchAdamW(TrainSettings(amsgrad=amsgrad)),
        torch.device("cpu"),
    )
    twin = module.flat.clone().requires_grad_()
    optimiser = torch.optim.AdamW([twin], 0.1, (0.9, 0.98), weight_decay=0.01, amsgrad=amsgrad)
    for scale in (5, 1, 0.1, 0.1):
        twin.grad = scale * torch.randn(20)
        module.update(twin.grad.clone(), 0.1)
        optimiser.step()
    torch.testing.assert_close(module.flat, twin.detach())


def test_dropout_follows_its_rate_and_seed():
    ones = torch.ones(301, 333)
    dropped = Dropout(0.3, seed=1)(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    assert dropped.equal(Dropout(0.3, seed=1)(ones))
    assert not dropped.equal(Dropout(0.3, seed=2)(ones))


@pytest.mark.parametrize("pack_tokens", [0, "auto"])
def test_the_lean_cpu_kernels_give_torchs_gradients(corpus, tmp_path, monkeypatch, pack_tokens):
    """They are forced on here, whatever the processor."""
    changes = {"model": {"encoder_layers": 2}, "cluster": {"pack_tokens": pack_tokens}}
    plan = toy.plan_of(toy.brief(corpus, tmp_path, **changes))
    found = []
    monkeypatch.setattr(cpu_matmul, "_mkl_holds_back", lambda: True)
    for pools in (None, ThreadpoolController()):
        monkeypatch.setattr(cpu_matmul, "_openblas", lambda pools=pools: pools)
        worker = Worker(plan, ranks.alone())
        with torch.profiler.profile() as profile:
            found.append(Step(worker, 1).gradients())
        assert any("scaled_dot_product" in event.key for event in profile.events()) != bool(pools)
    torch.testing.assert_close(*found, atol=2e-6, rtol=1e-4)


def test_dropout_onto_a_residual_is_dropout_and_a_sum():
    x, residual = torch.randn(2, 30, 7, requires_grad=True)
    fused, plain = Dropout(0.3, 1).onto(residual, x), residual + Dropout(0.3, 1)(x)
    grad = torch.randn(30, 7)
    torch.testing.assert_close(
        *((y, torch.autograd.grad(y, [x, residual], grad)) for y in (fused, plain))
    )


@pytest.mark.parametrize("pack_tokens", [0, "auto"], ids=["plain", "packed"])
def test_an_untied_output_layer_gets_its_own_gradient(corpus, tmp_path, monkeypatch, pack_tokens):
    tied = architectures.Modular.half

    def untied(self, side, direction):
        output = f"embedding/output/{direction[1]}" if side == "decoder" else None
        return dataclasses.replace(tied(self, side, direction), untied_output=output)

    monkeypatch.setattr(architectures.Modular, "half", untied)
    changes = {"languages": ["en", "de"], "cluster": {"pack_tokens": pack_tokens}}
    worker = Worker(toy.plan_of(toy.config(corpus, tmp_path, **changes)), ranks.alone())
    assert worker.packing.path.name == ("packed" if pack_tokens else "plain")
    weights = reference.parameters(worker)
    reference.step_loss(
        worker,
        0,
        lambda side, pair: weights[f"{side}/{pair[side == 'decoder']}"],
        lambda code: weights[f"embedding/{code}"]["table"],
        lambda code: weights[f"embedding/output/{code}"]["table"],
    ).backward()
    expected = {name: reference.flat_gradient(tensors) for name, tensors in weights.items()}
    torch.testing.assert_close(Step(worker, 0).gradients(), expected, atol=2e-6, rtol=1e-4)
    half = worker.architecture.half("decoder", ("en", "de"))
    decoder = worker.architecture.weights(half, lambda name: worker.modules[name].tensors)
    decoder = decoder.cast(torch.float32)
    assert decoder.output.equal(weights["embedding/output/de"]["table"])


def test_the_identity_start_fits_heads_of_any_width():
    settings = ModelSettings(identity_init=True, head_width=64)
    architecture = architectures.build_architecture(settings, ["en", "de"], {})
    weights = unflatten(architecture.initial("decoder/de", 1), architecture.layout("decoder/de"))
    diagonals = [part.diagonal().mean() for part in weights["0.cross_memory.weight"].chunk(2)]
    assert diagonals == pytest.approx([0.7, 1.0], abs=0.02)


def test_the_plain_path_trains_an_output_layer_alone(corpus, tmp_path):
    plan = toy.plan_of(
        toy.brief(corpus, tmp_path, model={"tied_output": False}, cluster={"pack_tokens": 0})
    )
    plan = dataclasses.replace(plan, trainable=frozenset({"output/de"}))
    gradients = ranks.gradients(ranks.alone(), plan, 0)
    assert list(gradients) == ["output/de"]
    assert gradients["output/de"].any()
