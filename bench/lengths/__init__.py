"""A Trainer on samples of real lengths, against the stock one and against `batch_rebalance`."""

RANKS, SHARE = 3, 16
"""Each rank's samples in a step of the stock run."""

LONGEST = 1024
