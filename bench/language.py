"""The language models that are timed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

BATCH, TOKENS, VOCABULARY = 42, 64, 2048


def llama(
    layers: int = 4, width: int = 256, feed_forward: int = 688, vocabulary: int = VOCABULARY
) -> Any:
    import transformers  # It takes seconds, which the other models' cases are spared.

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=4,
        vocab_size=vocabulary,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def gpt2(layers: int, width: int, vocabulary: int) -> Any:
    import transformers

    torch.manual_seed(0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), 0)
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=4, n_positions=128, vocab_size=vocabulary, **ends
    )
    config.use_cache = False
    return transformers.GPT2LMHeadModel(config)


@dataclass(frozen=True)
class Language:
    """A model, and the random tokens that it trains on."""

    model: Callable[[], Any]
    batch: int
    """Of all ranks, in a step."""
    tokens: int
    vocabulary: int
    accumulated: int = 1
    """Under a trainer, the batches of a step."""

    def data(self, steps: int) -> list[dict[str, torch.Tensor]]:
        shape, generator = (steps * self.batch, self.tokens), torch.Generator().manual_seed(0)
        rows = torch.randint(self.vocabulary, shape, generator=generator)
        return [{"input_ids": row, "labels": row} for row in rows]


LLAMA = Language(llama, BATCH, TOKENS, VOCABULARY)
