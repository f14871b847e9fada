"""Decides when to probe, and keeps the results."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from paceline_agent.collectors import Reading, cpu, network
from paceline_agent.peers import Peer
from paceline_agent.probes import compute, link
from paceline_core.contract import node

_log = logging.getLogger(__name__)
# The kernel counts in hundredths of a second, so one may be rounding.
_DISTURBING_SECONDS = 0.015
# Above this part of its link, a node is taken to be training. A probe would slow the job, and
# would measure only what the job leaves over.
_LINK_IN_USE = 0.1
_BUSY_BACK_OFF = 4


class Peers(Protocol):
    chosen: list[Peer] | None

    def doubt(self) -> None: ...


class Prober:
    """Each interval, one burst of arithmetic and one link. It hurries while any is unmeasured."""

    def __init__(
        self,
        peers: Peers,
        proc: Path,
        sys: Path,
        port: int,
        interval: float,
        gpus_busy: Callable[[], bool],
    ) -> None:
        self.turn = threading.Lock()
        self._peers, self._sys, self._port, self._interval = peers, sys, port, interval
        self._proc, self._gpus_busy = proc, gpus_busy
        self._cores = compute.Cores()
        self._kernel_times = deque([cpu.used_and_stolen(proc)], maxlen=10)
        self._core_flops: deque[float] = deque(maxlen=20)
        self._memory: deque[float] = deque(maxlen=3)
        self._links: dict[str, link.Link] = {}
        self._tried: dict[Peer, float] = {}
        self._traffic = (time.monotonic(), network.bytes_moved(sys))
        self._link_in_use = False

    @property
    def ready(self) -> bool:
        return self._cores.settled

    def link_in_use(self) -> bool:
        return self._link_in_use

    def collect(self) -> Iterator[Reading]:
        if self._core_flops:
            # Interference only ever slows a core, so its best is the truth.
            yield Reading(node.CPU_CORE_FLOPS, max(self._core_flops))
            yield Reading(node.CPU_USABLE_CORES, self._cores.usable)
            first, last = self._kernel_times[0], self._kernel_times[-1]
            used, stolen = last[0] - first[0], last[1] - first[1]
            yield Reading(node.CPU_STOLEN, stolen / (used + stolen) if stolen else 0)
            yield Reading(node.MEMORY_BANDWIDTH, max(self._memory))
        for peer, measured in list(self._links.items()):
            labels = {node.PEER_LABEL: peer}
            yield Reading(node.LINK_BANDWIDTH, measured.bytes_per_second, labels)
            yield Reading(node.LINK_ROUND_TRIP, measured.round_trip_seconds, labels)

    def run(self, stop: threading.Event) -> None:
        due = 0.0
        # At random moments, or agents that start together would keep colliding.
        while not stop.wait(random.uniform(0.5, 1.5) * min(1, self._interval)):
            self._watch_traffic()
            regular = time.monotonic() >= due
            if regular or not self.ready:
                self._probe_compute()
            self._probe_link(regular)
            if regular:
                busy = self._link_in_use or self._gpus_busy()
                due = time.monotonic() + self._interval * (_BUSY_BACK_OFF if busy else 1)

    def _watch_traffic(self) -> None:
        (then, before), now = self._traffic, time.monotonic()
        # Long enough that probes, ours and others', cannot look like training.
        if now - then >= 10:
            moved = network.bytes_moved(self._sys)
            best = max((each.bytes_per_second for each in self._links.values()), default=0)
            self._link_in_use = 0 < _LINK_IN_USE * best < (moved - before) / (now - then)
            self._traffic = (now, moved)

    def _probe_compute(self) -> None:
        with self.turn:
            _, before = cpu.used_and_stolen(self._proc)
            burst = compute.burst(lambda: cpu.pod_seconds(self._sys))
            self._kernel_times.append(cpu.used_and_stolen(self._proc))
            self._memory.append(compute.memory_bandwidth())
        stolen = self._kernel_times[-1][1] - before
        self._cores.add(burst.usable_cores, disturbed=stolen > _DISTURBING_SECONDS)
        self._core_flops.append(burst.core_flops)

    def _probe_link(self, regular: bool) -> None:
        peers = self._peers.chosen or []
        self._tried = {peer: when for peer, when in self._tried.items() if peer in peers}
        for gone in self._links.keys() - {peer.node for peer in peers}:
            del self._links[gone]
        due = [peer for peer in peers if regular or peer not in self._tried]
        random.shuffle(due)
        for peer in sorted(due, key=lambda peer: self._tried.get(peer, 0)):
            if self._link_in_use and peer in self._tried:
                return
            try:
                self._links[peer.node] = link.measure(peer.address, self._port, self.turn)
            except link.BusyError:
                continue
            except ConnectionRefusedError:  # its agent is still starting
                self._peers.doubt()
                continue
            except OSError as error:
                _log.warning("cannot measure the link from %s: %s", peer.node, error)
                self._links.pop(peer.node, None)
                self._peers.doubt()
            self._tried[peer] = time.monotonic()
            return
