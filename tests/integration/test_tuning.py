"""Fine-tuning one direction or a domain with adapters, and growing a vocabulary."""

import live_server
import pytest
import toy

import raymt
from raymt import RaymtError, Translator
from raymt.storage.model_folder import StoredModel


def tuning(corpus, base, output, **train):
    train = {"steps": 80, "warmup": 10, "learning_rate": 0.01} | train
    return toy.config(corpus, output, base=str(base), languages=["en", "de"], train=train)


def with_german(corpus, folder, change):
    """Write the toy corpus with other German text."""
    for split in ("train", "valid"):
        for code in ("en", "de"):
            text = (corpus / f"{split}.{code}").read_text()
            (folder / f"{split}.{code}").write_text(change(text) if code == "de" else text)
    return folder


@pytest.fixture(scope="module")
def swapped(corpus, tmp_path_factory):
    """A domain in which `two` is `drei`, so that tuning on it shows."""
    return with_german(
        corpus, tmp_path_factory.mktemp("swapped"), lambda t: t.replace("zwei", "drei")
    )


@pytest.fixture(scope="module")
def odd(swapped, trained):
    tree = tuning(swapped, trained.folder, swapped / "run", adapter="odd", directions=["en-de"])
    return raymt.finetune(tree)


def outputs(model, corpus, **options):
    """Return each direction's translations with their scores, which any change would move."""
    translator = Translator(model)
    return {
        (a, b): translator.n_best(toy.lines(corpus / f"test.{a}")[:4], a, b, 2, **options)
        for a, b in translator.directions
    }


def test_a_directions_adapters_change_that_direction_alone(corpus, swapped, trained, tmp_path):
    tree = tuning(swapped, trained.folder, tmp_path, adapter="direction", directions=["en-de"])
    run = raymt.finetune(tree)
    (before,), (after,) = run.scores_before, run.scores
    assert after.bleu > before.bleu + 10
    assert Translator(run).translate("one two five", "en", "de") == "eins drei fünf"
    old, new = outputs(trained, corpus), outputs(run, corpus)
    assert [direction for direction in old if old[direction] != new[direction]] == [("en", "de")]
    diff = raymt.diff(trained, run)
    added = ["direction/decoder/en/de", "direction/encoder/en/de"]
    assert diff.modules == {"changed": [], "added": added, "removed": []}
    assert [(row.source, row.target) for row in diff.affected] == [("en", "de")]


def test_a_domain_changes_nothing_until_it_is_chosen(corpus, trained, odd):
    assert not raymt.diff(trained, odd).affected
    assert outputs(trained, corpus) == outputs(odd, corpus)
    assert odd.scores[0].bleu > odd.scores_before[0].bleu + 10
    assert raymt.info(odd).domains == {"odd": [{"source": "en", "target": "de"}]}
    card = (odd.folder / "model/README.md").read_text()
    assert card.index("They need `--domain odd`") < card.index(f"{odd.scores[0].bleu:.2f}")
    translator = Translator(odd)
    assert translator.translate("one two five", "en", "de", domain="odd") == "eins drei fünf"
    assert translator.translate("one two five", "en", "de") == "eins zwei fünf"
    assert (
        translator.translate("un deux cinq", "fr", "de", via="en", domain="odd") == "eins drei fünf"
    )
    with pytest.raises(RaymtError, match="no adapters for fr-de, only for en-de"):
        translator.translate("un", "fr", "de", domain="odd")
    with pytest.raises(RaymtError, match=r"no domain 'even'. Its domains are: odd"):
        translator.translate("one", "en", "de", domain="even")


def test_a_domain_is_scored_exported_and_served(odd, tmp_path):
    (row,) = raymt.evaluate(odd, domain="odd", against=odd).directions
    assert (row.bleu, row.against.bleu) == (odd.scores[0].bleu, odd.scores_before[0].bleu)
    export = Translator(raymt.export(odd, "en", "de", tmp_path / "export", domain="odd"))
    assert export.translate("one two five", "en", "de") == "eins drei fünf"
    with live_server.in_a_thread(odd.folder) as client:
        assert client.translate("one two five") == "eins zwei fünf"
        assert client.translate("one two five", domain="odd") == "eins drei fünf"
        assert client.ask("one", domain="even").status_code == 400


def test_domains_merge_and_diff_sees_a_change_beneath_one(swapped, trained, odd, tmp_path):
    other = raymt.finetune(tuning(swapped, trained.folder, tmp_path / "b", adapter="b", steps=2))
    merged = raymt.merge([odd, other], tmp_path / "merged")
    assert {name: len(own) for name, own in raymt.info(merged).domains.items()} == {
        "b": 2,
        "odd": 1,
    }
    assert not raymt.diff(odd, merged).affected
    more = tuning(swapped, merged, tmp_path / "more", adapter="odd", steps=2, directions="en-de")
    (row,) = raymt.diff(merged, raymt.finetune(more)).affected
    assert row.reasons[0] == "domain/odd/encoder/en/de (in the domain odd)"
    assert raymt.diff(merged, trained).affected
    beneath = tuning(swapped, trained.folder, tmp_path / "c", adapter="direction", steps=2)
    with pytest.raises(RaymtError, match=r"domain odd of .* was trained without"):
        raymt.merge([odd, raymt.finetune(beneath)], tmp_path / "refused")


@pytest.mark.parametrize("train", [{"modules": ["decoder/de"]}, {"adapter": "direction"}])
def test_stale_adapters_are_refused_until_they_are_trained_again(swapped, odd, tmp_path, train):
    def finetune(base, name, **changes):
        tree = tuning(swapped, base.folder, tmp_path / name, steps=2, warmup=0, **changes)
        return raymt.finetune(tree, ["decode.beam=1"])

    stale = finetune(odd, "stale", directions=["en-de"], **train)
    later = finetune(stale, "later", adapter="other", directions=["en-de"])
    for call in (
        lambda: Translator(stale).translate("one", "en", "de", domain="odd"),
        lambda: Translator(later).translate("un", "fr", "de", via="en", domain="odd"),
        lambda: raymt.evaluate(stale, domain="odd"),
        lambda: raymt.export(stale, "en", "de", tmp_path / "export", domain="odd"),
    ):
        with pytest.raises(RaymtError, match="domain odd for en-de are stale"):
            call()
    with live_server.in_a_thread(stale.folder) as client:
        assert client.ask("one", domain="odd").status_code == 400
        assert client.ask("one").status_code == 200
    retrained = finetune(stale, "retrained", adapter="odd", directions=["en-de"])
    assert Translator(retrained).translate("one five six", "en", "de", domain="odd")


def test_a_fine_tune_of_other_modules_leaves_a_domain_usable(swapped, odd, tmp_path):
    run = raymt.finetune(tuning(swapped, odd.folder, tmp_path, steps=2, modules=["decoder/en"]))
    assert Translator(run).translate("one two five", "en", "de", domain="odd") == "eins drei fünf"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.modules=decoder/de", "Remove one of the two"),
        ("data.new_pieces.de=10", "Remove one of the two"),
        ("train.adapter=false", "must be none, direction"),
        ("train.bridge=pivot", "only directions with parallel data"),
        ("train.adapter=a/b", "cannot name a domain"),
    ],
)
def test_mistakes_are_named(corpus, trained, tmp_path, override, message):
    with pytest.raises(RaymtError, match=message):
        raymt.finetune(tuning(corpus, trained.folder, tmp_path, adapter="a"), [override])


def test_a_grown_vocabulary_keeps_its_ids_and_learns_the_new_words(corpus, trained, tmp_path):
    with_german(corpus, tmp_path, lambda text: text.replace("zwei", "двойка"))
    tree = tuning(tmp_path, trained.folder, tmp_path / "run", checkpoint_every=40)
    tree["data"]["new_pieces"] = {"de": 50}
    with pytest.raises(
        RaymtError, match="adds rows to embedding/de, which this run does not train"
    ):
        raymt.finetune(tree, ["train.modules=decoder/de"])
    both = ["languages=en,de,fr", "data.new_pieces.fr=5", f"data.root={corpus}"]
    with pytest.raises(RaymtError, match="too short to train that"):
        raymt.finetune(tree, [*both, "train.steps=1", "train.schedule=sequential"])
    toy.interrupt(tree, after=45, job=raymt.finetune)
    checkpoint = StoredModel(tmp_path / "run")
    run = raymt.finetune(tree)
    old, new = (StoredModel(model).vocabulary("de") for model in (trained, run))
    assert new.pieces[: len(old)] == old.pieces
    assert new.pieces == checkpoint.vocabulary("de").pieces
    assert [len(v.encode(["двойка"])[0]) for v in (old, new)] == [13, 1]
    assert Translator(run).translate("one two five", "en", "de") == "eins двойка fünf"
    assert raymt.diff(trained, run).vocabularies.changed == ["de"]
