"""Muon, against singular value decompositions and torch's AdamW."""

import pytest
import ranks
import torch
import toy

import raymt
from raymt.config.schema import TrainSettings
from raymt.model.parameters import draw, linear_specs, norm_specs, unflatten
from raymt.planning.forecast import state_values
from raymt.training import muon
from raymt.training.module import Module
from raymt.training.optimisers import Muon, TorchAdamW
from raymt.training.worker import Worker

CPU = torch.device("cpu")
LAYOUT = (
    linear_specs("a", 8, 24)
    | norm_specs("norm", 8)
    | linear_specs("b", 24, 8)
    | linear_specs("c", 8, 24)
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 32), (96, 32), (32, 96)])
@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_singular_values_come_near_one_and_the_vectors_stay(shape, dtype, size):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(2, *shape), full_matrices=False)
    values = torch.stack([torch.logspace(0, -1.3, 32), torch.full((32,), 5.0)])
    found = muon.orthogonalise(size * left * values[:, None] @ right, dtype).float()
    assert (left.mT @ found @ right.mT - torch.eye(32)).abs().max() < 0.25


def test_a_gradient_of_zero_or_of_rank_one_stays_so():
    batch = torch.stack([torch.zeros(8, 16), torch.outer(torch.arange(8.0), torch.ones(16))])
    values = torch.linalg.svdvals(muon.orthogonalise(batch, torch.float32))
    assert values[0].max() == 0
    assert values[1].tolist() == pytest.approx([1] + [0] * 7, abs=0.25)


@pytest.mark.parametrize("at_once", [1, 1 << 25], ids=["singly", "batched"])
def test_matrices_take_muons_step_and_the_rest_adamws(monkeypatch, at_once):
    monkeypatch.setattr(muon, "_VALUES_AT_ONCE", at_once)
    torch.manual_seed(0)
    settings, start = TrainSettings(weight_decay=0.3), draw(LAYOUT, 0)
    module = Module(LAYOUT, start.clone(), Muon(settings, TorchAdamW(settings), CPU), CPU)
    twins = {name: tensor.clone() for name, tensor in unflatten(start, LAYOUT).items()}
    momenta = {name: torch.zeros_like(twin) for name, twin in twins.items() if twin.dim() == 2}
    vectors = [twin for twin in twins.values() if twin.dim() == 1]
    adam = torch.optim.AdamW(vectors, 0.1, (0.9, 0.98), weight_decay=0.3)
    for _ in range(3):
        flat = torch.randn(len(start))
        for name, grad in unflatten(flat.clone(), LAYOUT).items():
            twins[name].grad = grad
            if name in momenta:
                momenta[name] = 0.9 * momenta[name] + grad
                (step,) = muon.orthogonalise((grad + 0.9 * momenta[name])[None], torch.float32)
                twins[name].mul_(1 - 0.1 * 0.3).sub_(0.1 * 0.2 * 24**0.5 * step)
        adam.step()
        module.update(flat, 0.1)
    torch.testing.assert_close(module.tensors, twins, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "model", [{}, {"architecture": "cpg"}, {"backbone": "lstm", "recipe": "fast"}], ids=str
)
def test_the_plan_counts_the_state_that_is_kept(corpus, tmp_path, model):
    tree = toy.brief(corpus, tmp_path, model=model)
    plan = toy.plan_of(tree)
    optimiser = Worker(plan, ranks.alone()).optimiser
    sizes = {name: optimiser.state_sizes(plan.architecture.layout(name)) for name in plan.modules}
    assert any(own["momentum"] for own in sizes.values())
    for name, own in sizes.items():
        assert sum(own.values()) == state_values(plan, name)
    (ours,), (adamws,) = (
        raymt.plan(tree, [f"train.optimiser={name}"])["workers"] for name in ("muon", "adamw")
    )
    assert ours["memory"]["optimiser"] < adamws["memory"]["optimiser"]
