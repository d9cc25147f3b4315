"""Augmented training: what it does to batches, that it is reproducible, and what it teaches."""

from collections import Counter

import numpy as np
import pytest
import ranks
import toy

import raymt
from raymt.data import stand_ins
from raymt.data.stand_ins import CLOSERS, HINT, OPENERS, SINGLES
from raymt.storage.model_folder import StoredModel
from raymt.training.worker import Worker

AUGMENTED = {"augment": 0.6, "directions": ["en-de"]}


def batches(corpus, folder, count, **train):
    """Yield en-de batches as text, each as its plain pairs and its augmented ones."""
    plan = toy.plan_of(toy.config(corpus, folder, languages=["en", "de"], train=AUGMENTED | train))
    worker, ((key, _),) = Worker(plan, ranks.alone()), plan.tasks[0].corpora
    en, de = map(worker.vocabulary, ("en", "de"))
    for number in range(count):
        plain = worker.reader.get_stream(key).batch(number)
        yield [
            list(
                zip(
                    map(en.decode, b.source.tolist()),
                    map(de.decode, b.target.tolist()),
                    strict=True,
                )
            )
            for b in (plain, worker.reader.get_augmenter(key, ("en", "de")).augment(plain, number))
        ]


def test_stand_ins_go_to_words_that_translate_each_other(corpus, tmp_path):
    german = dict(zip(toy.WORDS["en"], toy.WORDS["de"], strict=True))
    seen = Counter()
    for plain, augmented in batches(corpus, tmp_path, 60):
        seen["joined"] += len(augmented) < len(plain)
        for source, target in augmented:
            seen.update(stand_ins.STAND_IN.findall(source))
            words = stand_ins.STAND_IN.sub(r" \1 ", source).split()
            if not {*words} <= {*german, *stand_ins.WRITTEN, HINT, *german.values()}:
                seen["misspelled"] += 1
            elif HINT not in words:
                expected = [german.get(word, word) for word in words]
                assert stand_ins.STAND_IN.sub(r" \1 ", target).split() == expected
            else:
                term, _, hint = words[words.index(HINT) - 1 :][:3]
                assert german[term] == hint
                assert hint in target and HINT not in target
    assert all(seen[kind] for kind in [*SINGLES, *OPENERS, *CLOSERS, HINT, "joined", "misspelled"])


def test_a_corpuss_own_spans_become_stand_ins(tmp_path):
    pairs = {
        "en": ["Give %1$s <b>to</b> {name}.", "Only %s here."],
        "de": ["Gib {name} <b>nun</b> %1$s.", "Nur hier."],
    }
    for code, lines in pairs.items():
        (tmp_path / f"train.{code}").write_text("\n".join(lines * 20))
        (tmp_path / f"valid.{code}").write_text(toy.WORDS[code][0])
    found = {p for _, own in batches(tmp_path, tmp_path / "run", 12, augment=1e-9) for p in own}
    masked = "Give\x04\x0e to\x0f\x05.", "Gib\x05\x0e nun\x0f\x04."
    assert found == {masked, *zip(*pairs.values(), strict=True)}


def test_the_weights_are_the_same_on_two_workers_and_after_a_resume(corpus, tmp_path):
    train = {"augment": 0.6, "checkpoint_every": 3}
    trees = [toy.brief(corpus, tmp_path / name, train=train) for name in ("whole", "resumed")]
    toy.interrupt(trees[1], after=4)
    whole, resumed = (toy.modules_of(raymt.train(tree)) for tree in trees)
    assert whole == resumed
    assert whole != toy.modules_of(raymt.train(toy.brief(corpus, tmp_path / "plain")))

    cluster = {"replicas": "never"}
    plans = [
        toy.plan_of(toy.brief(corpus, tmp_path / name, train=train, cluster=cluster))
        for name in ("one", "two")
    ]
    alone = ranks.train(ranks.alone(), plans[0])
    for share in ranks.on_ranks(2, ranks.train, plans[1]):
        assert share
        assert all(np.array_equal(weights, alone[name]) for name, weights in share.items())


@pytest.fixture(scope="module")
def taught(corpus, tmp_path_factory):
    train = AUGMENTED | {
        "steps": 300,
        "batch_tokens": 300,
        "learning_rate": 0.01,
        "warmup": 40,
        "lexicon_start": True,
    }
    changes = {"languages": ["en", "de"], "train": train, "data": {"valid": []}}
    return raymt.train(toy.config(corpus, tmp_path_factory.mktemp("taught"), **changes))


def test_a_model_and_its_export_copy_stand_ins_without_repair(taught, tmp_path):
    lines = {
        "one <b>two</b> six nine": "eins <b>zwei</b> sechs neun",
        "two %s seven ten": "zwei %s sieben zehn",
        "three four eleven": "drei vier elf",
    }
    for model in (taught, raymt.export(taught, "en", "de", tmp_path / "export")):
        translator = raymt.Translator(model)
        assert translator.translate(list(lines), "en", "de", beam=2) == list(lines.values())
        assert translator.repaired_lines == 0


def test_a_model_records_which_modules_know_stand_ins(taught, trained, corpus, tmp_path):
    def extended(call, name, base, codes, **train):
        tree = toy.brief(
            corpus, tmp_path / name, base=str(base.folder), languages=codes, train=train
        )
        return StoredModel(call(tree))

    adding = {"augment": 0.2, "directions": ["cs-de"], "bridge": "none"}
    assert extended(raymt.add_language, "a", taught, ["de", "cs"], **adding).knows_stand_ins(
        ("cs", "de")
    )
    assert not extended(raymt.add_language, "b", trained, ["de", "cs"], **adding).manifest.augmented
    tuned = extended(raymt.finetune, "c", taught, ["en", "de"], augment=0.0, directions=["en-de"])
    assert not tuned.knows_stand_ins(("en", "de"))
