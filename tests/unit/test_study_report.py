"""A report's significance test, tables and markup, with no trained model."""

import numpy as np
import pytest
import toy

from raymt.evaluation.scores import Bootstrap, difference, score
from raymt.studies.document import Picture, Table, as_html, as_markdown
from raymt.studies.report import _scores, bleu_table, legend


def test_the_bootstrap_tells_a_difference_from_noise(corpus):
    lines = toy.lines(corpus / "train.en")[:200]
    references, rows, bootstrap = [[line] for line in lines], range(200), Bootstrap(200)

    def spoiled(which):
        return [line.rpartition(" ")[0] if which(n) else line for n, line in enumerate(lines)]

    even, odd, every = map(spoiled, (lambda n: n % 2, lambda n: ~n % 2, lambda n: n % 4))
    a, b, c = (bootstrap.bleu(rows, own, references, "en") for own in (even, odd, every))
    assert round(a[0], 2) == score(even, references, "en")["bleu"]
    assert difference(a, a) == {"difference": 0, "margin": 0, "p": 1}
    assert difference(a, b)["p"] > 0.5 and difference(a, c)["p"] < 0.01
    assert difference(a, b)["margin"] == pytest.approx(1.96 * np.std((a - b)[1:]), rel=0.1)


def test_a_mean_over_directions_with_the_same_errors_is_no_surer_than_one(corpus):
    lines = toy.lines(corpus / "train.en")[:200]
    cut = [line.rpartition(" ")[0] if n % 2 else line for n, line in enumerate(lines)]
    bootstrap, references = Bootstrap(400), [[line] for line in lines]

    def margin(*directions):
        scores = [bootstrap.bleu(rows, cut, references, "en") for rows in directions]
        return difference(np.mean(scores, axis=0), np.zeros(1001))["margin"]

    assert margin(range(200), range(200)) == margin(range(200))
    assert margin(range(200), range(200, 400)) < 0.85 * margin(range(200))


def test_text_cannot_break_out_of_a_report():
    blocks = [Table(["a|b"], [["<script>*x*"]])]
    assert "<script>" not in as_html("<script>", blocks)
    assert as_markdown("T", blocks).endswith("| a\\|b |\n| --- |\n| \\<script>\\*x\\* |\n")


def table_with(**more):
    cell = {"bleu": 20.0, "chrf": 40.0, "signature": "s", "chrf_signature": "c"}
    scores = {
        "a": cell,
        "b": cell | {"bleu": 21.0, "difference": 1, "margin": 0.4, "p": 0.01} | more,
    }
    row = {"source": "en", "target": "de", "scores": scores}
    return {"systems": ["a", "b"], "groups": [{"directions": [row], "mean": scores}]}


def test_plus_minus_has_one_meaning_in_a_table():
    plain = table_with()
    assert bleu_table(plain).rows == [
        ["en-de", "20.0", "↑ 21.0"],
        ["Against a", "", "+1.0 ± 0.4"],
        ["chrF", "40.0", "40.0"],
    ]
    assert "standard deviation" not in " ".join(legend([plain]))
    seeded = table_with(bleu_std=0.7, chrf_std=0.2, seeds=[{}, {}, {}])
    assert bleu_table(seeded).rows == [
        ["en-de", "20.0", "↑ 21.0 ± 0.7"],
        ["Against a", "", "+1.0 [+0.6, +1.4]"],
        ["chrF", "40.0", "40.0 ± 0.2"],
        ["Seeds", "1", "3"],
    ]
    assert "They do not cover the seed" in " ".join(legend([seeded]))
    assert bleu_table(table_with(bleu_std=None, chrf_std=None, seeds=[{}])) == bleu_table(plain)


@pytest.mark.parametrize(("targets", "maps"), [(["de"], 2), (["de", "fr", "cs"], 0)])
def test_a_heat_map_that_would_be_mostly_blank_is_left_out(targets, maps):
    table = table_with(kind="supervised") | {"title": "T"}
    [group] = table["groups"]
    group["mean"]["a"]["kind"] = group["kind"] = "supervised"
    group["directions"] = [group["directions"][0] | {"target": code} for code in targets]
    assert sum(isinstance(block, Picture) for block in _scores(table)) == maps
