"""Measures the links between the ranks, through the transport that will use them."""

import zlib
from statistics import median

import torch

from paceline.collectives import execute
from paceline.collectives.links import Links, Pair, pairings
from paceline.collectives.plan import KIB, MIB, Plan
from paceline.collectives.transports.base import Transfer, Transport
from paceline.hardware import devices
from paceline.startup import addresses

# All pairs of up to 16 ranks. Beyond, the time and the connections needed stay bounded.
_MAX_ROUNDS = 15
_FIRST_BYTES = 256 * KIB
# Shorter transfers measure a shaper's burst allowance, or the scheduler.
_LONG_ENOUGH = 0.02
# Bytes a second, as over PCIe 4.
_INSIDE_A_POD = 25e9
_PINGS = 5
_OVERHEAD_MESSAGES = 96


def measure(transport: Transport) -> Links:
    """Collective. Every rank returns the same record."""
    largest = 64 * MIB if devices.is_gpu(transport.device) else 4 * MIB
    buffer = torch.zeros(largest, dtype=torch.uint8, device=transport.device)
    rates: dict[Pair, float] = {}
    latencies = []
    pods = transport.pods if len(set(transport.pods)) > 1 else range(transport.size)
    inside: list[Pair] = []
    for meeting in pairings(transport.size, _MAX_ROUNDS):
        # NVLink is too fast for this clock, and NCCL keeps buffers for each pair that has talked.
        inside += [(a, b) for a, b in meeting if pods[a] == pods[b]]
        pairs = [(a, b) for a, b in meeting if pods[a] != pods[b]]
        peers = [sum(pair) - transport.rank for pair in pairs if transport.rank in pair]
        ping = [(peer, buffer[:8]) for peer in peers], [(peer, buffer[8:16]) for peer in peers]
        quickest = min(_timed(transport, *ping) for _ in range(_PINGS))
        latencies += [row[0] for row in transport.gather([quickest]) if row[0]]
        # One way at a time: a handshake that queues behind the peer's data can halve the rate.
        forth = _rates(transport, pairs, buffer)
        back = _rates(transport, [(b, a) for a, b in pairs], buffer)
        rates |= {(a, b): min(forth[a, b], back[b, a]) for a, b in pairs}
    rates |= dict.fromkeys(inside, max(_INSIDE_A_POD, 4 * max(rates.values())))
    hosts = transport.pods or transport.gather([zlib.crc32(addresses.host_id().encode())])
    return Links.measured(rates, hosts, median(latencies), _overhead(transport))


def _overhead(transport: Transport) -> float:
    """Time a pipelined ring of tiny segments. On crowded cores this far exceeds the latency."""
    messages = 4 * (transport.size - 1)
    segments = -(-_OVERHEAD_MESSAGES // messages)
    tensor = torch.zeros(segments * transport.size, dtype=torch.float32, device=transport.device)
    samples = []
    for _ in range(3):
        stopwatch = transport.stopwatch()
        execute.all_reduce(transport, Plan("ring", tensor.nbytes // segments, 2), tensor)
        stopwatch.stop().wait()
        samples.append(stopwatch.cost())
    return max(row[0] for row in transport.gather([median(samples)])) / (segments * messages)


def _rates(transport: Transport, pairs: list[Pair], buffer: torch.Tensor) -> dict[Pair, float]:
    """Each pair's messages grow until they take long enough, and are then timed again."""
    sizes = dict.fromkeys(pairs, _FIRST_BYTES)
    samples: dict[Pair, list[float]] = {pair: [] for pair in pairs}
    rates = {}
    while sizes:
        sends = [(b, buffer[:size]) for (a, b), size in sizes.items() if a == transport.rank]
        receives = [(a, buffer[:size]) for (a, b), size in sizes.items() if b == transport.rank]
        times = transport.gather([_timed(transport, sends, receives)])
        for pair, size in list(sizes.items()):
            samples[pair].append(max(times[rank][0] for rank in pair))
            # Noise only adds time, so the best run counts.
            best = min(samples[pair])
            if best < _LONG_ENOUGH and size < len(buffer):
                sizes[pair], samples[pair] = 4 * size, []
            elif len(samples[pair]) == (2 if best > _LONG_ENOUGH else 4):
                rates[pair] = sizes.pop(pair) / best
    return rates


def _timed(transport: Transport, sends: list[Transfer], receives: list[Transfer]) -> float:
    if not sends and not receives:
        return 0.0
    stopwatch = transport.stopwatch()
    transport.post(sends, receives)()
    return stopwatch.stop().wait()
