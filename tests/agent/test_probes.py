import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline_agent.peers import Peer, choose
from paceline_agent.prober import Prober
from paceline_agent.probes import compute, link
from paceline_core.contract import node
from tests.support import eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the agent runs on Linux")


@contextmanager
def serving(*, admits=True, in_use=False, turn=None):
    with link.Server(
        ("127.0.0.1", 0), turn or threading.Lock(), lambda _: admits, lambda: in_use
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def test_a_link_is_measured_again_and_again():
    with serving() as port:
        for _ in range(2):
            measured = link.measure("127.0.0.1", port, threading.Lock())
            assert measured.bytes_per_second > 0 and measured.round_trip_seconds > 0


def taken():
    lock = threading.Lock()
    lock.acquire()
    return lock


@pytest.mark.parametrize("server", [{"admits": False}, {"in_use": True}, {"turn": taken()}])
def test_a_stranger_and_anyone_out_of_turn_get_no_data(server):
    with serving(**server) as port, pytest.raises(link.BusyError):
        link.measure("127.0.0.1", port, threading.Lock())


def test_the_prober_measures_its_peers_and_forgets_those_that_go(tmp_path):
    peers = SimpleNamespace(chosen=[Peer("other", "127.0.0.1")], doubt=lambda: None)
    stop = threading.Event()
    with serving() as port:
        prober = Prober(peers, Path("/proc"), tmp_path, port, 0.05, lambda: False)
        thread = threading.Thread(target=prober.run, args=[stop], daemon=True)
        thread.start()
        try:
            wanted = {node.CPU_CORE_FLOPS, node.MEMORY_BANDWIDTH, node.LINK_BANDWIDTH}
            eventually(lambda: prober.ready and wanted <= {r.name for r in prober.collect()})
            peers.chosen = []
            eventually(lambda: node.LINK_BANDWIDTH not in {r.name for r in prober.collect()})
        finally:
            stop.set()
            thread.join()


@pytest.mark.parametrize(
    ("granted", "together", "cores"),
    [(0.98, 0.98, 64), (0.2, 0.2, 0.2), (0.4, 0.8, 0.8), (0.5, 63.5, 63.5)],
)
def test_a_limit_is_told_from_a_crowd(granted, together, cores):
    assert compute.usable_cores(granted, together, online=64) == cores


def cores_after(*bursts):
    cores = compute.Cores()
    for value, disturbed in [(0.8, False)] * 3 + list(bursts):
        cores.add(value, disturbed=disturbed)
    return cores.usable


@given(st.lists(st.floats(0, 0.8), max_size=11))
def test_a_spell_of_stolen_time_does_not_change_what_a_node_can_do(readings):
    assert cores_after(*((value, True) for value in readings)) == 0.8


@pytest.mark.parametrize(
    ("cores", "disturbed", "bursts"), [(0.2, False, 2), (0.2, True, 24), (1.6, True, 2)]
)
def test_a_real_change_shows_even_under_a_busy_hypervisor(cores, disturbed, bursts):
    assert cores_after(*[(cores, disturbed)] * bursts) == cores


@given(st.integers(1, 60), st.integers(1, 3), st.integers(1, 4))
def test_each_agent_probes_few_peers_of_every_tier(count, zones, racks):
    agents = {
        Peer(f"n{i}", "", f"z{i % zones}"): (i % zones, i // zones % racks) for i in range(count)
    }
    served = Counter()

    def tier(me, peer):
        return peer.zone == me.zone, agents[peer] == agents[me]

    for me in agents:
        others = [peer for peer in agents if peer != me]
        chosen = choose(me, others, {peer.node for peer in others if agents[peer] == agents[me]})
        assert min(4, count - 1) <= len(set(chosen)) == len(chosen) <= 6
        assert {tier(me, peer) for peer in chosen} == {tier(me, peer) for peer in others}
        served.update(chosen)
    if zones == racks == 1:
        assert len(set(served.values())) <= 1
