"""The four architectures learn, shard and take new languages, on both backbones."""

import re
from pathlib import Path

import numpy as np
import pytest
import ranks
import reference
import torch
import toy

import raymt
from raymt import RaymtError, Translator
from raymt.model import architectures
from raymt.model.parameters import unflatten
from raymt.training.step import Step
from raymt.training.worker import Worker

ARCHITECTURES = ["modular", "shared", "pairwise", "cpg"]
BACKBONES = ["transformer", "lstm"]


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_learns_the_toy_task(corpus, tmp_path, architecture, backbone):
    """Two targets from one source, so that the target language must really be chosen."""
    model = {"architecture": architecture, "backbone": backbone}
    train = {"directions": ["en-de", "en-fr"], "steps": 300}
    run = raymt.train(toy.config(corpus, tmp_path, model=model, train=train))
    assert [row["bleu"] > 80 for row in run.scores] == [True, True]


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize(
    "model",
    [
        *({"architecture": name} for name in ARCHITECTURES),
        {"architecture": "shared", "joint_vocabulary": False},
        {"architecture": "cpg", "rank": 2, "coupled": True},
    ],
    ids=lambda model: "-".join(map(str, model.values())),
)
def test_two_workers_match_one_and_resume(corpus, tmp_path, model, backbone):
    def plan(name, steps):
        train = {"steps": steps, "decay": "none", "accumulate": 2}
        return toy.plan_of(
            toy.brief(corpus, tmp_path / name, model=model | {"backbone": backbone}, train=train)
        )

    expected = ranks.train(ranks.alone(), plan("one", 4))
    ranks.train(ranks.alone(), plan("two", 1))
    shares = ranks.on_ranks(2, ranks.train, plan("two", 4))
    assert toy.events(tmp_path / "two", "resumed")[0]["step"] == 1
    assert all(shares)
    for share in shares:
        for name, weights in share.items():
            # Adam blows rounding up where the true gradient is zero, as it is for a key's bias.
            assert np.quantile(np.abs(weights - expected[name]), 0.98) < 1e-5, name


def test_the_engine_names_no_architecture():
    sources = [path.read_text() for path in Path(raymt.__file__).parent.glob("training/*.py")]
    assert len(sources) > 5
    assert not re.findall(r"""["'](?:modular|shared|pairwise|cpg)["']""", "".join(sources))


def cpg_worker(corpus, output, **model):
    tree = toy.config(
        corpus, output, model={"architecture": "cpg", **model}, train={"accumulate": 2}
    )
    return Worker(toy.plan_of(tree), ranks.alone())


@pytest.mark.parametrize(
    "model", [{}, {"rank": 3}, {"coupled": True}, {"rank": 2, "coupled": True}], ids=str
)
def test_generated_weights_and_gradients_follow_the_formulas(corpus, tmp_path, model):
    worker = cpg_worker(corpus, tmp_path, **model)
    weights = reference.parameters(worker)

    def layers_of(side, pair):
        """θ_j = W_j l + b_j, or W_j P_j l + b_j, one tensor at a time."""
        generator, layers, start = weights[f"generator/{side}"], {}, 0
        codes = pair if model.get("coupled") else [pair[side == "decoder"]]
        language = torch.cat([weights[f"language/{code}"]["vector"] for code in codes])
        for j, (name, spec) in enumerate(worker.backbone.layout(side).items()):
            part = slice(start, start := start + spec.size)
            context = generator["projection"][j] @ language if "rank" in model else language
            layers[name] = (generator["weight"].T[part] @ context + generator["bias"][part]).view(
                spec.shape
            )
        return layers

    for half, side in zip(
        worker.architecture.halves(("de", "fr")), ("encoder", "decoder"), strict=True
    ):
        ready = worker.architecture.weights(half, lambda name: worker.modules[name].tensors)
        torch.testing.assert_close(ready.layers, layers_of(side, ("de", "fr")))
    reference.step_loss(
        worker, 0, layers_of, lambda code: weights[f"embedding/{code}"]["table"]
    ).backward()
    for share in [
        ranks.gradients(ranks.alone(), worker.plan, 0),
        *ranks.on_ranks(2, ranks.gradients, worker.plan, 0),
    ]:
        assert share.keys() == weights.keys()
        for name, gradient in share.items():
            np.testing.assert_allclose(
                gradient, reference.flat_gradient(weights[name]), atol=2e-6, rtol=1e-4
            )


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("one_hot", [True, False])
def test_cpg_spans_separate_and_shared_layers(corpus, tmp_path, backbone, one_hot):
    """One-hot languages give per-language layers; equal ones give one set of layers for all."""
    cpg = cpg_worker(corpus, tmp_path / "cpg", language_width=3, backbone=backbone)
    model = {"backbone": backbone}
    plain = Worker(
        toy.plan_of(toy.config(corpus, tmp_path / "plain", model=model, train={"accumulate": 2})),
        ranks.alone(),
    )
    for i, code in enumerate(["en", "de", "fr"]):
        vector = torch.eye(3)[i] if one_hot else torch.tensor([0.5, -1.0, 2.0])
        cpg.modules[f"language/{code}"].flat.copy_(vector)
        for side in ("encoder", "decoder"):
            generator = cpg.modules[f"generator/{side}"].tensors
            own = generator["weight"][i] if one_hot else vector @ generator["weight"]
            plain.modules[f"{side}/{code}"].flat.copy_(generator["bias"] + own)
    steps = Step(cpg, 0), Step(plain, 0)
    generated, separate = (step.gradients() for step in steps)
    torch.testing.assert_close(steps[0].losses, steps[1].losses)
    for side in ("encoder", "decoder"):
        gradient = unflatten(
            generated[f"generator/{side}"], cpg.modules[f"generator/{side}"].layout
        )
        each = torch.stack([separate[f"{side}/{code}"] for code in ["en", "de", "fr"]])
        # Shared layers would get the sum of the languages' gradients.
        torch.testing.assert_close(
            *((gradient["weight"], each) if one_hot else (gradient["bias"], each.sum(0)))
        )


def test_weights_are_generated_once(corpus, tmp_path, monkeypatch):
    run = raymt.train(toy.brief(corpus, tmp_path / "run", model={"architecture": "cpg"}))
    rows, original = [], architectures.base.generate
    monkeypatch.setattr(
        architectures.base, "generate", lambda *a: rows.append(len(a[2])) or original(*a)
    )
    Step(cpg_worker(corpus, tmp_path / "step"), 0).run()
    assert rows == [3, 3]  # for three packs of two micro-batches
    translator = Translator(run)
    for target in ("de", "fr", "de"):
        translator.translate(["one two", "three"], "en", target)
    assert rows[2:] == [1, 1, 1]
    facts = raymt.info(run)
    assert facts["generator_parameters"] == 9 * facts["layer_parameters"]


@pytest.mark.parametrize(
    ("architecture", "added"),
    [
        ("cpg", {"embedding/cs", "language/cs"}),
        (
            "pairwise",
            {"encoder/cs/en", "decoder/cs/en", "embedding/cs/en/cs", "embedding/cs/en/en"},
        ),
    ],
)
def test_adding_a_language_leaves_the_rest(corpus, tmp_path, architecture, added):
    base = raymt.train(
        toy.config(
            corpus, tmp_path / "base", languages=["en", "de"], model={"architecture": architecture}
        )
    )
    changes = {
        "base": str(base.folder),
        "languages": ["en", "cs"],
        "train": {"directions": ["cs-en"]},
    }
    run = raymt.add_language(toy.config(corpus, tmp_path / "added", **changes))
    assert toy.modules_of(base).items() < toy.modules_of(run).items()
    difference = raymt.diff(base, run)
    assert (set(difference["modules"]["added"]), difference["affected"]) == (added, [])
    rows = {row["target"]: row for row in run.scores}
    assert rows["en"]["bleu"] > 80
    assert (rows["de"]["kind"], rows["de"]["via"]) == (
        "zero-shot",
        "en" if architecture == "pairwise" else None,
    )
    assert architecture == "cpg" or rows["de"]["bleu"] > 80


def test_shared_must_be_retrained(corpus, tmp_path):
    base = raymt.train(toy.brief(corpus, tmp_path / "base", model={"architecture": "shared"}))
    assert set(raymt.info(base)["modules"]) == {
        "embedding/shared",
        "encoder/shared",
        "decoder/shared",
    }
    with pytest.raises(RaymtError, match="must be retrained"):
        raymt.add_language(
            toy.config(corpus, tmp_path / "added", base=str(base.folder), languages=["en", "cs"])
        )


def test_the_posters_recipe_runs(corpus, tmp_path):
    model = {
        "architecture": "cpg",
        "backbone": "lstm",
        "preset": "base",
        "encoder_layers": 2,
        "decoder_layers": 2,
    }
    run = raymt.train(
        toy.config(corpus, tmp_path, languages=["en", "de"], model=model, train={"steps": 200})
    )
    assert min(row["bleu"] for row in run.scores) > 50


def test_adding_to_pairwise_leaves_pivoted_directions_alone(corpus, tmp_path):
    changes = {"model": {"architecture": "pairwise"}, "train": {"directions": toy.ENGLISH_CENTRED}}
    base = raymt.train(toy.brief(corpus, tmp_path / "base", **changes))
    run = raymt.add_language(
        toy.brief(corpus, tmp_path / "added", base=str(base.folder), languages=["cs"])
    )
    assert raymt.diff(base, run)["affected"] == []


def test_finetuning_can_open_a_direction_that_had_no_score(corpus, tmp_path):
    changes = {"model": {"architecture": "cpg"}, "train": {"directions": ["en-de"]}}
    base = raymt.train(toy.brief(corpus, tmp_path / "base", **changes))
    changes = {
        "base": str(base.folder),
        "languages": ["en", "de"],
        "data": {"test": ["test.{lang}"]},
    }
    run = raymt.finetune(toy.brief(corpus, tmp_path / "tuned", **changes))
    assert (len(run.scores_before), len(run.scores)) == (1, 2)
