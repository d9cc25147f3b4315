"""Finding a corpus's files: shards, archives, and `{pair}` in untidy folders."""

import json
from functools import partial

import pytest
import samples
import toy
from samples import DOOR, zipped

import raymt
from raymt import RaymtError
from raymt.config.load import build_config
from raymt.data.pair_paths import with_pairs_expanded


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def test_shards_and_members_are_found_by_pattern(read):
    assert (
        read("part-*.jsonl", {f"part-{n}.jsonl": json.dumps(row) for n, row in enumerate(DOOR)})
        == DOOR
    )
    files = {f"{split}.{c}": row[c] for split, row in zip("ab", DOOR, strict=True) for c in row}
    assert read("x.zip/b.{lang}", {"x.zip": zipped(files)}) == DOOR[1:]


def sides(*names):
    """Return files whose text is their own name."""
    return {name: f"{name}\n" for name in names}


def expanded(folder, files, languages, scored=(), **data):
    """Write the files, and return each corpus's path and languages once `{pair}` is expanded."""
    for name in files:
        (folder / name).write_text("text\n")
    tree = {"languages": languages, "output": "out", "base": "base" if scored else None}
    config = build_config(tree | {"data": {"root": str(folder), "train": ["x.{lang}"], **data}})
    found = with_pairs_expanded(config, [*languages, *scored]).data
    return {corpus.path: corpus.languages for name in data for corpus in getattr(found, name)}


@pytest.mark.parametrize("extra_count", [0, 2])
def test_text_in_both_orders_of_a_pair_counts_once(read, tmp_path, extra_count):
    expected = [{"en": f"door {n}", "de": f"Tür {n}"} for n in range(3 + extra_count)]
    files = {
        f"{pair}.{code}": "".join(f"{row[code]}\n" for row in rows)
        for pair, rows in (("de-en", expected[:3]), ("en-de", expected[1:]))
        for code in ("en", "de")
    }
    assert read("{pair}.{lang}", files) == expected
    data = {"train": ["{pair}.{lang}"]}
    tree = toy.brief(tmp_path, tmp_path / "run", languages=["en", "de"], data=data)
    raymt.train(tree)
    for config in (tree, tmp_path / "run/config.yaml"):
        assert [row.pairs for row in raymt.plan(config).directions] == [len(expected)] * 2
    assert "2 row(s) of en-de.{lang} are also in" in raymt.check_data(tree).warnings[0]


def test_a_pair_that_lacks_a_side_is_an_error_and_a_stray_file_is_no_pair(read):
    files = sides("de-en.de", "de-en.en", "en-fr.ids")
    assert len(read("{pair}.{lang}", files, "en,de,fr")) == 1
    with pytest.raises(RaymtError, match=r"Cannot find \S*de-fr\.fr\. .*there is \S*de-fr\.de\."):
        read("{pair}.{lang}", sides("de-fr.de"), "en,de,fr")


def test_a_pair_with_another_suffix_is_not_passed_over(read):
    files = sides("de-en.de", "de-en.en", "en-fr.en.gz", "en-fr.fr.gz")
    with pytest.raises(RaymtError, match=r"Cannot find \S*en-fr\.en, .*there is \S*en-fr\.en\.gz"):
        read("{pair}.{lang}", files, "en,de,fr")


@pytest.mark.parametrize(
    ("first", "second", "code"),
    [
        ("deu", "eng", "de"),
        ("DE", "EN", "de"),
        ("deu_Latn", "eng_Latn", "de"),
        ("pt-BR", "en", "pt-BR"),
        ("pt_br", "en", "pt-BR"),
    ],
)
def test_a_pair_may_spell_its_languages_in_other_ways(read, first, second, code):
    own, english = (f"{first}-{second}/train.{label}" for label in (first, second))
    rows = read("{pair}/train.{lang}", sides(own, english), ["en", code])
    assert rows == [{"en": english, code: own}]


@pytest.mark.parametrize("variant", ["zh_TW", "zho_Hant", "zh-old"])
def test_a_variant_is_part_of_a_pair_only_if_codes_says_so(read, variant):
    files = {f"en-{variant}.tsv": "Door\t門\n"}
    with pytest.raises(RaymtError, match=rf"any pair of en, zh.*en-{variant}\.tsv.*`codes`"):
        read("{pair}.tsv", files, "en,zh")
    assert read("{pair}.tsv", None, "en,zh", codes={"zh": variant}) == [{"en": "Door", "zh": "門"}]


def test_a_folder_of_opus_archives(read):
    files = {
        f"{a}-{b}.txt.zip": zipped({"README": "", f"B.{a}-{b}.{a}": a, f"B.{a}-{b}.{b}": b})
        for a, b in (("de", "en"), ("en", "fr"), ("en", "it"))
    }
    expected = [{"en": "en", "de": "de"}, {"en": "en", "fr": "fr"}]
    assert read("{pair}.txt.zip", files, "en,de,fr") == expected
    assert read("{pair}.txt.zip/B.{pair}.{lang}", None, "en,de,fr") == expected


def test_monolingual_text_takes_the_sides_that_exist_or_are_listed(tmp_path):
    files, languages = ["de-en.de", "de-en.en", "en-fr.fr"], ["en", "de", "fr"]
    assert expanded(tmp_path, files, languages, mono=["{pair}.{lang}"]) == {
        "de-en.{lang}": ("de", "en"),
        "en-fr.{lang}": ("fr",),
    }
    german = [{"path": "{pair}.{lang}", "languages": ["de"]}]
    assert expanded(tmp_path, files, languages, mono=german) == {"de-en.{lang}": ("de",)}


def test_test_pairs_may_have_languages_that_only_the_base_model_lists(tmp_path):
    files = ["cs-en.cs", "cs-en.en", "cs-de.cs", "cs-de.de"]
    found = expanded(tmp_path, files, ["en", "cs"], ["de"], test=["{pair}.{lang}"])
    assert list(found) == ["cs-de.{lang}", "cs-en.{lang}"]
