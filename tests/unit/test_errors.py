"""The wording of error messages."""

from raymt.buckets.uris import mirror
from raymt.errors import RaymtError


def test_a_file_in_a_mirror_is_named_by_its_uri(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "Jo Doe (work)" / "cache"))
    here, elsewhere = mirror("s3://corpora/train.de"), "/node/raymt-buckets/gs/runs/one"
    said = str(RaymtError(f"/data/train.en, {here} and {elsewhere} differ."))
    assert said == "/data/train.en, s3://corpora/train.de and gs://runs/one differ."
