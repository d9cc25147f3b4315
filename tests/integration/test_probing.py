"""probe and visualize."""

import html
import json
import random
import re

import pytest
import torch
import toy
from matplotlib.image import imread

import raymt
from raymt import RaymtError
from raymt.data.batching import pad
from raymt.evaluation.probing.accuracy import Classifier, Task, features
from raymt.evaluation.probing.encoders import Encoders
from raymt.evaluation.probing.sentence_map import map_page
from raymt.model.forward import encode
from raymt.storage.model_folder import StoredModel

CODES = ("en", "de", "fr")


@pytest.fixture
def files(tmp_path):
    train = toy.write_xnli(tmp_path / "train.tsv", {"en": toy.inference_examples(300)})
    test = {code: toy.inference_examples(90, code, seed=1) for code in (*CODES, "uk")}
    return train, toy.write_xnli(tmp_path / "test.tsv", test)


def test_what_is_learned_in_english_carries_over_only_through_training(trained, files):
    result = json.loads(
        toy.cli("probe", trained.folder, "--train", files[0], "--test", files[1], "--json").stdout
    )
    rows = {row["language"]: row for row in result["results"]}
    assert list(rows) == list(CODES)
    assert {(row["layer"], row["chance"], row["pairs"]) for row in rows.values()} == {
        (1, 33.33, 90)
    }
    assert rows["en"]["accuracy"] > 95 and rows["en"]["untrained"] > 90
    for code in ("de", "fr"):
        assert rows[code]["accuracy"] > 80 > 60 > rows[code]["untrained"]
    assert len(result["retrieval"]) == 6
    assert all(row["accuracy"] > 40 > 15 > row["untrained"] for row in result["retrieval"])


def test_retrieval_needs_no_labels_and_fails_on_shuffled_text(trained, corpus, tmp_path):
    assert min(row["accuracy"] for row in raymt.probe(trained)["retrieval"]) > 50
    for seed, code in enumerate(CODES):
        lines = toy.lines(corpus / f"test.{code}")
        random.Random(seed).shuffle(lines)
        (tmp_path / code).write_text("\n".join(lines * 2))
    rows = raymt.probe(trained, data=tmp_path / "{lang}")["retrieval"]
    assert {row["pairs"] for row in rows} == {40}
    assert max(row["accuracy"] for row in rows) < 15


def test_the_classifier_is_the_papers_and_leaves_the_global_seed_alone():
    u, v = torch.tensor([[1.0, 2.0]]), torch.tensor([[3.0, -1.0]])
    assert features(u, v).tolist() == [[1, 2, 3, -1, 2, 3, 3, -2]]
    task = Task(torch.randn(20, 4), torch.tensor([(i, 19 - i, i % 3) for i in range(20)]))
    before = torch.get_rng_state()
    network = Classifier(task, 0, torch.device("cpu"))._network
    assert [tuple(layer.weight.shape) for layer in network[::2]] == [(128, 16), (3, 128)]
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("settings", "told"),
    [
        ({"architecture": "modular", "backbone": "lstm"}, None),
        ({"architecture": "shared"}, "fr"),
        ({"architecture": "pairwise"}, "fr"),
        ({"architecture": "cpg"}, None),
    ],
)
def test_vectors_are_means_over_real_tokens_at_each_layer(corpus, tmp_path, settings, told):
    run = raymt.train(toy.brief(corpus, tmp_path / "run", model={**settings, "encoder_layers": 3}))
    model, lines = StoredModel(run), ["one two three four five six", "two"]
    encoders = Encoders(model, ["en", "de"], None, "cpu")
    assert encoders.target == told
    layers = encoders.vectors(lines, "en")
    assert len({layer[1, 0].item() for layer in layers}) == 3
    half = model.architecture.half("encoder", ("en", "fr"))
    source = torch.from_numpy(pad(model.vocabulary(half.vocabulary).encode(lines[1:])))
    alone = encode(
        model.architecture.backbone, model.architecture.weights(half, model.tensors), source
    )
    torch.testing.assert_close(layers[-1][1].float(), alone[0].mean(0), atol=5e-3, rtol=0)
    assert len(encoders.vectors(["deux"], "fr")) == 3


def test_probe_refuses_what_it_cannot_use(trained, files, tmp_path):
    with pytest.raises(RaymtError, match="both --train and --test"):
        raymt.probe(trained, files[0])
    with pytest.raises(RaymtError, match="no encoder for 'uk'"):
        raymt.probe(trained, *files, language="uk")
    with pytest.raises(RaymtError, match="is in en, and the probe needs de"):
        raymt.probe(trained, *files, language="deu")
    one = toy.write_xnli(tmp_path / "one.tsv", {"en": toy.inference_examples(1)})
    with pytest.raises(RaymtError, match="only one premise"):
        raymt.probe(trained, one, files[1])


@pytest.mark.slow  # UMAP compiles itself first
def test_a_map_puts_translations_together(trained, corpus, tmp_path):
    page = raymt.visualize(trained, tmp_path / "map.html", corpus / "test.{lang}").read_text()
    assert not re.search(r"https?:|src=|href=", page)
    points = json.loads(re.search('application/json">(.*?)</script>', page)[1])["points"]
    for code in CODES:
        own = [point["text"] for point in points if point["language"] == code]
        assert own == toy.lines(corpus / f"test.{code}")
    plane = torch.tensor([(point["x"], point["y"]) for point in points])
    distances = torch.cdist(plane[:40], plane[40:80])
    assert distances.diag().mean() < 0.75 * distances.mean()  # and about 1, were they mixed up
    picture = imread(raymt.visualize(trained, tmp_path / "map.png", sentences=3))
    assert picture.shape[0] > 500 and picture[:, :, :3].std() > 0.01


def test_visualize_refuses_before_any_work(trained, tmp_path):
    for name, options, message in [
        ("map.pdf", {}, "ends in .png or .html"),
        ("map.png", {"layer": 2}, "no layer 2"),
        ("map.png", {"sentences": 1}, "from 3 to"),
        ("map.png", {"target": "xx"}, "Unknown language"),
    ]:
        with pytest.raises(RaymtError, match=message):
            raymt.visualize(trained, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_pointing_at_a_sentence_shows_its_translations(tmp_path):
    texts = ["</script><b>one</b> $x", "eins", "two", "zwei"]
    points = [
        {"row": n // 2, "language": ("en", "de")[n % 2], "text": text, "x": n / 4, "y": 0.5}
        for n, text in enumerate(texts)
    ]
    pointer = """<script>const box = document.querySelectorAll("circle")[1].getBoundingClientRect();
    svg.dispatchEvent(new MouseEvent("mousemove", {clientX: box.x, clientY: box.y}))</script>"""
    (page := tmp_path / "map.html").write_text(map_page("Map", points) + pointer)
    shown = toy.in_a_browser(page.as_uri(), tmp_path / "profile")
    assert list(map(html.unescape, re.findall('<td dir="auto">(.*?)</td>', shown))) == texts[:2]
