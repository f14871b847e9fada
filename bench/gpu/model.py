"""A decoder-only transformer. The tokens are random: only time is measured."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F


@dataclass(frozen=True)
class Shape:
    """By default as wide as GPT-2 medium, with fewer layers so that it compiles in a minute."""

    width: int = 1024
    heads: int = 16
    layers: int = 6
    context: int = 1024
    vocabulary: int = 16384


class Block(nn.Module):
    """Causal attention and then a feed-forward layer, each after a norm."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        width, self.heads = shape.width, shape.heads
        self.to_heads = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            self.to_heads(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        serving_while_idle = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(serving_while_idle.transpose(1, 2).flatten(2))
        output: Tensor = x + self.feed_forward(x)
        return output


class Transformer(nn.Module):
    """Gives the logits of each next token. The output layer shares the embedding's weights."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(shape.vocabulary, shape.width))
        self.positions = nn.Parameter(0.02 * torch.randn(shape.context, shape.width))
        blocks = [Block(shape) for _ in range(shape.layers)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(shape.width))

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.blocks(F.embedding(tokens, self.tokens) + self.positions), self.tokens)
