"""One timed run of a Hugging Face Trainer under bfloat16. The weights and tokens are random."""

import copy
import gc
import tempfile
import time
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.gpu.model import Shape
from paceline.huggingface import PacelineCallback, prepare_trainer

Batching = Literal["padded", "rebalanced", "flattened"]
Rows = list[dict[str, Tensor]]

_IGNORED = -100


@dataclass(frozen=True)
class Options:
    """How a Trainer gets through a step. None of them changes the global batch."""

    batching: Batching
    passes: int
    bucket_mb: int | None = None
    with_paceline: bool = False


class Timing(NamedTuple):
    step: float
    """Seconds per step, on the rank that took longest."""
    padding: float
    """The part of the tokens that the model was given which is padding."""


def batchings() -> list[Batching]:
    """Those that the installed release offers."""
    rebalances = hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")
    return ["padded", "flattened", "rebalanced"] if rebalances else ["padded", "flattened"]


def llama(shape: Shape, device: torch.device) -> Any:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=4 * shape.width,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=max(shape.heads // 4, 1),
        max_position_embeddings=shape.context,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with device:
        return transformers.LlamaForCausalLM(config)


def train(model: Any, rows: Rows, options: Options, *, share: int, untimed: int) -> Timing:
    """Collective. Train a copy of `model` for `untimed` epochs, and time one more."""
    gc.collect()  # The last run's model and optimiser.
    watch = _Stopwatch(untimed)
    with tempfile.TemporaryDirectory() as folder:
        trainer = transformers.Trainer(
            copy.deepcopy(model),
            _arguments(folder, options, share, untimed + 1, model.device),
            data_collator=flatten if options.batching == "flattened" else pad,
            train_dataset=rows,
            callbacks=[watch],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.model.register_forward_pre_hook(watch.count, with_kwargs=True)
        (prepare_trainer(trainer) if options.with_paceline else trainer).train()
    if trainer.pop_callback(PacelineCallback):
        raise RuntimeError(f"Paceline left the Trainer alone, with {options}")
    seconds, tokens = zip(*_from_all((watch.seconds, watch.tokens)), strict=True)
    padding = 1 - sum(len(row["input_ids"]) for row in rows) / sum(tokens)
    if padding < 0:
        raise RuntimeError(f"the Trainer skipped samples, with {options}")
    return Timing(max(seconds) / watch.steps, padding)


def _arguments(folder: str, options: Options, share: int, epochs: int, device: Any) -> Any:
    rebalanced = options.batching == "rebalanced"
    return transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=share // options.passes,
        gradient_accumulation_steps=options.passes,
        num_train_epochs=epochs,
        bf16=True,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_bucket_cap_mb=options.bucket_mb,
        logging_nan_inf_filter=False,  # It makes the host wait for the device after each pass.
        logging_strategy="no",
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=device.type == "cpu",
        dataloader_pin_memory=device.type != "cpu",
        **({"train_sampling_strategy": "batch_rebalance"} if rebalanced else {}),
    )


def pad(rows: Rows) -> dict[str, Tensor]:
    """No real token is 0."""
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = ids.masked_fill(ids == 0, _IGNORED)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def flatten(rows: Rows) -> dict[str, Tensor]:
    """What `DataCollatorWithFlattening` gives, without its lists. Positions part the samples."""
    ids = torch.cat([row["input_ids"] for row in rows])[None]
    positions = torch.cat([torch.arange(len(row["input_ids"])) for row in rows])[None]
    labels = ids.masked_fill(positions == 0, _IGNORED)
    return {"input_ids": ids, "position_ids": positions, "labels": labels}


def _from_all(own: tuple[float, int]) -> list[tuple[float, int]]:
    found = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(found) > 1:
        dist.all_gather_object(found, own)
    return found


class _Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    """Times the last epoch's steps, from when all devices are idle until this one is again."""

    def __init__(self, untimed: int) -> None:
        self._epochs_to_wait = untimed
        self._start = self.seconds = 0.0
        self.steps = self.tokens = 0

    def count(self, model: Any, args: Any, inputs: dict[str, Any]) -> None:
        self.tokens += inputs["input_ids"].numel()

    def on_epoch_begin(self, args: Any, *_: Any, **__: Any) -> None:
        if self._epochs_to_wait == 0:
            _synchronize(args.device)
            _from_all((0.0, 0))
            self._start, self.steps, self.tokens = time.perf_counter(), 0, 0
        self._epochs_to_wait -= 1

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self.steps += 1
        if state.global_step == state.max_steps:
            _synchronize(args.device)
            self.seconds = time.perf_counter() - self._start


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
