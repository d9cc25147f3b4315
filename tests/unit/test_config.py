import re
from pathlib import Path

import pytest
import toy

from raymt import RaymtError
from raymt.config.load import build_config
from raymt.config.load_study import load_study
from raymt.config.sources import read_source
from raymt.config.trees import flatten, to_tree
from raymt.errors import without_secrets
from raymt.languages import parse_direction

ROOT = Path(__file__).parents[2]
MINIMAL = 'languages: [en, no]\noutput: out\ndata:\n  train:\n    - path: "train.{lang}"\n'


@pytest.fixture
def load(tmp_path):
    def load(*overrides, text=MINIMAL):
        path = tmp_path / "configs" / "a.yaml"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return toy.load_config(path, overrides)

    return load


def test_no_is_norwegian(load):
    assert load().languages == ("en", "no")
    assert load("languages=[no, on, 1e3]").languages == ("no", "on", "1e3")
    assert load("languages=no,en").languages == ("no", "en")


def test_paths_follow_where_they_were_written(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load().output == str(tmp_path / "configs/out")
    assert load().data.train[0].path == str(tmp_path / "configs/train.{lang}")
    moved = load(r"output=\${x}", "data.root=corpus", "data.cache=~/c")
    assert moved.output == str(tmp_path / "${x}")
    assert (moved.data.root, moved.data.train[0].path) == (str(tmp_path / "corpus"), "train.{lang}")
    assert moved.data.cache == str(Path.home() / "c")
    assert load("data.train[0].path={lang}.txt").data.train[0].path == str(tmp_path / "{lang}.txt")


def test_paths_and_codes_in_their_other_spellings(load, tmp_path):
    assert load("data={root: /x}") == load("data.root=/x")
    assert load("tracking.uri=sqlite:///~/m.db").tracking.uri == f"sqlite:///{Path.home()}/m.db"
    assert load("languages=pt-BR,en", "data.train.0.codes={pt-BR: pt}").data.train[0].codes
    test = '  test: [{path: "t.{lang}", references: "a.{lang},b.{lang}"}]'
    references = load(text=MINIMAL + test).data.test[0].references
    assert references == tuple(f"{tmp_path}/configs/{name}.{{lang}}" for name in "ab")


def test_base_is_the_papers(load):
    config = load("model.preset=base")
    model, train = config.model, config.train
    assert (model.encoder_layers, model.decoder_layers, model.width) == (6, 6, 512)
    assert (model.heads, model.feed_forward, model.dropout) == (8, 2048, 0.3)
    assert (train.learning_rate, train.warmup, config.data.vocab_size) == (0.001, 4000, 16_000)
    assert train.batch_tokens * train.accumulate == 32_000
    shared = load("model.preset=base", "model.architecture=shared")
    assert (shared.data.vocab_size, shared.model.dropout) == (32_000, 0.1)


@pytest.mark.parametrize(("recipe", "learning_rate"), [("papers", 5e-4), ("fast", 1e-3)])
@pytest.mark.parametrize("architecture", ["modular", "shared"])
def test_big_differs_from_base_only_in_width_and_learning_rate(
    load, recipe: str, learning_rate: float, architecture: str
) -> None:
    overrides = f"model.recipe={recipe}", f"model.architecture={architecture}"
    base, big = (
        flatten(to_tree(load(f"model.preset={preset}", *overrides))) for preset in ("base", "big")
    )
    assert {key: value for key, value in big.items() if value != base[key]} == {
        "model.preset": "big",
        "model.width": 1024,
        "model.heads": 16,
        "model.feed_forward": 4096,
        "train.learning_rate": learning_rate,
    }


def test_big_is_rejected_for_an_lstm(load) -> None:
    with pytest.raises(RaymtError, match=r"preset=big is not defined for model\.backbone=lstm"):
        load("model.preset=big", "model.backbone=lstm")


def test_lstm_base_is_the_posters(load):
    config = load("model.preset=base", "model.backbone=lstm")
    assert (config.model.width, config.model.encoder_layers, config.model.dropout) == (512, 2, 0.2)
    assert (config.data.vocab_type, config.data.vocab_size) == ("word", 20_000)
    assert (config.train.amsgrad, config.train.learning_rate) == (True, 0.001)
    assert (config.decode.beam, config.decode.length_penalty) == (10, 0.6)


def test_warmup_fits_a_short_run_unless_it_is_given(load):
    assert load("model.preset=base", "train.steps=100").train.warmup == 20
    assert load("train.steps=100", "train.warmup=90").train.warmup == 90


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=5", "Did you mean 'steps'"),
        ("workers=2", "Did you mean 'cluster.workers'"),
        ("train.steps=many", "train.steps must be a whole number"),
        ("train.steps=1.5", "whole number"),
        ("train.steps=0", "at least 1"),
        ("train.learning_rate=nan", "must be a number"),
        ("model.preset=tinny", "Did you mean 'tiny'"),
        ("model.width=130", "multiple of model.heads"),
        ("model.rank=2", "belongs to the cpg"),
        ("model=big", "must be a section"),
        ("languages=[en]", "two or more"),
        ("languages=[en, ../de]", "cannot be a language code"),
        ("languages=[en, a/b]", "cannot be a language code"),
        ("languages=[en, EN]", "more than case"),
        ("data.train.0.languages=[en, xx]", "The languages are: en, no"),
        ("data.train.3.weight=2", "no place for '3'"),
        ("data.train=[]", "one or more corpora"),
        ("output=", "'output' is missing"),
        ("steps", "key=value"),
    ],
)
def test_mistakes_name_the_cause(load, override, message):
    with pytest.raises(RaymtError, match=re.escape(message)):
        load(override)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no settings"),
        (MINIMAL + "output: other\n", "line 6: 'output' is given twice"),
        ("data: {train: [{path: a.{lang}}]}", "quotes"),
        (b"output: caf\xe9", "UTF-8"),
        ("[" * 5000, "nests"),
        ("a: &a [*a]", "expand too far"),
        (BOMB, "expand too far"),
        ("#" * 5_000_000, "bytes"),
    ],
    ids=range(8),
)
def test_bad_files(load, text, message):
    with pytest.raises(RaymtError, match=message):
        load(text=text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(load, encoding):
    assert load(text=MINIMAL.replace("\n", "\r\n").encode(encoding)) == load()


def test_resolved_settings_load_back(load):
    config = load("model.preset=small", "train.directions=[en-no]", "data.valid=v.{lang}")
    assert toy.load_config(to_tree(config)) == config


def test_secrets_leave_a_uri():
    assert without_secrets("at https://me:p/a@ss@host:5/x?token=1 now") == "at https://host:5/x now"


def test_directions_resolve_against_the_languages():
    assert parse_direction("pt-BR-en", ["pt", "pt-BR", "en"]) == ("pt-BR", "en")
    assert parse_direction("zh_Hant-eng_Latn", ["zh_Hant", "eng_Latn"]) == ("zh_Hant", "eng_Latn")
    tricky = ["pt", "pt-BR", "BR-en", "en"]
    with pytest.raises(RaymtError, match="ambiguous"):
        parse_direction("pt-BR-en", tricky)
    assert parse_direction("pt>BR-en", tricky) == ("pt", "BR-en")
    with pytest.raises(RaymtError, match="en, de"):
        parse_direction("en-xx", ["en", "de"])


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/**/*.yaml")), ids=lambda p: p.stem)
def test_recipes_load(path):
    written = read_source(path)[0]
    if "runs" in written or "report" in written:
        study = load_study(path)
        assert study.output.parent == ROOT / "runs"
        assert all(build_config(run.tree) for run in study.runs.values())
    elif path.stem not in ("common", "settings"):  # which the configs beside them include
        assert Path(toy.load_config(path).output).parent == ROOT / "runs"


def test_a_merge_key_takes_a_list_and_the_first_wins(load):
    train = load(text=MINIMAL + "train: {<<: [{seed: 3}, {seed: 4, warmup: 5}]}").train
    assert (train.seed, train.warmup) == (3, 5)


@pytest.mark.parametrize(
    ("override", "rotary"),
    [("head_width=16", True), ("head_width=33", False), ("norm_placement=post", False)],
)
def test_rotary_positions_are_the_default_only_where_they_work(load, override, rotary):
    assert load(f"model.{override}").model.rotary == rotary
