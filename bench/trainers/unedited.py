"""Scripts whose samples cannot simply be dealt. The images and tokens are random."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from bench.language import TOKENS, VOCABULARY, llama
from bench.trainers.job import Job
from bench.trainers.scripts import run_trainer, trainer_options

IMAGES = 32
"""Of each rank, in a step."""

MICRO_BATCH, ACCUMULATED = 2, 8


def cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in (3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2), (128, 128, 1):
        layers += nn.Conv2d(before, after, 3, stride, 1), nn.GroupNorm(8, after), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 64))


class _Block(nn.Module):
    def __init__(self, before: int, after: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *_normalised(before, after, 3, stride), nn.ReLU(), *_normalised(after, after, 3, 1)
        )
        self.skip = nn.Sequential(*_normalised(before, after, 1, stride) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.main(x) + self.skip(x))


def _normalised(before: int, after: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet() -> nn.Module:
    """Of three blocks, with nine BatchNorms."""
    blocks = _Block(32, 32, 1), _Block(32, 64, 2), _Block(64, 128, 2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*_normalised(3, 32, 3, 1), nn.ReLU(), *blocks, *head)


def _contrasting(model: nn.Module, x: Tensor, _: Tensor) -> Tensor:
    """Two mixed views of each image must find each other."""
    x = x[: len(x) // 2]
    views = torch.cat([0.8 * x + 0.2 * x.flip(0), 0.8 * x.flip(3) + 0.2 * x.roll(1, 0)])
    first, second = F.normalize(model(views)).chunk(2)
    return F.cross_entropy(first @ second.T / 0.2, torch.arange(len(x)))


def _classifying(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x), y)


def _on_images(make: Callable[[], nn.Module], loss: Callable[..., Tensor], job: Job) -> None:
    job.run_unedited()
    torch.manual_seed(0)
    model = DistributedDataParallel(make(), **job.ddp_options)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    generator = torch.Generator().manual_seed(dist.get_rank())
    images = torch.randn(512, 3, 32, 32, generator=generator)
    for _ in range(job.epochs):
        job.pause()
        for _ in range(job.steps):
            chosen = torch.randint(len(images), (IMAGES,), generator=generator)
            loss(model, images[chosen], chosen % 10).backward()
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def contrastive(job: Job) -> None:
    _on_images(cnn, _contrasting, job)


def batch_norm(job: Job) -> None:
    _on_images(resnet, _classifying, job)


def supervised(job: Job) -> None:
    import datasets
    import tokenizers
    import transformers
    import trl

    job.run_unedited()
    datasets.disable_progress_bars()
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    shape = job.steps * MICRO_BATCH * ACCUMULATED * dist.get_world_size(), TOKENS
    rows = torch.randint(2, VOCABULARY, shape, generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory() as folder:
        arguments = trl.SFTConfig(
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=ACCUMULATED,
            gradient_checkpointing=False,
            bf16=False,
            **trainer_options(job, folder),
        )
        data = datasets.Dataset.from_dict({"input_ids": rows.tolist()})
        trainer: Any = trl.SFTTrainer(
            llama(), arguments, train_dataset=data, processing_class=tokenizer
        )
        run_trainer(job, trainer)
