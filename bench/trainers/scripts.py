"""One language model, trained in each library's usual way. The tokens are random.

Each script calls `pause` before every epoch and after the last.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from bench.language import BATCH, TOKENS, VOCABULARY, llama
from paceline.accelerate import Accelerator
from paceline.huggingface import prepare_trainer
from paceline.lightning import PacelineStrategy


@dataclass(frozen=True)
class Job:
    with_paceline: bool
    epochs: int
    steps: int
    """In each epoch."""
    pause: Callable[[], None]
    bucket_mb: int | None
    """None is DDP's default."""

    @property
    def ddp_options(self) -> dict[str, Any]:
        chosen = {"bucket_cap_mb": self.bucket_mb} if self.bucket_mb else {}
        return {"gradient_as_bucket_view": True, **chosen}

    @property
    def own_batch(self) -> int:
        return BATCH // dist.get_world_size()

    def data(self) -> Any:
        shape, generator = (self.steps * BATCH, TOKENS), torch.Generator().manual_seed(0)
        rows = torch.randint(VOCABULARY, shape, generator=generator)
        return [{"input_ids": row, "labels": row} for row in rows]


def ddp(job: Job) -> None:
    data, model = job.data(), DistributedDataParallel(llama(), **job.ddp_options)
    sampler: Any = DistributedSampler(data)
    loader: Any = DataLoader(data, job.own_batch, sampler=sampler)
    optimizer = _adamw(model)
    if job.with_paceline:
        model, loader = paceline.prepare(model, loader)
    for epoch in range(job.epochs):
        job.pause()
        sampler.set_epoch(epoch)
        for batch in loader:
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def accelerated(job: Job) -> None:
    handlers = [accelerate.DistributedDataParallelKwargs(**job.ddp_options)]
    kind = Accelerator if job.with_paceline else accelerate.Accelerator
    accelerator, model = kind(cpu=True, kwargs_handlers=handlers), llama()
    loader = DataLoader(job.data(), job.own_batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, _adamw(model), loader)
    for _ in range(job.epochs):
        job.pause()
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def pausing(job: Job) -> Any:
    class Pausing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            job.pause()

        on_train_end = on_epoch_begin

    return Pausing()


def huggingface(job: Job) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.own_batch,
            num_train_epochs=job.epochs,
            ddp_find_unused_parameters=False,
            ddp_bucket_cap_mb=job.bucket_mb,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            llama(), arguments, train_dataset=job.data(), callbacks=[pausing(job)]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        (prepare_trainer(trainer) if job.with_paceline else trainer).train()


def lit(job: Job) -> None:
    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = llama()

        def training_step(self, batch: Any) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> Any:
            return _adamw(self)

        def on_train_epoch_start(self) -> None:
            job.pause()

        on_train_end = on_train_epoch_start

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            num_nodes=dist.get_world_size(),
            strategy=(PacelineStrategy if job.with_paceline else DDPStrategy)(**job.ddp_options),
            plugins=[LightningEnvironment()],
            max_epochs=job.epochs,
            gradient_clip_val=1.0,
            default_root_dir=folder,
            barebones=True,
        )
        trainer.fit(Module(), DataLoader(job.data(), job.own_batch, shuffle=True))


def _adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)


SCRIPTS = {"huggingface": huggingface, "lightning": lit, "accelerate": accelerated, "ddp": ddp}
