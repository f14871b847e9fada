"""What the contenders load before their processes part. Under a quota it would take minutes."""

import gc
import importlib
import pkgutil

from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer  # noqa: F401
from trl import SFTTrainer  # noqa: F401

import bench.trainers.scripts  # noqa: F401
import paceline

for module in pkgutil.walk_packages(paceline.__path__, "paceline."):
    if module.name.split(".")[1] in ("checkpoints", "gradients", "guards", "sharding", "trainers"):
        importlib.import_module(module.name)
gc.freeze()  # So would one collection of it all.
