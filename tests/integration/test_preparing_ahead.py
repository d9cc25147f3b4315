"""`raymt data prepare` on corpora that are too small for Ray."""

import socket

import pytest
import toy

import raymt
from raymt import RaymtError
from raymt.cluster import data_pool


@pytest.fixture
def tree(corpus, tmp_path):
    data = {"cache": str(tmp_path / "cache"), "clean": ["duplicates"]}
    return toy.brief(corpus, tmp_path / "run", languages=["en", "de"], data=data)


def test_it_needs_no_ray_or_gpu_and_leaves_training_no_text_to_read(tree, monkeypatch, said):
    monkeypatch.setattr(data_pool, "connected_ray", None)
    raymt.prepare_data(tree, ["cluster.device=cuda", "cluster.workers=8", "cluster.address=unused"])
    assert "The data is ready: 3,000 pairs in 2 direction(s)." in said.text
    monkeypatch.setattr("raymt.data.sides.Sides.raw_lines", None)
    assert toy.modules_of(raymt.train(tree))


def test_a_cluster_that_a_large_corpus_cannot_reach_is_an_error(tree, monkeypatch):
    monkeypatch.setattr(data_pool, "START_FROM", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(RaymtError, match=f"Cannot join the Ray cluster at {address}"):
            raymt.prepare_data(tree, [f"cluster.address={address}"])
