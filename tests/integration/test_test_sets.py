"""Several test sets are scored separately, and no repeated option is dropped."""

import json

import pytest
import toy
from typer.testing import CliRunner

import raymt
from raymt import RaymtError
from raymt.cli.main import app


@pytest.fixture
def short_corpus(corpus, tmp_path):
    for code in ("en", "de"):
        (tmp_path / f"short.{code}").write_text("\n".join(toy.lines(corpus / f"valid.{code}")[:3]))
    return str(tmp_path / "short.{lang}")


def test_each_data_option_gets_its_own_rows_and_files(corpus, trained, short_corpus, tmp_path):
    options = [f"--data={corpus}/test.{{lang}}", f"--data={short_corpus}", "--beam=1", "--json"]
    options += ["--directions=en-de,en-fr", f"--save={tmp_path / 'saved'}"]
    result = CliRunner().invoke(app, ["evaluate", str(trained.folder), *options])
    rows = json.loads(result.stdout)["directions"]
    assert [(row["test_set"], row["target"], row["lines"]) for row in rows] == [
        ("test", "de", 40),
        ("test", "fr", 40),
        ("short", "de", 3),
    ]
    for name, line_count in (("test", 40), ("short", 3)):
        assert len(toy.lines(tmp_path / "saved" / name / "en-de.translation")) == line_count


def test_a_run_scores_each_test_set(corpus, short_corpus, tmp_path):
    data = {"test": ["test.{lang}", short_corpus]}
    changes = {"languages": ["en", "de"], "train": {"directions": ["en-de"]}, "decode": {"beam": 1}}
    run = raymt.train(toy.brief(corpus, tmp_path / "run", data=data, **changes))
    assert [(row.test_set, row.lines) for row in run.scores] == [("test", 40), ("short", 3)]
    assert raymt.evaluate(run).directions == run.scores
    card = (run.folder / "model/README.md").read_text()
    assert "| `en-de/test` | supervised | 40 |" in card
    assert "| `en-de/short` | supervised | 3 |" in card


def test_saving_beside_another_sets_pivot_output_is_refused(trained, short_corpus, tmp_path):
    options = {"directions": "en-de", "beam": 1, "save": tmp_path / "saved"}
    raymt.evaluate(trained, via="fr", **options)
    raymt.evaluate(trained, **options)
    before = toy.files_of(tmp_path / "saved")
    with pytest.raises(RaymtError, match=r"via-fr\.translation belongs to another test set"):
        raymt.evaluate(trained, short_corpus, **options)
    assert toy.files_of(tmp_path / "saved") == before


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("translate model --from en --to de --to fr", "--to"),
        ("translate model --from en --to de -i a --input b", "--input"),
        ("evaluate model --glossary a --glossary b", "--glossary"),
        ("import model -o a --languages en --languages de", "--languages"),
        ("data cat a --languages en,de --codes en=a --codes de=b", "--codes"),
    ],
)
def test_a_repeated_single_valued_option_is_refused(command, option):
    result = CliRunner().invoke(app, command.split())
    assert result.exit_code == 2
    assert f"{option} takes one value, but is given 2 times" in result.stderr
