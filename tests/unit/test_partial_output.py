"""A stopped translation resumes only into the same input and settings, and loses no output."""

import shutil

import pytest

from raymt.cli import resuming
from raymt.cli.resuming import RECORD, TEXT, resumable
from raymt.cli.streams import map_lines
from raymt.errors import RaymtError

LINES = [f"line {number} é" if number % 4 else "" for number in range(10)]
WHOLE = "".join(f"{line.upper()}\n" for line in LINES)
SETTINGS = {"MODEL": "one", "--beam": "5"}


def run(path, lines=LINES, size=3, stop=None, settings=SETTINGS):
    """Upper-case groups of `size` lines, stop after `stop` groups, and return the lines done."""
    groups, done = (lines[start : start + size] for start in range(0, len(lines), size)), []
    with resumable(path, settings, "runs/a/checkpoints/step-000100") as output:
        for number, group in enumerate(output.skip_done(groups, "in.txt")):
            if number == stop:
                raise KeyboardInterrupt
            output.append(group, [line.upper() for line in group], 1)
            done += group
    return done, output.progress.repaired


@pytest.fixture
def stopped(tmp_path):
    """An output with older content, whose translation was stopped after six lines."""
    (path := tmp_path / "out").write_text("older")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt):
        run(path, stop=2)
    assert path.read_text() == "older"
    return path


def folder_of(path):
    return path.with_name("out.partial")


@pytest.mark.parametrize(("size", "groups"), [(3, 2), (4, 2), (1, 4), (20, 1)])
def test_it_resumes_however_the_lines_are_grouped(stopped, size, groups):
    with (folder_of(stopped) / TEXT).open("ab") as file:
        file.write(b"what a kill left of a li\xc3")
    assert run(stopped, size=size) == (LINES[6:], 2 + groups)
    assert stopped.read_text(encoding="utf-8") == WHOLE
    assert stopped.stat().st_mode & 0o777 == 0o640
    assert list(stopped.parent.iterdir()) == [stopped]


def test_a_kill_loses_only_what_came_after_the_last_record(tmp_path, monkeypatch):
    monkeypatch.setattr(resuming, "_SAVE_SECONDS", 1e6)
    with resumable(tmp_path / "first", SETTINGS, "") as output:
        for group in output.skip_done(iter([LINES[:2], LINES[2:5]]), ""):
            output.append(group, [line.upper() for line in group], 0)
        shutil.copytree(tmp_path / "first.partial", tmp_path / "out.partial")
    assert run(tmp_path / "out")[0] == LINES[2:]
    assert (tmp_path / "out").read_text(encoding="utf-8") == WHOLE


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lines": ["other", *LINES[1:]]}, "first 6 lines of in.txt are not those"),
        ({"lines": LINES[:5]}, "first 6 lines of in.txt are not those"),
        ({"settings": SETTINGS | {"--beam": "1"}}, "with another --beam. Give the same"),
        ({"settings": SETTINGS | {"MODEL": "two"}}, r"MODEL \(it began with .*step-000100\)"),
    ],
)
def test_a_change_is_refused_and_nothing_is_lost(stopped, change, message):
    with pytest.raises(RaymtError, match=f"{message}.* delete that folder"):
        run(stopped, **change)
    assert stopped.read_text() == "older"
    assert run(stopped)[0] == LINES[6:]


def test_lines_that_were_not_reached_may_be_mended(stopped):
    run(stopped, [*LINES[:9], "mended"])
    assert stopped.read_text(encoding="utf-8") == WHOLE.replace("LINE 9 É", "MENDED")


@pytest.mark.parametrize("name", [TEXT, RECORD])
def test_damage_is_refused(stopped, name):
    file = folder_of(stopped) / name
    file.write_bytes(damaged := file.read_bytes()[:-3])
    with pytest.raises(RaymtError, match=f"its {name} .* damaged"):
        run(stopped)
    assert file.read_bytes() == damaged


def test_a_second_writer_is_refused_with_or_without_workers(tmp_path):
    (source := tmp_path / "in").write_text("a\n")
    with resumable(path := tmp_path / "out", SETTINGS, "") as output:
        output.skip_done(iter([]), "")
        output.append(["a"], ["first"], 0)
        for second in (lambda: run(path), lambda: map_lines(list, source, path, "utf-8")):
            with pytest.raises(RaymtError, match="Another `raymt translate` is writing"):
                second()
    assert path.read_text() == "first\n"


def test_a_stop_before_any_line_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "out", stop=0)
    assert not list(tmp_path.iterdir())


def test_the_users_own_files_stay(tmp_path):
    (mine := tmp_path / "out.partial").write_text("mine")
    with pytest.raises(RaymtError, match="Move it away"):
        run(tmp_path / "out")
    assert mine.read_text() == "mine"
    (notes := tmp_path / "other.partial" / "notes").parent.mkdir()
    notes.touch()
    run(tmp_path / "other")
    assert list(notes.parent.iterdir()) == [notes]
