from transformers import LlamaConfig, LlamaForCausalLM


def tiny_llama() -> LlamaForCausalLM:
    """With random weights, and a token for each byte."""
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **shape))
