"""Every corpus format in the command line, in training and in scoring."""

import samples
import toy
from samples import tmx

import raymt


def test_cat_prints_the_rows_that_have_two_languages(tmp_path):
    (tmp_path / "a.tmx").write_text(
        tmx({"de": "Tu\u0308r", "en": "Door"}, {"en": "x"}, {"fr": "a", "de": "b"})
    )
    done = toy.cli("data", "cat", tmp_path / "a.tmx", "--languages", "en,de,fr,no")
    assert done.stdout == '{"en": "Door", "de": "Tür"}\n{"de": "b", "fr": "a"}\n'


def test_every_format_trains_and_scores_alike(corpus, trained, tmp_path):
    def rows(split):
        return list(raymt.read_corpus(corpus / f"{split}.{{lang}}", ["en", "de"]))

    results = []
    for name in samples.FORMATS:
        (folder := tmp_path / name).mkdir()
        data = {"train": [samples.write(name, folder, rows("train")[:100])]}
        run = raymt.train(toy.brief(corpus, folder / "run", languages=["en", "de"], data=data))
        scores = raymt.evaluate(trained, samples.write(name, folder, rows("test")[:5]), beam=1)
        results.append((toy.modules_of(run), scores["directions"]))
    assert all(result == results[0] for result in results)
