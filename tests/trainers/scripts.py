"""One small script for each way in. Each also runs without Paceline, so it is its own oracle."""

import contextlib
import importlib
import itertools
import os
import random
import signal
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import paceline
from paceline.balance.assignment import Rates
from paceline.balance.balancer import Balancer
from paceline.balance.costs import Costs
from paceline.balance.pacing import Pacing
from paceline.balance.shares import proportional
from paceline.job import session
from paceline.lending import transfer
from paceline.reporting import process
from paceline.trainers.redealing import Redealer
from paceline.training.current_batch import CurrentBatch
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, mlp

SAMPLES, BATCH, EPOCHS = 70, 4, 3
"""No number of ranks divides an epoch evenly, so the libraries pad it."""

EVERY_RANK = -1

_begin, _imported = CurrentBatch.begin, transfer.imported
_hear, _deal = Costs.hear, Redealer.deal


@dataclass
class Trained:
    parameters: torch.Tensor
    shares: list[tuple[int, ...]]
    """Of each step that Paceline divided."""
    extra: Any = None
    progress: dict = field(default_factory=dict)
    lent: int = 0
    """The calls in which rows went between this rank and another."""
    redealt: set[str] = field(default_factory=set)
    """The units in which a Trainer's steps were dealt by their cost."""

    @property
    def moved(self):
        return self.dealt or self.lent > 0

    @property
    def dealt(self):
        return bool(self.redealt) or any(len(set(shares)) > 1 for shares in self.shares)


def on_ranks(size, function, *args, folder=None, variables=None, must_succeed=True, **kwargs):
    """`folder` is the job's checkpoint folder."""

    def env(rank):
        job = {"PACELINE_CHECKPOINT_DIR": folder} if folder else {}
        torchrun = {"TORCHELASTIC_RUN_ID": "test", "GROUP_RANK": rank, "OMP_NUM_THREADS": 1}
        # Without the device's name, transformers 4 cannot resume on several CPU processes.
        on_cpu = {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"}
        own = variables(rank) if callable(variables) else variables or {}
        return {**on_cpu, "HF_HUB_OFFLINE": 1, **torchrun, **job, **own}

    return (run if must_succeed else launch)(size, function, *args, env=env, **kwargs)


def counting(start):
    """A newcomer has not counted along, so once the workers have changed all go by the step."""
    for number in itertools.count(start):
        joined = session.opened()
        yield process.current().step if joined and joined.peers.generation else number


def train(script, use, *args, fault=None, **options):
    """After the first steps the shares change at every step, which timings would not do on demand.

    A `fault` is a rank, a step, and the signal that the rank sends itself in that step.
    """
    seen, dealt = [], set()
    lent, (observed, heard, plans) = itertools.count(), map(counting, (0, 0, -8))

    def observe(self, seconds, *, room=None):
        if (step := next(observed)) >= 4 and self.follow_speed:
            dice = random.Random(step)
            weights = [dice.random() ** 2 + 0.01 for _ in self.shares]
            self.shares = proportional(self.batch, weights, self._limits, least=self._least)

    def without_stragglers(self, shares):
        return (
            (0, *shares[1:-1], shares[0] + shares[-1]) if max(next(plans), 0) % 4 == 3 else shares
        )

    def begin(self, part):
        seen.append(part.shares)
        _begin(self, part)
        if fault and fault[0] in (dist.get_rank(), EVERY_RANK) and fault[1] == len(seen):
            os.kill(os.getpid(), fault[2])

    def hear(self, figures):
        dice = random.Random(next(heard))
        for own in figures:
            own[:5] = dice.random() * 4, 1, 1, 0.01, 0
            own[:5] /= 0.01 + dice.random() ** 2
        _hear(self, figures)

    def deal(self, units, passes, **options):
        if (work := _deal(self, units, passes, **options)) is not None:
            dealt.add(type(units).__name__)
        return work

    def imported(*args):
        next(lent)
        return _imported(*args)

    Balancer.observe, CurrentBatch.begin, transfer.imported = observe, begin, imported
    Pacing._without_stragglers, Costs.hear, Redealer.deal = without_stragglers, hear, deal
    Costs.own_rates = lambda *_: Rates(4, 1, 1, 0.01)
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model, extra = script(use, *args, **options)
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    parameters = nn.utils.parameters_to_vector(whole).detach()
    names = "step", "total_steps", "saved_step", "resumed_step", "global_batch", "balanced", "ranks"
    names += "sharded_bytes", "loss", "padding_saved"
    progress = {name: getattr(process.current(), name) for name in names}
    return Trained(parameters, seen, extra, progress, next(lent), dealt)


def both(script, *args, **options):
    return train(script, False, *args, **options), train(script, True, *args, **options)


def assert_same(stock, ours, tolerance=1e-9):
    torch.testing.assert_close(ours.parameters, stock.parameters, rtol=0, atol=tolerance)


def terminate_at(step):
    return 1, step, signal.SIGTERM


class Rows(IterableDataset):
    """The points as a stream, which may keep only those of this rank."""

    def __init__(self, sample=lambda point: point, *, own=False):
        self.sample, self.own = sample, own

    def __iter__(self):
        points, step = Points(SAMPLES), dist.get_world_size() if self.own else 1
        count = SAMPLES - SAMPLES % step
        return (self.sample(points[n]) for n in range(dist.get_rank() % step, count, step))


def mean(logits, y):
    return F.cross_entropy(logits, y)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.02)


def ddp(use, _=None, *, loss=mean, accumulate=1, wrap=None, loader=None, options=None):
    """As in PyTorch's tutorial."""
    model = (wrap or DistributedDataParallel)(mlp())
    points = Points(SAMPLES)
    loader = loader() if loader else DataLoader(points, BATCH, sampler=DistributedSampler(points))
    optimizer = adamw(model)
    schedule, epochs = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7), range(EPOCHS)
    if use:
        model, loader = paceline.prepare(model, loader, **(options or {}))
        paceline.checkpoint(loader, {"optimizer": optimizer, "schedule": schedule}, every_steps=6)
        epochs = loader.epochs(EPOCHS)
    for epoch in epochs:
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for number, (x, y, _) in enumerate(loader, start=1):
            with model.no_sync() if number % accumulate else contextlib.nullcontext():
                loss(model(x), y).backward()
            if number % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        schedule.step()
    return model, None


def accelerated(use, folder=None, *, accumulate=2, data=None, loss=mean, **options):
    import accelerate

    kind = paceline.accelerate.Accelerator if use else accelerate.Accelerator
    accelerator = kind(cpu=True, gradient_accumulation_steps=accumulate, **options)
    model, points = mlp(), Points(SAMPLES)
    loader = DataLoader(data(), BATCH) if data else DataLoader(points, BATCH, shuffle=True)
    optimizer = adamw(model)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    model, optimizer, loader, tests, schedule = accelerator.prepare(
        model, optimizer, loader, DataLoader(points, 8), schedule
    )
    gathered, tested = [], []
    for _ in accelerator.epochs(EPOCHS) if use else range(EPOCHS):
        model.train()
        for x, y, index in loader:
            with accelerator.accumulate(model):
                accelerator.backward(last := loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            gathered += accelerator.gather_for_metrics(index).tolist()
        assert last.isfinite()
        model.eval()
        with torch.no_grad():
            scores = [accelerator.gather_for_metrics(model(x)) for x, _, _ in tests]
        tested.append(torch.cat(scores))
    return model, (gathered, tested[-1])


def strategy(use, sharded):
    if not sharded:
        return paceline.lightning.PacelineStrategy() if use else "ddp"
    from lightning.pytorch.strategies import ModelParallelStrategy

    kind = paceline.lightning.PacelineModelParallelStrategy if use else ModelParallelStrategy
    return kind(data_parallel_size=dist.get_world_size(), tensor_parallel_size=1)


def lightning(use, folder, *, package="lightning", data=None, manual=False, resume=None, **options):
    sharded = options.pop("sharded", False)
    library = importlib.import_module(package)
    logged = []

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.automatic_optimization = mlp(), not manual

        def configure_model(self):
            for unit in (self.layers[0], self.layers) if sharded else ():
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch, _):
            pairs = batch if len(batch) == 2 else [batch]
            loss = sum(mean(self.layers(x), y) for x, y, _ in pairs)
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
            if manual:
                self.optimizers().zero_grad()
                self.manual_backward(loss)
                self.optimizers().step()
            return loss

        def validation_step(self, batch, _):
            self.log("tested", mean(self.layers(batch[0]), batch[1]), sync_dist=True)

        def on_train_batch_end(self, *_):
            logged.append(self.trainer.callback_metrics["loss_step"].item())

        def configure_optimizers(self):
            optimizer = adamw(self)
            each_step = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
            each_epoch = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
            return [optimizer], [{"scheduler": each_step, "interval": "step"}, each_epoch]

    module, points = Module(), Points(SAMPLES)
    options = {"accumulate_grad_batches": 1 if manual else 2, "max_epochs": EPOCHS, **options}
    options.setdefault("enable_checkpointing", "callbacks" in options)
    if "callbacks" in options:
        options["callbacks"] = options["callbacks"]()
    trainer = library.Trainer(
        accelerator="cpu",
        num_nodes=int(os.environ["WORLD_SIZE"]),
        strategy=strategy(use, sharded),
        precision="32-true" if sharded else "64-true",  # It then leaves the types alone.
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    loader = data() if data else DataLoader(points, BATCH, shuffle=True)
    trainer.fit(module, loader, DataLoader(points, 8), ckpt_path=resume)
    return module, (logged, {name: v.item() for name, v in trainer.callback_metrics.items()})


def texts(count=SAMPLES):
    """Generated token sequences of many lengths."""
    dice = random.Random(1)
    rows = [[dice.randrange(3, 32) for _ in range(dice.randrange(3, 12))] for _ in range(count)]
    return [{"input_ids": row} for row in rows]


def padded(samples):
    rows = [torch.as_tensor(sample["input_ids"]) for sample in samples]
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def llama():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 16, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def arguments(folder, kind=None, **options):
    import transformers

    usual = {
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": EPOCHS,
        # Adam would magnify the rounding of the losses that transformers takes in float32.
        "optim": "adamw_torch",
        "adam_epsilon": 0.01,
        "learning_rate": 0.02,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    return (kind or transformers.TrainingArguments)(str(folder), **usual | options)


def finish(trainer, use, resume=None):
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    if use:
        assert paceline.huggingface.prepare_trainer(trainer) is trainer
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model, trainer.state.log_history


def trainer(
    use, folder, *, kind=None, model=llama, data=texts, collate=padded, resume=None, **options
):
    import transformers

    made = (kind() if kind else transformers.Trainer)(
        model(),
        arguments(folder, **options),
        data_collator=collate,
        train_dataset=data(),
        eval_dataset=data(),
    )
    return finish(made, use, resume)


WAYS = {"ddp": ddp, "accelerate": accelerated, "lightning": lightning, "trainer": trainer}
TOLERANCES = dict.fromkeys(WAYS, 1e-9) | {"trainer": 1e-6}
