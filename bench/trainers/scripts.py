"""A language model, trained in each library's usual way."""

import tempfile
from collections.abc import Iterable
from typing import Any

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.distributed import fsdp
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from bench.trainers.job import Job


def train(job: Job, model: Any, loader: Any) -> None:
    """The plain loop. It saves if its loader is Paceline's, and it has a folder."""
    optimizer = adamw(model)
    epochs: Iterable[int] = range(job.epochs)
    if job.folder and hasattr(loader, "epochs"):
        paceline.checkpoint(loader, {"optimizer": optimizer})
        epochs = loader.epochs(job.epochs)
    for _ in epochs:
        job.pause()
        for batch in loader:
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def own_loader(job: Job) -> Any:
    return DataLoader(data := job.data(), job.own_batch, sampler=DistributedSampler(data))


def in_ddp(job: Job) -> Any:
    return DistributedDataParallel(job.language.model(), **job.ddp_options)


def layers_of(model: Any) -> Any:
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


def in_fsdp(job: Job) -> Any:
    model = job.language.model()
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))  # type: ignore[attr-defined]
    for unit in (*layers_of(model), model):
        fsdp.fully_shard(unit, mesh=mesh)
    return model


def ddp(job: Job) -> None:
    parts = in_ddp(job), own_loader(job)
    train(job, *paceline.prepare(*parts) if job.with_paceline else parts)


def accelerated(job: Job) -> None:
    job.run_unedited()
    handlers = [accelerate.DistributedDataParallelKwargs(**job.ddp_options)]
    accelerator = accelerate.Accelerator(cpu=True, kwargs_handlers=handlers)
    model, loader = job.language.model(), DataLoader(job.data(), job.own_batch, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
    for _ in (accelerator.epochs if job.folder else range)(job.epochs):
        job.pause()
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    job.pause()


def trainer_options(job: Job, folder: str) -> dict[str, Any]:
    return {
        "output_dir": folder,
        "num_train_epochs": job.epochs,
        "ddp_find_unused_parameters": False,
        "ddp_bucket_cap_mb": job.bucket_mb,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }


def run_trainer(job: Job, trainer: Any) -> None:
    class Pausing(transformers.TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, **__: Any) -> None:
            job.pause()

        on_train_end = on_epoch_begin

    trainer.add_callback(Pausing())
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def huggingface(job: Job) -> None:
    job.run_unedited()
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            per_device_train_batch_size=job.own_batch // job.language.accumulated,
            gradient_accumulation_steps=job.language.accumulated,
            **trainer_options(job, folder),
        )
        run_trainer(job, transformers.Trainer(job.language.model(), arguments, None, job.data()))


def lit(job: Job) -> None:
    """One that accumulates also logs each batch's loss over all ranks."""
    job.run_unedited()
    accumulated = job.language.accumulated

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = job.language.model()

        def training_step(self, batch: Any) -> Any:
            loss = self.model(**batch).loss
            if accumulated > 1:
                self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self) -> Any:
            return adamw(self)

        def on_train_epoch_start(self) -> None:
            job.pause()

        on_train_end = on_train_epoch_start

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            num_nodes=dist.get_world_size(),
            strategy=DDPStrategy(**job.ddp_options),
            plugins=[LightningEnvironment()],
            max_epochs=job.epochs,
            accumulate_grad_batches=accumulated,
            gradient_clip_val=1.0,
            default_root_dir=folder,
            enable_model_summary=False,
            **quiet,
        )
        trainer.fit(Module(), DataLoader(job.data(), job.own_batch // accumulated, shuffle=True))


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)


SCRIPTS = {"huggingface": huggingface, "lightning": lit, "accelerate": accelerated, "ddp": ddp}
