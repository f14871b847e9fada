"""Between the ranks' own places in the data, and the one that a checkpoint holds."""

from typing import Any

from torch.utils.data import DataLoader

from paceline.job.peers import Peers
from paceline.job.seams import DataPlace, Scattered
from paceline.sampling import randomness


def join(own: DataPlace, peers: Peers) -> DataPlace:
    """Collective. Rank 0's answer is complete."""
    source = own["source"]
    ranks = peers.gather((own["random"][0], isinstance(source, Scattered) and source))
    if isinstance(source, Scattered):
        source = {name: {} for name in source}
        for _, theirs in ranks:
            for name, entries in (theirs or {}).items():
                source[name] |= entries
    joined = own.copy()
    joined["random"], joined["source"] = [state for state, _ in ranks], source
    return joined


def restore_random(saved: DataPlace, loader: DataLoader[Any], rank: int) -> None:
    states, step = saved["random"], saved["step"]
    if rank < len(states):
        randomness.restore(states[rank], randomness.generators_of(loader))
        randomness.refresh(states[rank], rank, step)
    else:
        randomness.diverge(rank, step)
