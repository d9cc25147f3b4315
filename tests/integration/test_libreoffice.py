"""The scripts of the LibreOffice recipe, on made-up packages of the same layout."""

import itertools
import runpy
import shutil
from pathlib import Path

import pytest
import samples
import toy

SCRIPTS = Path(__file__).parents[2] / "configs/libreoffice"
NUMBERS = {"one": "eins", "two": "zwei", "three": "drei", "four": "vier", "five": "fünf"}
PAGES = {
    "en-US": '<p id="par_1">Click <span class="a">Save</span> in <a href="en-US/x.html">Tools</a>. '
    'Then wait.</p><p id="par_2" class="code">x = y</p>',
    "de": '<p id="par_1">In <a href="de/x.html">Extras</a> <span class="a">Sichern</span> wählen. '
    'Dann warten.</p><p id="par_2" class="code">x = z</p>',
}


@pytest.fixture
def data(tmp_path):
    """The folder that prepare.py writes. Every sentence comes twice, in two spellings."""
    script = runpy.run_path(str(SCRIPTS / "prepare.py"))
    script["HELD_OUT"].update(test=3, valid=3)
    messages = [(b"", b"Language: de\n"), (b"one %1 two", b"eins %1 zwei")]
    for words in itertools.permutations(NUMBERS, 3):
        english, german = " ".join(words), " ".join(map(NUMBERS.get, words))
        for form in ("_{}", "{}!"):
            messages.append((form.format(english).encode(), form.format(german).encode()))
    files = {f"{script['CATALOGUES']}/de/LC_MESSAGES/sw.mo": samples.mo(messages)}
    for code, page in PAGES.items():
        files[f"{script['HELP']}/{code}/text/a.html"] = f'<meta charset="utf-8">{page}'.encode()
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(content)
    script["main"](str(tmp_path), str(tmp_path / "data"), "de")
    return tmp_path / "data"


def test_the_data_is_aligned_and_split_by_english_sentence(data):
    sets = {
        name: dict(zip(*(toy.lines(data / f"{name}.{c}") for c in ("en", "de")), strict=True))
        for name in ("train", "valid", "test")
    }
    rows = sets["train"] | sets["valid"] | sets["test"]
    assert rows["Click <g1>Save</g1> in <g2>Tools</g2>."] == (
        "In <g2>Extras</g2> <g1>Sichern</g1> wählen."
    )
    assert rows["Then wait."] == "Dann warten."
    assert not any("_" in line or "=" in line for line in rows)
    train, valid, test = ({line.strip("!") for line in own} for own in sets.values())
    assert len(valid) == len(test) == 3
    assert not (train & valid or train & test or valid & test)


def test_a_language_can_be_cut_and_the_help_left_out(data):
    script = runpy.run_path(str(SCRIPTS / "prepare.py"))
    script["HELD_OUT"].update(test=3, valid=3)
    shutil.rmtree(data.parent / script["HELP"])
    script["main"](str(data.parent), str(data), "de:7")
    english, german = (toy.lines(data / f"train.{code}") for code in ("en", "de"))
    assert len(english) == len(german) > 50
    assert sum(map(bool, german)) == 7
    assert "Then wait." not in english


@pytest.mark.skipif(not shutil.which("msgfmt"), reason="needs gettext")
def test_the_score_has_each_direction_and_msgfmts_verdict(data, trained, capsys):
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(SCRIPTS / "score.py"))["main"](str(trained.folder), str(data))
    printed = capsys.readouterr().out
    assert not ended.value.code
    assert "| de-en | 3 |" in printed
    assert "en-fr: 1 of 1 PO files pass msgfmt" in printed
