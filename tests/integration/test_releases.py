"""Programs written against a release's documented interface run unchanged.

Each file in releases/ was recorded from that release. Later versions may add to the interface, but
everything in the file must stay true, so it is never edited.
"""

import copy
import dataclasses
import inspect
import json
import operator
import pickle
import typing
from pathlib import Path
from unittest import mock

import pytest
import toy
import typer
import yaml

import raymt
from raymt.cli.main import app
from raymt.cluster.checks.probes import Check
from raymt.config.load_study import load_study
from raymt.config.schema import Corpus
from raymt.config.trees import flatten

RECORDS = Path(__file__).with_name("releases")
RELEASES = {path.stem: json.loads(path.read_text()) for path in sorted(RECORDS.glob("*.json"))}
MINIMAL = {"languages": ["en", "de"], "output": "out", "data": {"train": ["train.{lang}"]}}

every_release = pytest.mark.parametrize("release", RELEASES.values(), ids=RELEASES)


def as_json(value):
    return json.loads(json.dumps(value, default=str))


def parameters_of(name):
    """Return a call's parameters as they are written, with a * before keyword-only ones."""
    parameters = inspect.signature(operator.attrgetter(name)(raymt)).parameters.values()
    return [
        "*" * (p.kind is p.KEYWORD_ONLY) + p.name + f"={p.default!r}" * (p.default is not p.empty)
        for p in parameters
    ]


def commands_of(group, prefix=""):
    """Yield each command with its parameters, as in `--output/-o=None` or `models...`."""
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands_of(command, f"{name} ")
            continue
        words = []
        for one in command.params:
            word = "/".join(sorted(one.opts + one.secondary_opts))
            word += "..." * (one.multiple or one.nargs < 0)
            words.append(word if one.required else f"{word}={one.default}")
        yield prefix + name, words


def commands():
    """Return the parameters of each command, with the arguments before the options."""
    found = commands_of(typer.main.get_command(app))
    return {name: sorted(words, key=lambda word: word[0] == "-") for name, words in found}


def default_settings():
    settings = flatten(
        dataclasses.asdict(toy.load_config(MINIMAL, ["model.recipe=papers"]))
    ) | vars(Corpus("a.{lang}"))
    return as_json(settings | {"output": "out", "data.train": []})  # these two have paths


def key_paths(value, path=""):
    """Return the place of every key in a JSON value, such as `.directions[].bleu`."""
    if isinstance(value, dict):
        own = {f"{path}.{key}": item for key, item in value.items()}
        return set(own).union(*(key_paths(item, place) for place, item in own.items()))
    items = value if isinstance(value, list) else ()
    return set().union(*(key_paths(item, f"{path}[]") for item in items))


@mock.patch("raymt.evaluation.probing.accuracy.CLASSIFIERS", 1)  # one seed is quicker
def results_of(trained, corpus, folder):
    """Make every call that returned a dict, in such a way that its lists have rows."""
    tree = toy.brief(corpus, folder, languages=["en", "de"], data={"test": ["test.{lang}"]})
    tree |= {"decode": {"beam": 1}}
    # A study starts no process for a run that has finished.
    one, _ = (raymt.train(tree, [f"output={folder / name}"]) for name in ("one", "two"))
    labelled = toy.write_xnli(folder / "nli.tsv", {"en": toy.inference_examples(12)})
    return {
        "plan": raymt.plan(tree),
        "train": dataclasses.asdict(one) | {"folder": str(one.folder)},
        "evaluate": raymt.evaluate(trained, directions=["en-de"], against=one, beam=1),
        "info": raymt.info(trained),
        "diff": raymt.diff(one, trained),
        "probe": raymt.probe(trained, labelled, labelled),
        "study": raymt.study(tree | {"runs": {"one": {}, "two": {}}}),
        "check_data": raymt.check_data(tree, ["data.train=['valid.{lang}', 'test.{lang}']"]),
    }


@pytest.fixture(scope="module")
def results(trained, corpus, tmp_path_factory):
    with mock.patch("raymt.api.doctor.run_checks", return_value=[Check("disk", False, "Full.")]):
        diagnosis = raymt.doctor()
    return results_of(trained, corpus, tmp_path_factory.mktemp("study")) | {"doctor": diagnosis}


def assert_kept(old, new, is_named):
    """Positional parameters keep their places, named ones remain, and new ones are optional."""
    positional = [word for word in old if not is_named(word)]
    assert new[: len(positional)] == positional
    new = [word if word in old else word.replace("...=", "=") for word in new]  # now repeatable
    assert set(old) <= set(new)
    assert all("=" in word for word in set(new) - set(old))


def interface(results):
    """Return today's interface, in the form of a release's record."""
    calls = [name for name in raymt.__all__ if inspect.isfunction(getattr(raymt, name))]
    methods = [f"Translator.{name}" for name in ("translate", "n_best", "translate_document")]
    return {
        "names": sorted(raymt.__all__),
        "calls": {name: parameters_of(name) for name in ("Run", "Translator", *calls, *methods)},
        "commands": commands(),
        "settings": default_settings(),
        "json": {name: sorted(key_paths(result)) for name, result in results.items()},
    }


def test_this_version_has_a_record(results):
    if raymt.__version__ not in RELEASES:
        path = RECORDS / f"{raymt.__version__}.json"
        path.write_text(json.dumps(interface(results), indent=1) + "\n")
        pytest.fail(f"This version had no record, so {path} was written. Read it, and commit it.")


@every_release
def test_the_calls_keep_their_parameters_and_defaults(release):
    assert set(release["names"]) <= set(raymt.__all__)
    for name, parameters in release["calls"].items():
        assert_kept(parameters, parameters_of(name), lambda word: word[0] == "*")


@every_release
def test_the_commands_keep_their_options_and_defaults(release):
    today = commands()
    for name, parameters in release["commands"].items():
        if name == "translate":  # the input's suffix selects the default format
            parameters = [word.replace("--format=text", "--format=auto") for word in parameters]
        assert_kept(parameters, today[name], lambda word: word[0] == "-")


@every_release
def test_the_settings_keep_their_keys_and_the_papers_recipe_their_defaults(release):
    settings = default_settings()
    assert {key: settings[key] for key in release["settings"]} == release["settings"]


def test_a_study_with_every_key_loads(tmp_path):
    toy.save(MINIMAL, tmp_path / "common.yaml")
    study = load_study(toy.save(RELEASES["0.1.0"]["study"], tmp_path / "first.yaml"))
    assert (study.title, study.parallel, study.output) == ("First", 2, tmp_path / "out")
    assert [(run.tokens, run.after) for run in study.runs.values()] == [(1000, None), (500, "a")]


@every_release
def test_the_results_keep_their_keys(release, results):
    for name, paths in release["json"].items():
        assert set(paths) <= key_paths(results[name]), name


def test_a_program_in_the_first_releases_style(trained, corpus, tmp_path):
    translator = raymt.Translator(trained, device="cpu")
    assert translator.translate(["one two three"], source="en", target="de") == ["eins zwei drei"]
    assert translator.n_best("one two three", "en", "de", 2)[0][0]["text"] == "eins zwei drei"
    result = raymt.evaluate(trained.folder, corpus / "test.{lang}", directions=trained.scores[:1])
    (row,) = result["directions"]
    assert row == trained.scores[0]
    assert "against" not in row and row.get("against") is None
    tagged = row.copy()
    tagged["system"] = "ours"
    assert tagged == {**row, "system": "ours"} == row | {"system": "ours"}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(dataclasses.asdict(trained)["scores"]))
    assert yaml.safe_load((tmp_path / "run.yaml").read_text()) == trained.scores
    assert raymt.info(trained.folder / "model")["id"] == result["model"]
    assert not raymt.diff(trained, trained)["affected"]
    with pytest.raises(raymt.RaymtError):
        translator.translate("one", "en", "xx")


def test_every_result_is_still_a_dict(results):
    for result in results.values():
        assert isinstance(result, dict)
        assert yaml.safe_load(yaml.safe_dump(result)) == as_json(result)
        assert "python/object" not in yaml.dump(result)
        for twin in (copy.copy(result), copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
            assert (twin, type(twin), repr(twin)) == (result, type(result), repr(dict(result)))


def typed_results_in(value):
    if isinstance(value, raymt.results.Result):
        yield value
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            yield from typed_results_in(item)


def test_the_attributes_of_every_type_are_its_keys(results):
    found = list(typed_results_in(results))
    assert {type(one).__name__ for one in found} == set(raymt.results.__all__) - {"Result", "Run"}
    for result in found:
        attributes = typing.get_type_hints(type(result)).keys()
        assert not attributes & set(dir(dict))
        assert result.keys() - attributes <= {"copy"}  # which is Score.copy_rate
        assert attributes - result.keys() <= {"against", "perturbed", "test_set"}  # of a Score
        assert all(getattr(result, name) is result.get(name) for name in attributes)


def test_attributes_and_keys_are_one_value(results):
    assert not results["doctor"].ok
    values = results["evaluate"].to_dict() | {"later": [1]}
    assert type(values["directions"][0]) is dict
    result = raymt.results.Evaluation.from_dict(values)
    row = result.directions[0]
    row.bleu, row["chrf"], row["copy"] = 1.0, 2.0, 3.0
    assert (row["bleu"], row.chrf, row.copy_rate, result["later"]) == (1, 2, 3, [1])
    del row["split_lines"], row["repeated"]  # as in a run that the first release scored
    assert (row.split_lines, row.repeated) == (0, None)
    del row["lines"]
    assert not hasattr(row, "lines")
