"""Scripts for the three trainers and for plain loops, put together from the features that a
restart can lose. Each also runs without Paceline, so it is its own oracle."""

import os
import random
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset

import paceline
from tests.runtime.scripts import Points, mlp
from tests.trainers import scripts
from tests.trainers.scripts import BATCH, EVERY_RANK, adamw, mean
from tests.trainers.test_huggingface import Classifier

EPOCHS, SAMPLES = 5, 44


def processes():
    return int(os.environ["WORLD_SIZE"])


@dataclass(frozen=True)
class Stop:
    how: str
    """`sigterm`, `one dies`, `all die`, `dies evaluating` or `dies at the end`."""
    when: int
    """The batch, or the evaluation, counted in that attempt."""
    ranks_after: int

    def fault(self, ranks):
        who = {"sigterm": ranks - 1, "one dies": self.when % ranks, "all die": EVERY_RANK}
        number = signal.SIGTERM if self.how == "sigterm" else signal.SIGKILL
        return (who[self.how], self.when, number) if self.how in who else None


@dataclass(frozen=True)
class Script:
    way: str
    stops: tuple[Stop, ...] = ()
    ranks: int = 2
    accumulate: int = 1
    schedule: str = "none"
    patience: int | None = None
    kept: int = 1
    """Of the trainer's own checkpoints."""
    every: int | None = None
    """Steps between evaluations, if they do not follow each epoch."""
    folds: int = 1
    scores: tuple[float, ...] = (3, 1, 2, 4, 5)
    loses_outputs: bool = False
    """The trainer's own folder goes with the pod."""
    logger: bool = False
    dropout: bool = False
    """Only on one process, where no rows are lent."""
    trains_on: bool = False
    """The same trainer is called again, for two more epochs."""
    divides: str = ""
    """What the script divides by the number of processes: `batch`, `accumulation` or `steps`."""

    def per_process(self, what, usual):
        return usual * self.ranks // processes() if what == self.divides else usual

    def score(self, step):
        """It depends on nothing that a resize rounds differently."""
        return float(self.scores[step * self.accumulate * self.ranks // 9 % len(self.scores)])


def generate(seed):
    dice = random.Random(seed)
    way, ranks = [*WAYS][seed % len(WAYS)], dice.choice([1, 2, 2, 3])
    ways_to_stop = ["sigterm"] * 3 + ["one dies", "all die", "dies evaluating", "dies at the end"]
    stops = [
        Stop(
            how, dice.randint(1, 3 if how == "dies evaluating" else 12), dice.choice([ranks, 2, 1])
        )
        for how in dice.choices(ways_to_stop, k=dice.randint(1, 3))
    ]
    return Script(
        way,
        tuple(stops),
        ranks,
        accumulate=dice.choice([1, 2]) if way != "plain" else 1,
        schedule=dice.choice(["none", "by processes", "plateau"]),
        patience=dice.choice([None, 2, 3]),
        kept=dice.choice([1, 2]),
        every=dice.choice([None, 2]) if way in ("trainer", "lightning") else None,
        folds=dice.choice([1, 1, 2]),
        scores=tuple(dice.sample(range(20), 7)),
        loses_outputs=way in ("trainer", "lightning") and dice.random() < 0.25,
        logger=dice.random() < 0.5,
        divides=dice.choice(["", "accumulation" if way != "trainer" else "steps"]),
        dropout=ranks == 1 and all(stop.ranks_after == 1 for stop in stops),
        trains_on=way in ("trainer", "lightning") and dice.random() < 0.3,
    )


class Attempt:
    """One process's run of a script."""

    def __init__(self, use, script, folder, stop):
        self.use, self.script, self.folder, self.stop = use, script, folder, stop
        self.evaluations = 0

    def evaluate(self, step):
        self.evaluations += 1
        if self.stop and (self.stop.how, self.stop.when) == ("dies evaluating", self.evaluations):
            self.die(processes() - 1)
        dist.barrier()
        return self.script.score(step)

    def network(self):
        return mlp(nn.Dropout() if self.script.dropout else None)

    def die(self, rank):
        if dist.get_rank() == rank:
            os.kill(os.getpid(), signal.SIGKILL)

    def schedule(self, optimizer, steps):
        if self.script.schedule == "plateau":
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1)
        if self.script.schedule == "none":
            return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1)
        length = steps * processes()
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / length))


def run(use, script, folder, stop=None):
    attempt, results = Attempt(use, script, folder, stop), []
    for fold in range(script.folds):
        data = Subset(Points(SAMPLES + 8), range(8 * fold, SAMPLES + 8 * fold))
        results.append(WAYS[script.way](attempt, data, folder / f"fold-{fold}"))
    if stop and stop.how == "dies at the end":
        attempt.die(0)
    return nn.ModuleList(model for model, _ in results), [facts for _, facts in results]


class Patience(dict):
    def __init__(self):
        super().__init__(best=float("inf"), bad=0, epoch=None)

    def state_dict(self):
        return dict(self)

    load_state_dict = dict.update

    def ends_epoch(self, attempt, epoch, model, schedule, out):
        """Whether to stop early."""
        score = attempt.evaluate(4 * epoch)
        if attempt.script.schedule == "plateau":
            schedule.step(score)
        self["bad"] += 1
        if score < self["best"]:
            self.update(best=score, bad=0, epoch=epoch)
        if dist.get_rank() == 0:
            out.mkdir(parents=True, exist_ok=True)
            torch.save(model.state_dict(), out / f"epoch-{epoch}.pt")
        return self["bad"] == attempt.script.patience


def plain(attempt, data, out):
    model, patience, epochs = attempt.network(), Patience(), range(EPOCHS)
    optimizer = adamw(model)
    schedule = attempt.schedule(optimizer, 40)
    model, loader = paceline.prepare(model, DataLoader(data, 2 * BATCH, shuffle=True))
    if attempt.use:
        state = {"optimizer": optimizer, "schedule": schedule, "patience": patience}
        paceline.checkpoint(loader, state, every_steps=5)
        epochs = loader.epochs(EPOCHS)
    for epoch in epochs:
        for x, y, _ in loader:
            mean(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            if attempt.script.schedule != "plateau":
                schedule.step()
        if patience.ends_epoch(attempt, epoch, model, schedule, out):
            break
    return model, (dict(patience), optimizer.param_groups[0]["lr"])


def accelerated(attempt, data, out):
    import accelerate

    script, patience = attempt.script, Patience()
    kind = paceline.accelerate.Accelerator if attempt.use else accelerate.Accelerator
    if not hasattr(attempt, "accelerator"):
        accumulate = script.per_process("accumulation", script.accumulate) or 1
        attempt.accelerator = kind(cpu=True, gradient_accumulation_steps=accumulate)
    accelerator, model = attempt.accelerator, attempt.network()
    accelerator.free_memory()
    optimizer = adamw(model)
    schedule = attempt.schedule(optimizer, 110)
    model, optimizer, loader, stepped = accelerator.prepare(
        model, optimizer, DataLoader(data, script.per_process("batch", 2), shuffle=True), schedule
    )
    accelerator.register_for_checkpointing(patience)
    for epoch in accelerator.epochs(EPOCHS) if attempt.use else range(EPOCHS):
        for x, y, _ in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := mean(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
                if script.schedule != "plateau":
                    stepped.step()
        assert loss.isfinite()
        if patience.ends_epoch(attempt, epoch, accelerator.unwrap_model(model), schedule, out):
            break
    return accelerator.unwrap_model(model), (dict(patience), optimizer.param_groups[0]["lr"])


def trainer(attempt, data, out):
    import transformers

    script, when = attempt.script, "steps" if attempt.script.every else "epoch"
    kinds = {"none": "constant", "by processes": "cosine", "plateau": "reduce_lr_on_plateau"}
    arguments = scripts.arguments(
        out,
        num_train_epochs=EPOCHS,
        max_steps=script.per_process("steps", 16) if script.divides else -1,
        gradient_accumulation_steps=script.accumulate,
        lr_scheduler_type=kinds[script.schedule],
        lr_scheduler_kwargs={"factor": 0.5, "patience": 1} if script.schedule == "plateau" else {},
        warmup_steps=processes() if script.schedule == "by processes" else 0,
        eval_strategy=when,
        save_strategy=when,
        eval_steps=script.every,
        save_steps=script.every or 500,
        save_total_limit=script.kept,
        load_best_model_at_end=True,
        metric_for_best_model="score",
        greater_is_better=False,
        eval_on_start=script.logger and script.schedule != "plateau",
    )
    stopper = transformers.EarlyStoppingCallback(script.patience or 99)
    samples = [{"x": x, "labels": y} for x, y, _ in data]
    model = Classifier()
    model.layers = attempt.network()
    made = transformers.Trainer(
        model,
        arguments,
        train_dataset=samples,
        eval_dataset=samples[:6],
        callbacks=[stopper],
        compute_metrics=lambda _: {"score": attempt.evaluate(made.state.global_step)},
    )
    model, history = scripts.finish(made, attempt.use)
    if script.trains_on:
        made.args.num_train_epochs, made.args.output_dir = 2, str(out / "more")
        model, history = scripts.finish(made, attempt.use)
    scores = [(line["step"], line["eval_score"]) for line in history if "eval_score" in line]
    best, rate = Path(made.state.best_model_checkpoint).name, made.optimizer.param_groups[0]["lr"]
    return model, (best, made.state.global_step, rate, scores, stopper.state()["attributes"])


def lightning(attempt, data, out):
    import lightning.pytorch as library

    script = attempt.script

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = attempt.network()

        def training_step(self, batch, number):
            self.log("number", float(number), on_epoch=True, on_step=False, batch_size=1)
            return mean(self.layers(batch[0]), batch[1])

        def validation_step(self, *_):
            pass

        def on_validation_epoch_end(self):
            self.log("score", attempt.evaluate(self.global_step))

        def configure_optimizers(self):
            schedule = attempt.schedule(optimizer := adamw(self), 60)
            interval = "epoch" if script.schedule == "plateau" else "step"
            each = {"scheduler": schedule, "interval": interval, "monitor": "score"}
            return {"optimizer": optimizer, "lr_scheduler": each}

    saver = library.callbacks.ModelCheckpoint(
        monitor="score", save_top_k=script.kept, save_last=True
    )
    stopper = library.callbacks.EarlyStopping("score", patience=script.patience or 99)
    made = library.Trainer(
        accelerator="cpu",
        num_nodes=processes(),
        strategy=scripts.strategy(attempt.use, sharded=False),
        precision="64-true",
        max_epochs=EPOCHS,
        max_steps=500 if script.logger else -1,  # Lightning resumes otherwise if it has one.
        accumulate_grad_batches=script.per_process("accumulation", script.accumulate) or 1,
        val_check_interval=script.every and script.every * script.accumulate,
        num_sanity_val_steps=0,
        default_root_dir=out,
        logger=script.logger and library.loggers.CSVLogger(out),
        callbacks=[saver, stopper],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, loaders = Module(), (DataLoader(data, BATCH, shuffle=True), DataLoader(Points(3), 3))
    made.fit(module, *loaders)
    if script.trains_on:
        made.fit_loop.max_epochs += 2
        made.fit(module, *loaders)
    best = torch.load(saver.best_model_path, weights_only=False)["state_dict"]
    metrics = {name: float(value) for name, value in made.callback_metrics.items()}
    rate, name = made.optimizers[0].param_groups[0]["lr"], Path(saver.best_model_path).name
    module.load_state_dict({k: v + module.state_dict()[k] for k, v in best.items()})
    return module, (name, made.global_step, rate, stopper.wait_count, metrics)


WAYS = {"plain": plain, "accelerate": accelerated, "trainer": trainer, "lightning": lightning}
