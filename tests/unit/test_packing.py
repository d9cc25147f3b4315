"""The packed path: against the plain one, its limit, and what happens when it is faulty."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ranks
import torch
import toy
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import raymt
from raymt.config.schema import ModelSettings
from raymt.model.backbones.attention import torch_attention
from raymt.model.backbones.transformer import Transformer
from raymt.model.dropout import Dropout
from raymt.model.kernels import cpu_matmul
from raymt.model.kernels.cpu import CpuKernels
from raymt.model.paths import agreement
from raymt.model.paths.sentences import bucket
from raymt.training import fast_path
from raymt.training.step import Step
from raymt.training.worker import Worker

CPU = torch.device("cpu")
ARCHITECTURES = ["modular", "shared", "pairwise", "cpg"]
MINIMAL = {"languages": ["en", "de"], "output": "out", "data": {"train": ["train.{lang}"]}}
SMALL = ModelSettings(width=32, heads=2, feed_forward=48)


def step_of(tree, pack_tokens="auto"):
    plan = toy.plan_of(toy.overlay(tree, {"cluster": {"pack_tokens": pack_tokens}}))
    return Step(Worker(plan, ranks.alone()), 1)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_packed_and_plain_paths_agree(corpus, tmp_path, architecture, precision):
    """With dropout, denoising tasks and the alignment loss."""
    model = {"architecture": architecture, "encoder_layers": 2, "decoder_layers": 2}
    train = {"accumulate": 3, "alignment": 0.5, "precision": precision}
    if architecture != "pairwise":
        train |= {"directions": toy.ENGLISH_CENTRED, "bridge": "denoise"}
    tree = toy.brief(corpus, tmp_path, model=model, train=train)
    packed, plain = step_of(tree), step_of(tree, 0)
    assert (packed.path.name, plain.path.name) == ("packed", "plain")
    assert len(plain.packs) == 3 * len(packed.packs)
    found, expected = packed.gradients(), plain.gradients()
    tolerance = 1e-5 if precision == "fp32" else 0.05
    torch.testing.assert_close(
        packed.losses, plain.losses.view(-1, 3).sum(1), rtol=tolerance / 10, atol=0
    )
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() < tolerance * gradient.norm(), name


@pytest.mark.parametrize("modules", [["embedding/*"], ["encoder/de"], ["decoder/de"]], ids=str)
def test_they_agree_with_frozen_modules(trained, corpus, tmp_path, modules):
    train = {"modules": modules, "accumulate": 2}
    tree = toy.brief(
        corpus, tmp_path, base=str(trained.folder), languages=["en", "de"], train=train
    )
    found, expected = (step_of(tree, tokens).gradients() for tokens in ("auto", 0))
    assert expected
    torch.testing.assert_close(found, expected, atol=2e-6, rtol=1e-4)


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, arguments, options=None):
        self.count += function.overloadpacket.__name__ in ("mm", "addmm", "addmm_")
        return function(*arguments, **options or {})


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_eight_micro_batches_cost_no_more_matmuls_than_one(
    corpus, tmp_path, monkeypatch, architecture
):
    monkeypatch.setattr(cpu_matmul, "_openblas", lambda: None)  # so that torch sees them all

    def count(accumulate, pack_tokens="auto"):
        changes = {"model": {"architecture": architecture}, "train": {"accumulate": accumulate}}
        step = step_of(toy.brief(corpus, tmp_path, **changes), pack_tokens)
        with Matmuls() as counted:
            step.gradients()
        return counted.count

    assert 0 < count(8) == count(1) < count(8, pack_tokens=4 * 150) < count(8, pack_tokens=0) / 3


@pytest.mark.parametrize("backbone", ["transformer", "lstm"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_model_trains_validates_and_searches_in_bf16(
    corpus, tmp_path, architecture, backbone
):
    def run(precision):
        model = {"architecture": architecture, "backbone": backbone}
        train = {"steps": 2, "precision": precision, "valid_lines": 3}
        tree = toy.config(
            corpus, tmp_path / precision, languages=["en", "de"], model=model, train=train
        )
        ranks.train(ranks.alone(), toy.plan_of(tree))
        return toy.events(tmp_path / precision, "validated")[0]["losses"]

    exact = run("fp32")
    assert exact != run("bf16") == pytest.approx(exact, rel=0.02)


def test_an_lstms_cells_stay_out_of_autocast(corpus, tmp_path, monkeypatch):
    """On a GPU autocast would give them fp16."""
    seen, lstm = set(), torch.lstm

    def spy(x, *arguments, **options):
        seen.add((x.dtype, torch.is_autocast_enabled("cpu")))
        return lstm(x, *arguments, **options)

    monkeypatch.setattr(torch, "lstm", spy)
    tree = toy.brief(corpus, tmp_path, model={"backbone": "lstm"}, train={"precision": "bf16"})
    assert step_of(tree).run().updated
    assert seen == {(torch.float32, False)}


def test_attention_shuns_cudnn_and_leaves_the_callers_setting():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, function, _, arguments, options=None):
            allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
            return function(*arguments, **options or {})

    allowed, x = set(), torch.ones(1, 1, 2, 4)
    with Seen():
        torch_attention(x, x, x, None)
    assert allowed == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_attention_shuns_cudnn_in_two_threads_when_the_first_to_enter_leaves_first(monkeypatch):
    entered = {name: threading.Event() for name in ("first", "second")}
    allowed = {}

    def kernel(name, *_, **__):
        entered[name].set()
        if name == "first":
            assert entered["second"].wait(30)
        else:
            first.result(30)
        allowed[name] = torch.backends.cuda.cudnn_sdp_enabled()

    monkeypatch.setattr("raymt.model.backbones.attention.scaled_dot_product_attention", kernel)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(torch_attention, "first", None, None, None)
        assert entered["first"].wait(30)
        torch_attention("second", None, None, None)
    assert allowed == {"first": False, "second": False}
    assert torch.backends.cuda.cudnn_sdp_enabled()


@given(st.integers(1, 10**6))
def test_a_bucket_is_whole_blocks_and_wastes_little(tokens):
    rows = bucket(tokens)
    assert rows % 128 == 0
    assert 0 <= rows - tokens < max(128, tokens / 16)
    assert bucket(rows) == rows


def test_the_limit_follows_the_memory():
    base = Transformer(toy.load_config(toy.overlay(MINIMAL, {"model": {"preset": "base"}})).model)
    limits = [fast_path.pack_limit(base, 2, gb * 1e9, "cuda") for gb in (-1, 4, 10, 60, 1000)]
    assert limits == [1, 8192, 16384, 65536, 65536]


def test_the_limit_is_chosen_once_and_stored_with_the_run(corpus, tmp_path, monkeypatch):
    def tree(name):
        return toy.brief(corpus, tmp_path / name, train={"accumulate": 4, "checkpoint_every": 3})

    monkeypatch.setattr(fast_path, "cpu_room", lambda: 6e6)
    whole = raymt.train(tree("whole"))
    toy.interrupt(tree("moved"), after=4)
    monkeypatch.undo()  # a larger machine
    moved = raymt.train(tree("moved"))
    assert toy.modules_of(moved) == toy.modules_of(whole)
    raymt.train(tree("moved"), ["train.steps=7", "cluster.pack_tokens=300"])
    assert [event["pack_tokens"] for event in toy.events(moved, "started")] == [512, 512, 300]
    assert toy.modules_of(raymt.train(tree("larger"))) != toy.modules_of(whole)


@pytest.mark.parametrize("value", ["-1", "1e9", "many", "1.5"])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(raymt.RaymtError, match=r"cluster\.pack_tokens must be"):
        toy.load_config(MINIMAL, [f"cluster.pack_tokens={value}"])


def forget_biases(*_):
    pass


def crash(*_):
    raise RuntimeError("no C compiler\nSee the manual.")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("owner", "name", "fault", "verdict"),
    [
        (CpuKernels, "add_bias_grad", forget_biases, "its gradient of the encoder's 0."),
        (CpuKernels, "add_product", lambda _, t, a, b: t.copy_(a @ b), "its gradient of"),
        (CpuKernels, "product", lambda _, a, b: a @ b * torch.nan, "its loss is nan"),
        (CpuKernels, "project", crash, "it does not build or run (RuntimeError: no C compiler)"),
        (Dropout, "kept", lambda _, shape: np.ones(shape, bool), "its dropout has a rate of 0.000"),
    ],
)
def test_the_check_finds_faulty_kernels(monkeypatch, dtype, owner, name, fault, verdict):
    assert fast_path.check_fast_path(SMALL, 300, CPU, dtype) is None
    monkeypatch.setattr(owner, name, fault)
    assert fast_path.check_fast_path(SMALL, 300, CPU, dtype).startswith(verdict)


def test_a_kernel_that_crashes_the_gpu_is_named_with_the_way_around_it(monkeypatch):
    def poisoned(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nCompile with")

    monkeypatch.setattr(fast_path, "packed_path", poisoned)
    monkeypatch.setattr(torch.cuda, "synchronize", poisoned)
    with pytest.raises(raymt.RaymtError, match=r"illegal memory access.*cluster\.pack_tokens=0"):
        fast_path.check_fast_path(SMALL, 300, torch.device("cuda"), torch.bfloat16)


def train_with_one_faulty_worker(world, plan):
    if world.rank == 1:
        CpuKernels.add_bias_grad = forget_biases
    return ranks.train(world, plan)


def test_if_one_worker_disagrees_all_take_the_plain_path(corpus, tmp_path):
    changes = {"train": {"accumulate": 2}, "cluster": {"replicas": "never"}}
    plan = toy.plan_of(toy.brief(corpus, tmp_path / "faulty", **changes))
    shares = ranks.on_ranks(2, train_with_one_faulty_worker, plan)
    (warning,) = toy.events(plan.folder, "warning")
    assert "All workers take the plain path" in warning["message"]
    assert "\n" not in warning["message"]
    assert toy.events(plan.folder, "started")[0]["path"] == "plain"
    assert all(share > 0 for share in toy.events(plan.folder, "step")[-1]["waiting_share"])

    cluster = dataclasses.replace(plan.cluster, pack_tokens=0)
    (folder := tmp_path / "plain").mkdir()
    expected = ranks.train(ranks.alone(), dataclasses.replace(plan, folder=folder, cluster=cluster))
    np.testing.assert_equal(shares[0] | shares[1], expected)


def test_activations_are_measured_and_the_plan_is_near(corpus, tmp_path):
    def measured(accumulate):
        changes = {"accumulate": accumulate, "directions": ["en-de"], "steps": 2}
        model = {"width": 128, "feed_forward": 512}
        tree = toy.brief(corpus, tmp_path / str(accumulate), train=changes, model=model)
        (worker,) = raymt.plan(tree)["workers"]
        (row,) = toy.events(raymt.train(tree), "measured")[0]["directions"]
        assert row["memory"] == pytest.approx(worker["memory"], rel=0.35)
        return row["memory"]["activations"]

    assert measured(8) == pytest.approx(4 * measured(2), rel=0.25)


def test_the_plan_says_why_sequential_leaves_workers_idle(corpus, tmp_path):
    tree = toy.brief(corpus, tmp_path, train={"schedule": "sequential"}, cluster={"workers": 2})
    (note,) = [note for note in raymt.plan(tree)["notes"] if "idle" in note]
    assert "one direction at a time" in note
    assert "would cut that to 0%" in note


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", toy.VARIANTS)
def test_the_paths_agree_on_each_variant_with_an_adapter(monkeypatch, variant, dtype):
    monkeypatch.setitem(agreement._TOLERANCES, torch.float32, (1e-5, 1e-3))
    settings = dataclasses.replace(SMALL, **toy.VARIANTS[variant])
    assert fast_path.check_fast_path(settings, 300, CPU, dtype, adapter_width=8) is None
