"""The embedded Ray and MLflow contact nothing outside the machine."""

import ipaddress
import re

import pytest
from clusters import JOBS, TRACER, need_namespaces, new_cluster


def endpoints(trace, calls):
    """Return the address and port of each internet socket that the calls name."""
    found = set()
    for line in trace.splitlines():
        if re.match(rf"\d+ +({calls})\(", line):
            for port, text in re.findall(r'port=htons\((\d+)\).*?"([0-9a-f.:]+)"', line):
                address = ipaddress.ip_address(text)
                found.add((getattr(address, "ipv4_mapped", None) or address, int(port)))
    return found


def outside(trace):
    """Return the contacts that leave the machine. Name lookups count: resolvers pass them on."""
    reached = endpoints(trace, "connect|sendto|sendmsg|sendmmsg")
    return {
        (str(address), port) for address, port in reached if not address.is_loopback or port == 53
    }


def test_the_check_would_see_a_contact():
    line = (
        '7 connect(3, {sa_family=AF_INET, sin_port=htons(80), sin_addr=inet_addr("192.0.2.1")}, 16)'
    )
    assert outside(line) == {("192.0.2.1", 80)}


@pytest.mark.xdist_group("two_workers")
def test_training_and_tracking_stay_on_the_loopback(two_workers):
    need_namespaces("strace")
    assert (two_workers / "mlflow.db").exists()
    trace = (two_workers / "trace").read_text(errors="replace")
    assert len(endpoints(trace, "connect")) > 3
    assert outside(trace) == set()
    assert {
        (a, port) for a, port in endpoints(trace, "bind") if port and not a.is_loopback
    } == set()

    # The workers meet through Ray: a shared file system may honour a lock on one node only.
    assert set(re.findall(rf"flock\(\d+<{re.escape(str(two_workers))}/run/([^>]*)>", trace)) == {
        ".lock"
    }


@pytest.mark.slow
def test_the_local_head_stays_on_the_loopback_and_asks_for_its_token(tmp_path):
    need_namespaces("strace")
    with new_cluster() as cluster:
        cluster.start_head([*TRACER, "-o", tmp_path / "trace"])
        cluster.run("ray", "job", "submit", "--address", JOBS, "--", "true")
        stranger = cluster.environment | {"RAY_AUTH_TOKEN": "wrong"}
        listing = cluster.start("ray", "job", "list", "--address", JOBS, env=stranger)
        assert "token" in listing.communicate()[0]
        assert listing.returncode
        listening = [line.split()[3] for line in cluster.run("ss", "-ltnH").splitlines()]
    assert len(listening) > 3
    assert [address for address in listening if "127.0.0.1" not in address] == []
    trace = (tmp_path / "trace").read_text(errors="replace")
    assert len(endpoints(trace, "connect")) > 3
    assert outside(trace) == set()
