"""The callbacks, in real Hugging Face and Lightning trainers."""

import dataclasses
import importlib.util

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from paceline.reporting import process
from paceline.reporting.summary import summarise
from paceline_core.contract.worker import Outcome
from tests.runtime.ranks import run
from tests.runtime.scripts import Points, mlp

FIELDS = "step", "total_steps", "saved_step", "resumed_step", "gradient_bytes"


def needs(*packages):
    missing = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {', '.join(missing)}")


def reported():
    summary = dataclasses.asdict(summarise(process.current(), Outcome.FINISHED))
    return [summary[name] for name in FIELDS], summary["loss"]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


def with_hugging_face(folder):
    from transformers import Trainer, TrainingArguments

    from paceline.huggingface import PacelineCallback

    results = []
    for steps, resume in ((5, None), (9, True)):
        arguments = TrainingArguments(
            folder, max_steps=steps, save_steps=2, logging_steps=1, use_cpu=True, disable_tqdm=True
        )
        data = [{"x": x, "labels": y} for x, y, _ in Points()]
        trainer = Trainer(
            Classifier(), arguments, train_dataset=data, callbacks=[PacelineCallback()]
        )
        trainer.train(resume_from_checkpoint=resume)
        results.append((*reported(), trainer.state.log_history[-2]["loss"]))
    return results


def with_lightning(folder, package):
    lightning = importlib.import_module(package)
    environments = importlib.import_module(f"{package}.plugins.environments")
    from paceline.lightning import PacelineCallback

    class Module(lightning.LightningModule, Classifier):
        def training_step(self, batch, _):
            self.last = Classifier.forward(self, *batch[:2])["loss"]
            return self.last

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    results, resume = [], None
    for steps in (5, 9):
        saver = lightning.callbacks.ModelCheckpoint(folder, every_n_train_steps=2)
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_steps=steps,
            accumulate_grad_batches=2,
            callbacks=[PacelineCallback(), saver],
            logger=False,
            # Left to choose, Lightning loads mpi4py, which fails where no MPI library is installed.
            plugins=[environments.LightningEnvironment()],
            enable_progress_bar=False,
        )
        module = Module()
        trainer.fit(module, DataLoader(Points(), 2), ckpt_path=resume)
        resume = saver.best_model_path
        results.append((*reported(), module.last.item()))
    return results


@needs("transformers", "accelerate")
def test_hugging_face_trainer(tmp_path):
    first, second = run(1, with_hugging_face, tmp_path)[0].value
    assert (first[0], second[0]) == ([5, 5, 5, None, 664], [9, 9, 9, 5, 664])
    assert second[1] == pytest.approx(second[2])


@pytest.mark.parametrize(
    "package",
    [
        pytest.param("lightning.pytorch", marks=needs("lightning")),
        pytest.param("pytorch_lightning", marks=needs("pytorch_lightning")),
    ],
)
def test_lightning_trainer(tmp_path, package):
    first, second = run(1, with_lightning, tmp_path, package)[0].value
    assert (first[0], second[0]) == ([5, 5, 4, None, 664], [9, 9, 8, 4, 664])
    assert second[1] == pytest.approx(second[2])
