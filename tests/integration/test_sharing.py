"""Layers that groups or all languages share, and each language's adapters on them."""

import numpy as np
import pytest
import ranks
import reference
import torch
import toy

import raymt
from raymt import RaymtError
from raymt.training.step import Step
from raymt.training.worker import Worker

FOUR = ["en", "de", "fr", "cs"]
MIXED = {
    "encoder_layers": 3,
    "decoder_layers": 3,
    "encoder_sharing": ["language", "group", "all"],
    "decoder_sharing": ["group", "group", "language"],
    "groups": {"west": ["de", "fr"]},
    "adapter_width": 4,
}


@pytest.fixture(scope="module")
def base(corpus, tmp_path_factory):
    """A run that has learned the toy task, with no layer that is one language's own."""
    model = {"encoder_sharing": "group", "decoder_sharing": "all", "adapter_width": 8}
    model["groups"] = {"west": ["de", "fr"]}
    return raymt.train(toy.config(corpus, tmp_path_factory.mktemp("base") / "run", model=model))


def adding(corpus, base, output, code, steps=4, **model):
    train = {"steps": steps, "warmup": steps // 4, "bridge": "none"}
    tree = toy.config(corpus, output, base=str(base.folder), languages=["en", code], train=train)
    return raymt.add_language(tree | {"model": model})


def test_neighbouring_layers_with_one_owner_make_one_module(corpus, tmp_path):
    architecture = toy.plan_of(toy.config(corpus, tmp_path, model=MIXED)).architecture
    assert architecture.modules(("de", "en")) == {
        *("embedding/de", "encoder/0/de", "encoder/1/west", "encoder/2/all", "adapter/encoder/de"),
        *("embedding/en", "decoder/0-1/en", "decoder/2/en", "adapter/decoder/en"),
    }
    adapted = {name.partition(".")[0] for name in architecture.layout("adapter/encoder/de")}
    assert adapted == {"1", "2"}


def test_a_model_starts_as_the_same_function_whatever_it_shares(corpus, tmp_path):
    """Layers start alike, and adapters as the identity."""
    losses = []
    for name, model in (("own", {"encoder_layers": 3, "decoder_layers": 3}), ("mixed", MIXED)):
        plan = toy.plan_of(toy.config(corpus, tmp_path / name, model=model))
        (step := Step(Worker(plan, ranks.alone()), 0)).gradients()
        losses.append(step.losses)
    torch.testing.assert_close(*losses)


def test_saying_language_for_every_layer_changes_no_byte(corpus, tmp_path):
    said = {"encoder_sharing": "language", "decoder_sharing": ["language"]}
    one = raymt.train(toy.brief(corpus, tmp_path / "one"))
    other = raymt.train(toy.brief(corpus, tmp_path / "other", model=said))
    assert toy.modules_of(one) == toy.modules_of(other)
    assert not raymt.diff(one, other).affected


def gradients_with_adapters_in_use(world, plan):
    """Return a step's gradients and weights, after moving the adapters away from the identity."""
    worker = Worker(plan, world)
    for name, module in worker.modules.items():
        if name.startswith("adapter/"):
            module.flat.add_(0.3 * torch.arange(len(module.flat)).mul(len(name)).sin())
    grads = {name: grad.numpy() for name, grad in Step(worker, 1).gradients().items()}
    return (grads, worker) if world.size == 1 else grads


def test_gradients_match_plain_pytorch_on_both_paths_and_on_three_workers(corpus, tmp_path):
    def plan(**cluster):
        changes = {"languages": FOUR, "model": MIXED, "cluster": cluster}
        return toy.plan_of(toy.config(corpus, tmp_path, **changes))

    owners = plan().place(3).owners
    assert len(owners["encoder/2/all"]) == 3
    assert all(len(owners[f"embedding/{code}"]) == 1 for code in FOUR)
    packed, worker = gradients_with_adapters_in_use(ranks.alone(), plan())
    plain, _ = gradients_with_adapters_in_use(ranks.alone(), plan(pack_tokens=0))
    assert worker.packing.path.name == "packed"
    weights = reference.parameters(worker)

    def layers_of(side, pair):
        half = worker.architecture.half(side, pair)
        return {k: v for name in half.layers + half.adapters for k, v in weights[name].items()}

    reference.step_loss(
        worker, 1, layers_of, lambda c: weights[f"embedding/{c}"]["table"]
    ).backward()
    shares = ranks.on_ranks(3, gradients_with_adapters_in_use, plan())
    assert set().union(*shares) == set(packed) == set(weights)
    for share in (packed, plain, *shares):
        for name, gradient in share.items():
            expected = reference.flat_gradient(weights[name])
            np.testing.assert_allclose(gradient, expected, atol=5e-6, rtol=1e-4, err_msg=name)


def train_four(world, whole, first_half, second_half, spied):
    """Return the weights of a whole run and of a resumed one, and a third run's collectives."""
    ranks.train(world, first_half)
    return (
        ranks.train(world, whole),
        ranks.train(world, second_half),
        ranks.collectives(world, spied),
    )


def test_workers_resume_and_offload_to_the_same_bits_with_the_same_collectives(corpus, tmp_path):
    def plan(name, steps, **cluster):
        changes = {"languages": FOUR, "model": MIXED, "cluster": cluster}
        train = {"steps": steps, "decay": "none", "directions": ["en-*", "*-en"], "bridge": "none"}
        return toy.plan_of(toy.brief(corpus, tmp_path / name, train=train, **changes))

    plans = plan("whole", 4), plan("cut", 2), plan("cut", 4, offload="disk"), plan("spied", 2)
    results = ranks.on_ranks(3, train_four, *plans)
    assert toy.events(tmp_path / "cut", "resumed")
    copies = [whole["encoder/2/all"].tobytes() for whole, *_ in results if "encoder/2/all" in whole]
    assert len(copies) > 1
    assert len(set(copies)) == 1
    for whole, resumed, issued in results:
        assert issued == results[0][2]
        assert {k: v.tobytes() for k, v in whole.items()} == {
            k: v.tobytes() for k, v in resumed.items()
        }


def test_it_learns_the_toy_task(base):
    assert len(base.scores) == 6
    assert min(row.bleu for row in base.scores) > 80


def test_a_language_joins_a_group_or_starts_one_and_nothing_else_moves(corpus, base, tmp_path):
    czech = adding(corpus, base, tmp_path / "cs", "cs", steps=200, groups={"west": ["cs"]})
    ukrainian = adding(corpus, base, tmp_path / "uk", "uk", groups={"east": ["uk"]})
    assert min(row.bleu for row in czech.scores if row.kind == "supervised") > 50
    for run, code, more in ((czech, "cs", []), (ukrainian, "uk", ["encoder/0/east"])):
        diff = raymt.diff(base, run)
        own = [f"adapter/decoder/{code}", f"adapter/encoder/{code}", f"embedding/{code}"]
        assert diff.modules == {"changed": [], "added": own + more, "removed": []}
        assert (diff.affected, diff.unchanged) == ([], 6)

    merged = raymt.merge([czech, ukrainian], tmp_path / "merged")
    assert raymt.info(merged).model["groups"] == {"west": ["de", "fr", "cs"], "east": ["uk"]}
    assert not raymt.diff(czech, merged).affected
    assert not raymt.diff(ukrainian, merged).affected
    assert "Group `west`: `de`, `fr`, `cs`." in (merged / "README.md").read_text()


def test_an_old_language_cannot_change_its_group(corpus, base, tmp_path):
    with pytest.raises(RaymtError, match=r"its group is called en.*model.groups.en=CODE"):
        adding(corpus, base, tmp_path, "cs", groups={"new": ["en", "cs"]})


def test_auto_groups_alike_languages_and_is_kept_on_resuming(corpus, tmp_path, monkeypatch):
    """de-CH is German with one word changed."""
    for code in ("en", "de", "fr", "de-CH"):
        text = (corpus / f"train.{code[:2]}").read_text()
        (tmp_path / f"train.{code}").write_text(
            text.replace("zwei", "zwo") if "-" in code else text
        )
    model = {"encoder_sharing": "group", "groups": "auto"}
    tree = toy.brief(tmp_path, tmp_path / "run", model=model, languages=["en", "de", "fr"])
    base = raymt.train(tree)
    assert raymt.info(base).model["groups"] == {}
    added = toy.brief(
        tmp_path, tmp_path / "added", base=str(base.folder), languages=["en", "de-CH"]
    )
    added["model"]["groups"] = "auto"
    assert "are {de: [de, de-CH]}. In no group: en, fr." in " ".join(raymt.plan(added).notes)
    raymt.add_language(added)

    monkeypatch.setattr("raymt.planning.corpora.propose", lambda *_: {"other": ("de-CH",)})
    longer = raymt.add_language(added, ["train.steps=8"])
    assert raymt.info(longer).model["groups"] == {"de": ["de", "de-CH"]}


def test_resuming_with_other_groups_is_refused(base):
    with pytest.raises(RaymtError, match=r"model.groups.more was null"):
        raymt.train(base.folder / "config.yaml", ["model.groups.more=en"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.encoder_sharing=all,group", "has 2 entries, and model.encoder_layers is 3"),
        ("model.decoder_sharing=family", "cannot be 'family'"),
        ("model.groups.east=de", "'de' comes twice"),
        ("model.groups.West=en", "Two groups"),
        ("model.groups.a/b=en", "cannot name a group"),
        ("model.groups=[de,fr]", "must be auto, or named lists"),
        ("model.groups.de=cs", "that language is in the group west"),
        ("model.architecture=cpg", "belongs to the modular architecture"),
        ("model.backbone=lstm", "Only a Transformer's layers"),
        ("model.adapter_width=-1", "from 0 to 100000"),
    ],
)
def test_mistakes_are_named(corpus, tmp_path, override, message):
    with pytest.raises(RaymtError, match=message):
        toy.load_config(toy.config(corpus, tmp_path, model=MIXED), [override])
