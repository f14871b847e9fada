"""What each rank of a large job computes when the tuner first meets a bucket."""

import time

from paceline.collectives.cost import CostModel
from paceline.collectives.links import Links, pairings
from paceline.collectives.plan import MIB


def links(ranks: int, per_node: int, between_nodes: float) -> Links:
    """As the probe would find them, with 100 GB/s inside a node."""
    nodes = [rank // per_node for rank in range(ranks)]
    rates = {
        (a, b): 1e11 if nodes[a] == nodes[b] else between_nodes
        for pairs in pairings(ranks, 15)
        for a, b in pairs
    }
    return Links.measured(rates, nodes, 2e-5, 2e-5)


def seconds() -> float:
    started = time.process_time()
    model = CostModel(links(512, 8, 1e10), "all_reduce", 25 * MIB)
    for plan in model.shortlist(blocking=True, nonblocking=False):
        model.neighbours(plan)
    return time.process_time() - started
