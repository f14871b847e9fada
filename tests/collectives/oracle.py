"""The slow, obvious versions of links, schedules, programs and predictions.

Everything here lists every move of every rank, and walks the rates one pair at a time.
"""

from collections import Counter, defaultdict
from itertools import accumulate, combinations, pairwise
from statistics import median

from paceline.collectives.phases import Move
from paceline.collectives.plan import LIBRARY_ALGORITHMS, Plan
from paceline.collectives.program import Finish, Post, Receive, segment_length

LENGTH = 1 << 30
STAND_IN = {
    "all_reduce": "ring",
    "broadcast": "chain",
    "reduce_scatter": "direct",
    "all_gather": "circle",
}


def inferred(rates, hosts):
    runs = []
    for rate in sorted(rates.values(), reverse=True):
        if not runs or rate * 1.3 <= median(runs[-1]):
            runs.append([])
        runs[-1].append(rate)
    level = {rate: median(run) for run in runs for rate in run}
    known = {pair: level[rate] for pair, rate in rates.items()}
    local = [rate for (a, b), rate in known.items() if hosts[a] == hosts[b]]
    remote = {(a, b): rate for (a, b), rate in known.items() if hosts[a] != hosts[b]}
    fastest, ranks = max(known.values()), range(len(hosts))
    outward = [max((remote[p] for p in remote if rank in p), default=fastest) for rank in ranks]

    def between(a, b):
        guess = median(local or [fastest]) if hosts[a] == hosts[b] else min(outward[a], outward[b])
        return 0 if a == b else known.get((min(a, b), max(a, b)), guess)

    return tuple(tuple(between(a, b) for b in ranks) for a in ranks)


def groupings(rates):
    found = []
    for fast, slow in pairwise(sorted({r for row in rates for r in row if r}, reverse=True)):
        homes = [{rank} for rank in range(len(rates))]
        for a, b in combinations(range(len(rates)), 2):
            if rates[a][b] >= fast:
                joined = homes[a] | homes[b]
                homes = [joined if rank in joined else home for rank, home in enumerate(homes)]
        groups = tuple(sorted({tuple(sorted(home)) for home in homes}))
        if fast >= 2 * slow and len(groups) > 1 and groups not in found:
            found.append(groups)
    return found


def uplink(rates, group):
    others = [rank for rank in range(len(rates)) if rank not in group]
    each = median(max(rates[rank][other] for other in others) for rank in group)
    return each * min(len(group), len(others))


def ring_order(rates):
    size, order = len(rates), [0]
    while left := [rank for rank in range(size) if rank not in order]:
        order.append(max(left, key=rates[order[-1]].__getitem__))

    def slowness(*edges):
        return sum(rates[order[i]][order[j % size]] ** -2 for i, j in edges)

    before = None
    while order != before:
        before = list(order)
        for i, j in combinations(range(1, size), 2):
            if slowness((i - 1, j), (i, j + 1)) < 0.99 * slowness((i - 1, i), (j, j + 1)):
                order[i : j + 1] = reversed(order[i : j + 1])
    return tuple(order)


def stages(plan, size, length, src=0):
    order, whole = plan.order or tuple(range(size)), (0, length)
    shares = plan.shares or [1] * (len(plan.groups) or size)
    match plan.algorithm:
        case "ring":
            return ring(order, split(whole, [1] * size))
        case "doubling" | "halving":
            left_out = range(1, 2 * (size - (1 << size.bit_length() - 1)), 2)
            core = [rank for rank in range(size) if rank not in left_out]
            middle = doubling(core, whole) if plan.algorithm == "doubling" else halving(core, whole)
            return around([Move(rank, rank - 1, *whole, True) for rank in left_out], middle)
        case "node-local":
            return node_local(plan.groups, shares, whole)
        case "weighted":
            inward = to_owners(order, range(size), split(whole, shares))
            return [inward, returned(inward)]
        case "weighted-ring":
            owners = [rank for rank in order if shares[rank]]
            shards = split(whole, [shares[rank] for rank in owners])
            outsiders = [rank for rank in order if not shares[rank]]
            return around(to_owners(outsiders, owners, shards), ring(owners, shards))
        case "chain":
            first = order.index(src)
            return [[Move(a, b, *whole, False)] for a, b in pairwise(order[first:] + order[:first])]
        case "direct":
            return [to_owners(order, range(size), split(whole, shares))]
        case "spread":
            return [returned(to_owners(order, range(size), split(whole, shares)))]
        case "circle":
            shards, after = split(whole, shares), order[1:] + order[:1]
            return [
                [Move(order[i], after[i], *shards[order[i - hop]], False) for i in range(size)]
                for hop in range(size - 1)
            ]


def split(span, shares):
    start, stop = span
    ends = accumulate(shares, initial=0)
    return list(pairwise(start + (stop - start) * end // sum(shares) for end in ends))


def to_owners(senders, owners, shards):
    owned = list(zip(owners, shards, strict=True))
    return [
        Move(src, owner, *shard, True)
        for src in senders
        for owner, shard in [o for o in owned if o[0] > src] + [o for o in owned if o[0] < src]
    ]


def returned(stage):
    return [Move(move.dst, move.src, move.start, move.stop, False) for move in stage]


def around(inward, middle):
    return [inward, *middle, returned(inward)] if inward else middle


def ring(order, shards):
    n = len(order)
    return [
        [Move(order[i], order[(i + 1) % n], *shards[(i - s - 1) % n], s < n - 1) for i in range(n)]
        for s in range(2 * (n - 1))
    ]


def node_local(groups, shares, whole):
    inside, between = [], []
    for lane, part in enumerate(split(whole, [1] * max(map(len, groups)))):
        delegates = [group[lane % len(group)] for group in groups]
        for group, delegate in zip(groups, delegates, strict=True):
            inside += to_owners(group, [delegate], [part])
        between += to_owners(delegates, delegates, split(part, shares))
    return [inside, between, returned(between), returned(inside)]


def doubling(ranks, whole):
    return [
        [Move(rank, ranks[i ^ 1 << bit], *whole, True) for i, rank in enumerate(ranks)]
        for bit in range(len(ranks).bit_length() - 1)
    ]


def halving(ranks, whole):
    held, found = [whole] * len(ranks), []
    for bit in range(len(ranks).bit_length() - 1):
        held = [split(part, (1, 1))[i >> bit & 1] for i, part in enumerate(held)]
        found.append([Move(ranks[i ^ 1 << bit], r, *held[i], True) for i, r in enumerate(ranks)])
    return [*found, *map(returned, reversed(found))]


def overlapped_program(plan, rank, size, length):
    """For one tensor of bytes, on a transport that posts sends and receives separately."""
    finish, receive, send = range(3)
    step, events = segment_length(plan, length, 1), []
    for k, start in enumerate(range(0, length, step)):
        before = []
        for s, stage in enumerate(stages(plan, size, min(step, length - start))):
            moves = [
                move._replace(start=move.start + start, stop=move.stop + start)
                for move in stage
                if rank in (move.src, move.dst) and move.start < move.stop
            ]
            used = {index for move in before for index in range(move.start, move.stop)}
            free = [
                not move.add and used.isdisjoint(range(move.start, move.stop)) for move in moves
            ]
            receives = [Receive(m, f) for m, f in zip(moves, free, strict=True) if m.dst == rank]
            sends, before = [move for move in moves if move.src == rank], moves
            events += [
                (k + (s - 1) * plan.depth, s - 1, receive, k, s, Post((), receives)),
                (k + s * plan.depth, s, send, k, s, Post(sends, ())),
                (k + (s + 1) * plan.depth, s + 1, finish, k, s, Post((), ())),
            ]
    program, posted = [], defaultdict(list)
    for _, _, kind, k, s, post in sorted(events):
        if kind == finish:
            program += map(Finish, reversed(posted[k, s]))
        elif any(post):
            posted[k, s].append(len(program))
            program.append(post)
    return program


def wires(rates, levels, src, dst):
    uplinks = []
    for level, groups in enumerate(levels):
        leaves, enters = (next(group for group in groups if rank in group) for rank in (src, dst))
        if leaves != enters:
            uplinks += [
                (("out", level, leaves), uplink(rates, leaves)),
                (("in", level, enters), uplink(rates, enters)),
            ]
    ports = [(("out", src), max(rates[src])), (("in", dst), max(rates[dst]))]
    return ports + (uplinks or [((src, dst), rates[src][dst])])


def prediction(model, plan):
    """The seconds and the scratch bytes of `plan`, found by playing the pipeline tick by tick."""
    links, levels = model.links, groupings(model.links.rates)
    library = plan.algorithm in LIBRARY_ALGORITHMS
    layout = Plan(STAND_IN[model.operation]) if library else plan
    loads, messages, received = [], Counter(), Counter()
    for stage in stages(layout, links.size, LENGTH, model.src):
        loads.append(Counter())
        for move in stage:
            if nbytes := (move.stop - move.start) / LENGTH * model.nbytes:
                messages.update((move.src, move.dst))
                received[move.dst] += nbytes
                for wire, rate in wires(links.rates, levels, move.src, move.dst):
                    loads[-1][wire] += nbytes / rate
    count = -(-model.nbytes // plan.segment_bytes) if plan.segment_bytes else 1
    if library:
        return max(sum(loads, Counter()).values()) + links.latency * (len(loads) + count), 0
    ticks = defaultdict(Counter)
    for s, load in enumerate(loads):
        for k in range(count):
            ticks[k + s * plan.depth].update(load)
    busiest = [max(load.values(), default=0) / count for load in ticks.values()]
    transfer = sum(busiest) + max(busiest)
    posting = links.overhead * max(messages.values()) * count
    seconds = max(transfer, posting) + min(transfer, posting) / 4 + links.latency * len(loads) / 2
    scratch = max(received.values()) * min(1, (2 * plan.depth + 1) / count)
    return seconds, 0 if plan.algorithm == "chain" else scratch
