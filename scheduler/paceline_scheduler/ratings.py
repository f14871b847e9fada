"""A first guess at how fast each GPU model trains, until a workload has been measured on it.

The ratings are estimates for mixed-precision training, with a V100 as 1. They follow the makers'
figures for arithmetic and memory bandwidth, and are not measurements.
"""

import re
from functools import lru_cache

CPU = "cpu"
UNKNOWN_GPU = "unknown GPU"

# The first whose words all occur in the name wins.
RATINGS = {
    "GB200": 12.0,
    "B200": 11.0,
    "GH200": 6.5,
    "H200": 6.5,
    "H100 PCIE": 4.2,
    "H100": 5.5,
    "H800": 5.5,
    "A100": 2.4,
    "A800": 2.4,
    "5090": 3.2,
    "4090": 2.2,
    "L40S": 2.2,
    "6000 ADA": 2.0,
    "L40": 1.6,
    "A6000": 1.3,
    "A40": 1.2,
    "A30": 1.2,
    "3090": 1.2,
    "A5000": 1.0,
    "V100": 1.0,
    "V100S": 1.1,
    "A10": 0.9,
    "A10G": 0.8,
    "L4": 0.7,
    "2080": 0.65,
    "P100": 0.5,
    "T4": 0.4,
    "1080": 0.35,
    "1070": 0.25,
    "K80": 0.15,
}
_UNLISTED = 1.0


@lru_cache(maxsize=1024)
def model_name(reported: str) -> str:
    """One spelling for the driver's `Tesla T4` and a node label's `Tesla-T4`."""
    return " ".join(re.split(r"[\s_-]+", reported.strip()))


@lru_cache(maxsize=1024)
def rating(model: str) -> float:
    words = set(model_name(model).upper().split())
    return next((r for name, r in RATINGS.items() if words >= set(name.split())), _UNLISTED)
