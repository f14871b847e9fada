"""Every way in and every command, on inputs that no other benchmark has."""

from functools import partial

from bench.language import Language, gpt2

SIZES = {
    "small": Language(partial(gpt2, 2, 64, 512), 48, 64, 512, accumulated=2),
    "large": Language(partial(gpt2, 4, 128, 1024), 48, 96, 1024, accumulated=2),
}
FIRST_STEPS = 50
