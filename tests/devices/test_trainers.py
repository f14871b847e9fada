"""Each trainer gives its stock result under moving shares. It makes the process group itself."""

import importlib.util

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader

import paceline
from tests.runtime.scripts import Points, mlp
from tests.trainers import scripts
from tests.trainers.test_fsdp import as_if_on_gpus

# On the CPU, tests/trainers covers the same in `make test`.
pytestmark = pytest.mark.platforms("cpu-long", "nccl")

PODS = 0, 1, 2


def loader():
    return DataLoader(Points(scripts.SAMPLES), scripts.BATCH, shuffle=True)


def trainer(use, folder, device):
    return scripts.trainer(use, folder, use_cpu=device == "cpu")


def sharded_trainer(use, folder, device):
    if device == "cpu":
        as_if_on_gpus()
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    return scripts.trainer(use, folder, use_cpu=device == "cpu", fsdp=True, fsdp_config=config)


def accelerated(use, folder, device):
    import accelerate

    kind = paceline.accelerate.Accelerator if use else accelerate.Accelerator
    accelerator, model = kind(cpu=device == "cpu", gradient_accumulation_steps=2), mlp()
    model, optimizer, batches = accelerator.prepare(model, scripts.adamw(model), loader())
    for _ in range(scripts.EPOCHS):
        for x, y, _ in batches:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
    return model, None


def lit(use, folder, device):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, batch):
            x, y, _ = batch
            assert x.device.type == device
            loss = F.cross_entropy(self.layers(x), y)
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return scripts.adamw(self)

    module = Module()
    lightning.Trainer(
        accelerator=device,
        devices=1,
        num_nodes=len(PODS),
        strategy=paceline.lightning.PacelineStrategy() if use else "ddp",
        precision="64-true",
        max_epochs=scripts.EPOCHS,
        accumulate_grad_batches=2,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(module, loader())
    return module, None


# transformers takes its norms and its loss in float32.
WAYS = {
    "Trainer": (trainer, ["transformers", "accelerate"], 1e-5),
    "Trainer with FSDP2": (sharded_trainer, ["transformers", "accelerate"], 1e-5),
    "Accelerate": (accelerated, ["accelerate"], 1e-9),
    "Lightning": (lit, ["lightning"], 1e-9),
}


def stock_and_ours(script, folder, device):
    stock, ours = scripts.both(script, folder, device)
    # Lightning moves its module back to the host when it has finished.
    assert script is lit or ours.parameters.device.type == device
    return stock.parameters, ours.parameters, ours.moved, bool(ours.progress["sharded_bytes"])


@pytest.mark.parametrize("way", WAYS)
def test_moving_shares_give_the_stock_parameters(pods, platform, tmp_path, way):
    script, libraries, tolerance = WAYS[way]
    for needed in libraries:
        if not importlib.util.find_spec(needed):  # Importing it here would take seconds.
            pytest.skip(f"{needed} is not installed")
    on_cpu = {"ACCELERATE_USE_CPU": "true"} if platform.device == "cpu" else {}
    job = pods(*PODS, HF_HUB_OFFLINE="1", **on_cpu)
    for stock, ours, moved, sharded in job.run(stock_and_ours, script, tmp_path, platform.device):
        assert moved and sharded == (script is sharded_trainer)
        torch.testing.assert_close(ours, stock, rtol=0, atol=tolerance)
