"""The reference language model."""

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
