"""An error from joining a cluster names the setting that gave its address."""

import socket

import pytest

from raymt import RaymtError
from raymt.cluster.ray_startup import cluster_address, connected_ray


@pytest.mark.parametrize("scheme", ["", "ray://"])
@pytest.mark.parametrize("setting", ["cluster.address", "RAY_ADDRESS"])
def test_only_the_setting_in_use_is_named(monkeypatch, scheme, setting):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"{scheme}127.0.0.1:{deaf.getsockname()[1]}"
        configured = address if setting == "cluster.address" else None
        monkeypatch.setenv("RAY_ADDRESS", "ray://unused" if configured else address)
        with pytest.raises(RaymtError) as error, connected_ray(cluster_address(configured)):
            pass
    words = "cluster.address", "RAY_ADDRESS", "train"
    assert [word for word in words if word in str(error.value)] == [setting]
