"""Values of any size come whole, whatever the sizes before them."""

import random

from paceline.job import session
from tests.runtime.ranks import run


def letter(turn, sender, receiver):
    dice = random.Random(f"{turn} {sender} {receiver}")
    return dice.randbytes(dice.choice([0, 1, 230, 241, 256, 300, 5000, 200_000]))


def turns_that_differ():
    peers, wrong = session.current().peers, []
    ranks = range(peers.size)
    for turn in range(60):
        swapped = peers.swap([letter(turn, peers.rank, to) for to in ranks])
        if swapped != [letter(turn, of, peers.rank) for of in ranks if of != peers.rank]:
            wrong.append(("swap", turn))
        if peers.gather(letter(turn, peers.rank, None)) != [letter(turn, of, None) for of in ranks]:
            wrong.append(("gather", turn))
    return wrong


def test_swaps_and_gathers_of_changing_sizes():
    assert [rank.value for rank in run(3, turns_that_differ)] == [[]] * 3
