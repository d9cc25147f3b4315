"""add-language, finetune, diff and merge change and report only the modules that they should."""

import json
import shutil

import numpy as np
import pytest
import ranks
import torch
import toy
from safetensors.numpy import load_file

import raymt
from raymt import RaymtError, Translator
from raymt.data.batching import pad
from raymt.model.forward import encode, mean_state
from raymt.planning.prepare import prepare
from raymt.planning.run_config import read_run_config
from raymt.planning.warm_start import write_warm_starts
from raymt.storage.model_folder import StoredModel
from raymt.training.step import Step
from raymt.training.worker import Worker

LEARNING = {"steps": 200, "warmup": 40, "bridge": "pivot", "pivot_share": 0.7}


def names(rows):
    return {f"{row['source']}-{row['target']}" for row in rows}


def add(corpus, base, output, *codes, **train):
    tree = toy.brief(corpus, output, base=str(base.folder), languages=["en", *codes], train=train)
    return raymt.add_language(tree)


@pytest.fixture(scope="module")
def czech(trained, corpus, tmp_path_factory):
    before = toy.files_of(trained.folder)
    output = tmp_path_factory.mktemp("added") / "cs"
    run = add(corpus, trained, output, "cs", **LEARNING)
    assert toy.files_of(trained.folder) == before
    return run


def test_a_language_is_added_and_the_old_ones_do_not_move(trained, czech, corpus, tmp_path):
    old, new = toy.modules_of(trained), toy.modules_of(czech)
    assert old.items() < new.items()
    assert set(new) - set(old) == {
        f"{kind}/cs.safetensors" for kind in ("embedding", "encoder", "decoder")
    }
    alone = Translator(shutil.copytree(czech.folder / "model", tmp_path / "alone"))
    for source, target in Translator(trained).directions:
        lines = ["xyz. " * 9, *toy.lines(corpus / f"test.{source}")]
        assert alone.translate(lines, source, target) == Translator(trained).translate(
            lines, source, target
        )
    assert (
        "All 6 old directions are unchanged" in toy.cli("diff", trained.folder, czech.folder).stdout
    )


def test_the_new_language_works_zero_shot(czech, corpus):
    rows = raymt.evaluate(czech, corpus / "test.{lang}")["directions"]
    zero_shot = [row for row in rows if row["kind"] == "zero-shot"]
    assert names(zero_shot) == {"cs-de", "cs-fr", "de-cs", "fr-cs"}
    for row in zero_shot:
        assert (row["bridge"], row["pivot"], row["wrong_language"]) == ("pivot", "en", 0)
        assert min(row["bleu"], row["pivot_bleu"]) > 80


def test_the_alignment_loss_draws_a_new_encoder_to_its_partner(trained, corpus, tmp_path):
    def distance(weight):
        train = {"steps": 60, "warmup": 10, "directions": ["cs-en"], "alignment": weight}
        model = StoredModel(add(corpus, trained, tmp_path / str(weight), "cs", **train))
        means = []
        for pair in (("cs", "en"), ("en", "de")):
            encoder = model.architecture.weights(
                model.architecture.half("encoder", pair), model.tensors
            )
            ids = model.vocabulary(pair[0]).encode(toy.lines(corpus / f"test.{pair[0]}"))
            source = torch.from_numpy(pad(ids))
            means.append(mean_state(encode(model.architecture.backbone, encoder, source), source))
        return (means[0] - means[1]).square().mean()

    assert distance(3) < 0.5 * distance(0)


def test_frozen_partners_get_no_dropout_gradient_or_optimiser(trained, corpus, tmp_path):
    tree = toy.brief(
        corpus,
        tmp_path,
        base=str(trained.folder),
        languages=["en", "cs"],
        train={"init_from": "de"},
    )
    prepared = prepare(read_run_config("add-language", tree, ()))
    write_warm_starts(prepared.warm_starts, prepared.run, prepared.corpora, prepared.run.base)
    worker = Worker(prepared.plan, ranks.alone())
    new = {"embedding/cs", "encoder/cs", "decoder/cs"}
    assert set(worker.modules) == new | {"embedding/en", "encoder/en", "decoder/en"}
    donor = load_file(trained.folder / "model/modules/encoder/de.safetensors")
    assert all(np.array_equal(t, donor[k]) for k, t in worker.modules["encoder/cs"].tensors.items())

    step = Step(worker, 0)
    for job, halves in enumerate(step.halves):
        for half in halves:
            frozen = half.vocabulary == "en"
            (dropout,) = step._create_dropouts(step.inputs.sources[job], half)
            assert (dropout.rate == 0) == frozen
            assert (step.weights.of(half).trainable_share == 0) == frozen
    step.run()
    assert {name for name, module in worker.modules.items() if module.state()} == new


def test_one_side_and_later_the_other(trained, corpus, tmp_path):
    reading = add(corpus, trained, tmp_path / "reading", "cs", directions=["cs-en"])
    assert names(raymt.diff(trained, reading)["added"]) == {"cs-en", "cs-de", "cs-fr"}
    difference = raymt.diff(reading, add(corpus, reading, tmp_path / "writing", "cs"))
    assert (difference["modules"]["added"], difference["affected"]) == (["decoder/cs"], [])


def test_several_languages_at_once_with_the_pivot_bridge(trained, corpus, tmp_path):
    directions = ["en-cs", "cs-en", "en-uk", "uk-en"]
    run = add(
        corpus, trained, tmp_path, "cs", "uk", bridge="pivot", directions=directions, steps=15
    )
    zero_shot = [row for row in raymt.info(run)["directions"] if row["kind"] == "zero-shot"]
    assert [row["bridge"] for row in zero_shot] == ["pivot"] * 10
    assert raymt.diff(trained, run)["affected"] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"languages": ["en", "de"]}, "needs data with a new language"),
        ({"languages": ["cs", "uk"], "train": {"directions": ["cs-uk"]}}, "No data pairs cs, uk"),
        ({"model": {"width": 64}}, "come from the base"),
        ({"train": {"init_from": "xx"}}, "en, de, fr"),
        ({"base": None}, "needs a model to start from"),
    ],
)
def test_add_language_refusals(trained, corpus, tmp_path, changes, message):
    tree = toy.config(
        corpus, tmp_path, **{"base": str(trained.folder), "languages": ["en", "cs"]} | changes
    )
    with pytest.raises(RaymtError, match=message):
        raymt.add_language(tree)


def test_the_base_cannot_be_the_output(trained, corpus):
    for output in (trained.folder, trained.folder / "inside"):
        with pytest.raises(RaymtError, match="never written to"):
            add(corpus, trained, output, "cs")


def test_finetune_changes_only_the_chosen_modules(trained, corpus, tmp_path, capsys):
    """The new domain swaps two German words."""
    for split in ("train", "valid"):
        shutil.copy(corpus / f"{split}.en", tmp_path)
        shutil.copy(corpus / f"{split}.fr", tmp_path)
        swap = {"eins": "zwei", "zwei": "eins"}
        text = [
            " ".join(swap.get(w, w) for w in line.split())
            for line in toy.lines(corpus / f"{split}.de")
        ]
        (tmp_path / f"{split}.de").write_text("\n".join(text))
    train = {"modules": ["decoder/de"], "directions": ["en-de"], "steps": 200}
    run = raymt.finetune(
        toy.config(tmp_path, tmp_path / "run", base=str(trained.folder), train=train)
    )
    messages = capsys.readouterr().err
    assert messages.index("affects: en-de, fr-de.") < messages.index("Step ")
    difference = raymt.diff(trained, run)
    assert difference["modules"]["changed"] == ["decoder/de"]
    assert (
        names(difference["affected"])
        == names(run.scores)
        == names(run.scores_before)
        == {"en-de", "fr-de"}
    )
    assert run.scores[0]["bleu"] > run.scores_before[0]["bleu"] + 20
    with pytest.raises(RaymtError, match="different bases"):
        raymt.merge([trained, run], tmp_path / "merged")


def test_diff_catches_one_flipped_bit(trained, tmp_path):
    copy = shutil.copytree(trained.folder / "model", tmp_path / "copy")
    path = copy / "modules/encoder/de.safetensors"
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    difference = json.loads(toy.cli("diff", trained.folder, copy, "--json", expect=1).stdout)
    assert difference["modules"]["changed"] == ["encoder/de"]
    assert names(difference["affected"]) == {"de-en", "de-fr"}


def test_diff_refuses_a_damaged_new_module(trained, czech, tmp_path):
    copy = shutil.copytree(czech.folder / "model", tmp_path / "copy")
    (copy / "modules/decoder/cs.safetensors").write_bytes(b"cut short")
    with pytest.raises(RaymtError, match=r"cs\.safetensors"):
        raymt.diff(trained, copy)


def test_diff_sees_vocabularies_settings_and_lost_directions(trained, czech, tmp_path):
    copy = shutil.copytree(trained.folder / "model", tmp_path / "copy")
    shutil.copy(copy / "vocabularies/en.model", copy / "vocabularies/fr.model")
    assert names(raymt.diff(trained, copy)["affected"]) == {"en-fr", "de-fr", "fr-en", "fr-de"}
    manifest = json.loads((copy / "manifest.json").read_text())
    toy.save(manifest | {"decode": {"beam": 2}}, copy / "manifest.json")
    difference = raymt.diff(trained, copy)
    assert (difference["settings"], difference["unchanged"]) == (
        {"decode.beam": {"old": 5, "new": 2}},
        0,
    )
    assert [row["reasons"] for row in raymt.diff(czech, trained)["affected"]] == [["removed"]] * 6


def test_merge(trained, czech, corpus, tmp_path):
    ukrainian = add(corpus, trained, tmp_path / "uk", "uk", **LEARNING)
    toy.cli("merge", czech.folder, ukrainian.folder, "-o", tmp_path / "merged")
    for part in (trained, czech, ukrainian):
        assert raymt.diff(part, tmp_path / "merged")["affected"] == []
    (row,) = raymt.evaluate(tmp_path / "merged", corpus / "test.{lang}", directions=["cs-uk"])[
        "directions"
    ]
    assert row["kind"] == "zero-shot"
    assert row["bleu"] > 30
    stranger = raymt.train(toy.brief(corpus, tmp_path / "other", languages=["cs", "uk"]))
    with pytest.raises(RaymtError, match="different bases"):
        raymt.merge([trained, stranger], tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("action", "languages", "train", "expected_beam", "affected_count"),
    [
        ("add_language", ["en", "cs"], {}, 5, 0),
        ("finetune", ["en", "de"], {"adapter": "legal"}, 5, 0),
        ("finetune", ["en", "de"], {"modules": ["decoder/de"]}, 5, 2),
        ("finetune", ["en", "de", "fr"], {}, 1, 6),
    ],
)
def test_decode_settings_do_not_change_untrained_directions(
    corpus, trained, tmp_path, action, languages, train, expected_beam, affected_count
):
    changes = {"base": str(trained.folder), "languages": languages, "train": train}
    run = getattr(raymt, action)(toy.brief(corpus, tmp_path, decode={"beam": 1}, **changes))
    assert raymt.info(run).decode["beam"] == expected_beam
    assert len(raymt.diff(trained, run).affected) == affected_count
