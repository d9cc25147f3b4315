"""Documents with a real model, through the Translator and the command."""

from pathlib import Path

import pytest
import typer
from babel.messages.pofile import read_po
from documents import SAMPLES, XLIFF_2

import raymt
from raymt import RaymtError
from raymt.cli.main import app


@pytest.fixture
def translate(trained, tmp_path):
    """Run the command on a file with this name and content, and return what it writes."""

    def run(name, content, *options):
        (tmp_path / name).write_bytes(content.encode())
        files = ["-i", str(tmp_path / name), "-o", str(tmp_path / "out")]
        arguments = ["translate", str(trained.folder), "--from=en", "--to=de", *files, *options]
        typer.main.get_command(app).main(arguments, standalone_mode=False)
        return (tmp_path / "out").read_bytes().decode()

    return run


@pytest.fixture
def run_command(trained, tmp_path, monkeypatch):
    """Run the command in `tmp_path`, with the given options."""
    monkeypatch.chdir(tmp_path)

    def run(*options):
        arguments = ["translate", str(trained.folder), "--from=en", "--to=de", *options]
        typer.main.get_command(app).main(arguments, standalone_mode=False)

    return run


REVIEWED_PO = """msgid ""
msgstr ""
"Content-Type: text/plain; charset=UTF-8\\n"
"Language: de\\n"
"Plural-Forms: nplurals=2; plural=n != 1;\\n"

# A translator's comment
msgid "one two three"
msgstr "Geprüft"

msgid "removed"
msgstr "Entfernt"
"""
NEW_ENTRY = '\nmsgid "four five six"\nmsgstr ""\n'


def read_translations(path):
    with Path(path).open("rb") as file:
        return {m.id: m.string for m in read_po(file, abort_invalid=True) if m.id}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_template_is_merged_into_an_existing_catalogue(run_command, newline):
    reviewed = REVIEWED_PO.replace("\n", newline).encode()
    Path("de.po").write_bytes(reviewed)
    Path("app.pot").write_text(f'msgid "one two three"\nmsgstr ""\n{NEW_ENTRY}')
    for _ in range(2):
        run_command("--format=po", "-i", "app.pot", "-o", "de.po")
        added = '\n#, fuzzy\nmsgid "four five six"\nmsgstr "vier fünf sechs"\n'
        assert Path("de.po").read_bytes() == reviewed + added.replace("\n", newline).encode()


def test_obsolete_and_changed_entries_keep_their_translations(run_command):
    Path("de.po").write_text(REVIEWED_PO + '\n#~ msgid "four five six"\n#~ msgstr "Alt"\n')
    plural = 'msgid "one two three"\nmsgid_plural "two four six"\nmsgstr[0] ""\nmsgstr[1] ""\n'
    Path("app.pot").write_text(plural + NEW_ENTRY)
    run_command("--format=po", "-i", "app.pot", "-o", "de.po")
    assert read_translations("de.po") == {
        ("one two three", "two four six"): ("eins zwei drei", "zwei vier sechs"),
        "removed": "Entfernt",
        "four five six": "Alt",
    }
    assert '# msgstr "Geprüft"' in Path("de.po").read_text()


def test_a_catalogue_is_updated_in_place(run_command):
    Path("de.po").write_text(REVIEWED_PO + NEW_ENTRY)
    run_command("--format=po", "-i", "de.po", "-o", "de.po")
    assert Path("de.po").read_text().startswith(REVIEWED_PO)
    assert read_translations("de.po")["four five six"] == "vier fünf sechs"
    Path("de.xlf").write_text(XLIFF_2)
    run_command("--format=xliff", "-i", "de.xlf", "-o", "de.xlf")
    assert Path("de.xlf").read_text().count("<target>") == 2


@pytest.mark.parametrize(
    ("file_format", "content", "output_name", "existing", "message"),
    [
        ("text", "one", "de.po", REVIEWED_PO, "would overwrite its translations"),
        ("po", NEW_ENTRY, "de.po", REVIEWED_PO + "msgid", "de.po, line 13 is not valid PO"),
        ("po", NEW_ENTRY, "fr.po", REVIEWED_PO.replace(": de", ": fr"), "translations into fr"),
        ("xliff", XLIFF_2.replace("Fertig", ""), "de.xlf", XLIFF_2, r"1 translation\(s\) that"),
    ],
    ids=["text", "invalid", "language", "xliff"],
)
def test_translations_that_cannot_be_merged_are_not_overwritten(
    run_command, file_format, content, output_name, existing, message
):
    Path("input").write_text(content)
    Path(output_name).write_text(existing)
    with pytest.raises(RaymtError, match=message):
        run_command(f"--format={file_format}", "-i", "input", "-o", output_name)
    assert Path(output_name).read_text() == existing


def test_a_catalogue_that_is_saved_during_translation_is_not_overwritten(run_command, monkeypatch):
    def save_and_copy(self, lines, *args, **kwargs):
        if lines:
            Path("de.po").write_text(REVIEWED_PO)
        return lines

    monkeypatch.setattr(raymt.Translator, "translate", save_and_copy)
    Path("de.po").write_text(REVIEWED_PO + NEW_ENTRY)
    with pytest.raises(RaymtError, match="was modified during the translation"):
        run_command("--format=po", "-i", "de.po", "-o", "de.po")
    assert Path("de.po").read_text() == REVIEWED_PO


def test_the_command_and_the_call_agree(trained, translate):
    page = "# one two three\r\n\r\n    one two three\r\n\r\n- **four five six**\r\n"
    done = raymt.Translator(trained).translate_document(page, "en", "de", "markdown")
    assert done == "# eins zwei drei\r\n\r\n    one two three\r\n\r\n- **vier fünf sechs**\r\n"
    assert translate("a.md", page, "--format=markdown") == done


@pytest.mark.parametrize("name", ["html", "xliff 1"])
def test_the_pipeline_keeps_the_tags_that_documents_use(trained, name, said):
    format, document = SAMPLES[name]
    done = raymt.Translator(trained).translate_document(document, "en", "de", format, beam=1)
    assert done != document
    assert "untranslated" not in said.text


def test_a_glossary_and_patterns_reach_the_model(translate, tmp_path, said):
    (tmp_path / "terms.tsv").write_text("en\tde\ntwo\tzwo\n")
    options = ["--glossary", str(tmp_path / "terms.tsv"), "--pattern=four", "--pattern=five"]
    words = translate("a.txt", "one two three four five", *options).split()
    assert {"zwo", "four", "five"} <= set(words)
    assert "1 line(s) needed repair" in said.text
    assert "%s" not in translate("a.txt", "one two %s three", "--protect=none")


def test_plain_text_keeps_its_indentation_and_line_ends(translate):
    template = "\t{}\r\n  \r\n    {}  \r\n{}\n"
    sources = ["one two three", "four five six", "two\xa0four six"]
    expected = template.format("eins zwei drei", "vier fünf sechs", "zwei\xa0vier sechs")
    assert translate("a.txt", template.format(*sources)) == expected


def test_each_repaired_line_or_entry_is_reported(translate, tmp_path, said):
    repaired = "one <b>two</b> three nine"
    translate("a.txt", "\n" * 70_000 + f"one two three\n{repaired}\n")
    (tmp_path / "out").unlink()
    output = translate("a.pot", f'{NEW_ENTRY}\nmsgid "{repaired}"\nmsgstr ""\n')
    line_number = output.split("\n").index(f'msgid "{repaired}"') + 1
    locations = [m.partition(": repaired")[0] for m in said.messages if ": repaired" in m]
    assert len(locations) == 2
    assert locations[0] == "Line 70002"
    assert locations[1].endswith(f"a.pot, output line {line_number}, column 1")


def test_the_suffix_selects_the_format_unless_it_is_given(translate):
    page = "<style>\nsix { color: red; }\n</style>\n<p>one two three</p>\n"
    assert translate("page.HTML", page) == page.replace("one two three", "eins zwei drei")
    for name in ("a.srt", "a.json"):
        assert translate(name, "one two three\n", "--format=text") == "eins zwei drei\n"
    assert translate("json", "one two three\n") == "eins zwei drei\n"


def test_the_output_suffix_selects_the_format_of_standard_input(run_command, monkeypatch):
    Path("input").write_text(NEW_ENTRY)
    with Path("input").open() as standard_input:
        monkeypatch.setattr("sys.stdin", standard_input)
        run_command("-o", "de.po")
    assert read_translations("de.po") == {"four five six": "vier fünf sechs"}


@pytest.mark.parametrize("name", ["en.json", "en.yml", "strings.xml", "a.csv.gz", "a.docx"])
def test_an_unsupported_structured_format_is_refused(translate, tmp_path, name):
    with pytest.raises(RaymtError, match=r"cannot write \.\w+ files.*--format text"):
        translate(name, '{"one": "two"}')
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format=xliff"], "a.txt is not valid XML"),
        (["--format=pot"], "Did you mean 'po'"),
        (["--format=html", "--n-best=2"], "Leave out --n-best"),
    ],
)
def test_an_error_leaves_the_output_as_it_was(translate, tmp_path, options, message):
    (tmp_path / "out").write_text(before := "<xliff/>")
    with pytest.raises(RaymtError, match=message):
        translate("a.txt", "<xliff>", *options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.txt", "out"]
    assert (tmp_path / "out").read_text() == before
