"""The manual's reference tables are the public interface, so the code must match them exactly."""

import dataclasses
import inspect
import operator
import re
import typing
from pathlib import Path

import pytest
import toy
import typer

import raymt
from raymt.cli.main import app
from raymt.config import load_study
from raymt.config import study_schema as study
from raymt.config.convert import convert
from raymt.config.schema import Config, Corpus
from raymt.config.trees import flatten

ROOT = Path(__file__).parents[2]
MINIMAL = {"languages": ["en", "de"], "output": "out", "data": {"train": ["train.{lang}"]}}


def rows(page, section=""):
    """Return the rows of a section's tables: the other cells, by the code in the first."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    text = text.partition(f"## {section}\n")[2].partition("\n## ")[0] if section else text
    found = re.findall(r"^\| `([^`]+)` \|(.*)\|$", text, re.MULTILINE)
    return {key: [cell.strip() for cell in rest.split("|")] for key, rest in found}


def code_in(text):
    return set(re.findall(r"`([^`]+)`", text))


def is_default(cell, default):
    """Return whether a cell gives this default. One that is unset must be given in words."""
    if default in (None, (), {}):
        return not re.fullmatch(r"`?([\d.]+|true|false)`?", cell)
    return convert(type(default), cell.strip("`"), cell) == default


def test_the_settings_and_their_defaults():
    documented = rows("reference/configuration.md")
    defaults = flatten(dataclasses.asdict(toy.load_config(MINIMAL))) | vars(Corpus("train.{lang}"))
    defaults |= {"data.new_pieces": {}, "model.groups": {}}  # which have no keys to flatten
    assert documented.keys() == defaults.keys()
    assert {key for key in defaults if not documented[key][0]} == {
        *("languages", "output", "base", "data.train", "data.root", "path")
    }
    for key, default in defaults.items():
        if documented[key][0] and key != "model.joint_vocabulary":
            assert is_default(documented[key][0], default), key


def test_the_choices_of_each_setting():
    documented, sections = rows("reference/configuration.md"), typing.get_type_hints(Config).items()
    kinds = {f"{name}.": kind for name, kind in sections if dataclasses.is_dataclass(kind)}
    for prefix, kind in (kinds | {"": Corpus}).items():
        for name, hint in typing.get_type_hints(kind).items():
            if typing.get_origin(hint) is typing.Literal:
                assert set(typing.get_args(hint)) == code_in(" ".join(documented[prefix + name]))


def test_the_presets():
    page = (ROOT / "docs/reference/configuration.md").read_text(encoding="utf-8")
    found = re.findall(r"^\| (Transformer|LSTM) `(\w+)` \|(.*)$", page, re.MULTILINE)
    assert len(found) == 7
    for backbone, preset, cells in found:
        chosen = {"model": {"backbone": backbone.lower(), "preset": preset, "recipe": "papers"}}
        config = toy.load_config(MINIMAL | chosen)
        model, train = config.model, config.train
        values = [model.encoder_layers, model.decoder_layers, model.width]
        values += [model.heads, model.feed_forward] if backbone == "Transformer" else []
        values += [model.dropout, config.data.vocab_size, train.steps]
        values += [train.accumulate] if train.accumulate > 1 else []
        values += [train.batch_tokens, train.learning_rate, *filter(None, [train.warmup])]
        assert list(map(float, re.findall(r"[\d.]+", cells.replace(",", "")))) == values
        decay = {"linear": "linear", "inverse_sqrt": "inverse square root", "none": "constant"}
        assert cells.endswith(f", {decay[train.decay]} |")
        assert ("AMSGrad" in cells) == train.amsgrad


def test_the_keys_of_a_study():
    own = {*load_study._WHOLE, *load_study._OF_A_FILE, *load_study._OF_A_RUN}
    assert {*rows("guides/studies.md", "Runs"), "report"} == own - typing.get_type_hints(
        Config
    ).keys()
    assert is_default(rows("guides/studies.md", "Runs")["parallel"][0], study.Study.parallel)
    documented = rows("guides/studies.md", "The report")
    for key, default in vars(study.ReportSettings()).items():
        assert is_default(documented[f"report.{key}"][0], default), key
    assert set(documented) == {f"report.{key}" for key in vars(study.ReportSettings())}
    parts = {
        "tables": study.TableSettings,
        "probes": study.ProbeSettings,
        "maps": study.MapSettings,
    }
    for name, kind in parts.items():
        keys = {field.name for field in dataclasses.fields(kind)}
        assert keys <= code_in(documented[f"report.{name}"][1])


def test_the_commands_and_their_options():
    def options(group, prefix=""):
        for name, command in group.commands.items():
            if hasattr(command, "commands"):
                yield from options(command, f"{name} ")
            else:
                flags = [flag for one in command.params for flag in one.opts + one.secondary_opts]
                yield prefix + name, {flag for flag in flags if flag.startswith("--")}

    documented = {
        re.match(r"[a-z -]+", usage)[0].strip(): code_in(cells[0])
        for usage, cells in rows("reference/commands.md").items()
        if cells[1:]  # the table of JSON has no third column
    }
    assert documented == dict(options(typer.main.get_command(app)))


def test_the_python_calls():
    documented = {call.partition("(")[0]: call for call in rows("reference/python.md", "Calls")}
    for name, call in documented.items():
        parameters = inspect.signature(operator.attrgetter(name)(raymt)).parameters.values()
        words = [p.name + "=" * (p.default is not p.empty) for p in parameters if p.name != "self"]
        if named := sum(p.kind is p.KEYWORD_ONLY for p in parameters):
            words.insert(-named, "*")
        assert call == f"{name}({', '.join(words)})"
    methods = {f"Translator.{name}" for name in dir(raymt.Translator) if name[0] != "_"}
    assert {*raymt.__all__, *methods} - documented.keys() == {
        *("Run", "RaymtError", "results", "__version__"),
        *("Translator.languages", "Translator.directions"),
    }


def test_the_attributes_of_the_results():
    documented = rows("reference/python.md", "Results")
    assert {*documented, "Result"} == set(raymt.results.__all__)
    for name, cells in documented.items():
        kind = getattr(raymt.results, name)
        computed = {key for key, value in vars(kind).items() if isinstance(value, property)}
        assert code_in(cells[0]) == {*typing.get_type_hints(kind), *computed}, name


def test_the_fields_of_json():
    """test_releases.py checks that real results have exactly the annotated fields."""
    calls = {name: name for name in "plan doctor train evaluate info diff probe study".split()}
    calls["data check"] = "check_data"
    returned = {
        command: typing.get_type_hints(getattr(raymt, call))["return"]
        for command, call in calls.items()
    }
    documented = {
        name: code_in(cells[0]) for name, cells in rows("reference/commands.md", "JSON").items()
    }
    assert documented == {name: set(typing.get_type_hints(kind)) for name, kind in returned.items()}


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: page.relative_to(ROOT).as_posix(),
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text(errors="replace")  # or a picture
        titles = (title.lower() for title in re.findall(r"^#+ (.*)", text, re.MULTILINE))
        assert anchor in {"", *(re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles)}
