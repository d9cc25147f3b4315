"""A model whose vocabularies number their special tokens otherwise, and each in its own way."""

import pytest
import ranks
import torch
import toy

from raymt.data import vocabulary
from raymt.data.vocabulary import DEFAULT_IDS, SpecialIds
from raymt.training.step import Step
from raymt.training.validation import Validator
from raymt.training.worker import Worker

IDS = {"en": SpecialIds(3, 2, 1, 0), "de": SpecialIds(1, 3, 0, 2)}


def renumbered(name, flat, worker):
    """A module's weights or gradient, with an embedding's special rows moved to their new ids."""
    kind, code = name.split("/")
    if kind != "embedding":
        return flat
    old = flat.view(len(worker.vocabulary(code)), -1)
    new = old.clone()
    for token in ("pad_id", "unk_id", "bos_id", "eos_id"):
        new[getattr(IDS[code], token)] = old[getattr(DEFAULT_IDS, token)]
    return new.flatten()


@pytest.mark.parametrize("pack_tokens", [0, "auto"], ids=["plain", "packed"])
def test_other_special_ids_give_the_same_gradients_and_translations(
    corpus, tmp_path, monkeypatch, pack_tokens
):
    train = {"bridge": "denoise", "denoise_share": 1.0, "valid_lines": 8}
    changes = {"languages": ["en", "de"], "train": train, "cluster": {"pack_tokens": pack_tokens}}
    tree = toy.config(corpus, tmp_path / "run", **changes)
    ours = Worker(toy.plan_of(tree), ranks.alone())
    for number in range(30):  # so that translations end before their cap
        Step(ours, number).run()

    theirs = Worker(toy.plan_of(tree), ranks.alone())
    assert "denoise" in {task.kind for task in theirs.plan.schedule.tasks_in(0)}
    vocabularies = {}
    for code, ids in IDS.items():
        monkeypatch.setattr(vocabulary, "DEFAULT_IDS", ids)
        lines, data = toy.lines(corpus / f"train.{code}"), toy.load_config(tree).data
        found = vocabulary.train_vocabulary(code, lines, data.vocab_size, data.vocab_type)
        assert found.pieces[4:] == ours.vocabulary(code).pieces[4:]
        vocabularies[code] = found
    monkeypatch.undo()
    theirs.vocabulary = vocabularies.__getitem__
    theirs.architecture.special_ids = {code: v.special_ids for code, v in vocabularies.items()}
    assert theirs.architecture.special_ids == IDS
    for name, module in ours.modules.items():
        theirs.modules[name].set_weights(renumbered(name, module.flat, ours))

    expected = {n: renumbered(n, grad, ours) for n, grad in Step(ours, 0).gradients().items()}
    torch.testing.assert_close(Step(theirs, 0).gradients(), expected, atol=2e-6, rtol=1e-4)
    before, after = (Validator(worker, None).run() for worker in (ours, theirs))
    assert after.loss == pytest.approx(before.loss, rel=1e-5)
    assert after.details["samples"] == before.details["samples"]
