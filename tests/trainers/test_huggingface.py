"""The Trainer's own features, under shares that move."""

import importlib.util
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paceline
from tests.runtime.scripts import Points, mlp
from tests.trainers.scripts import (
    EVERY_RANK,
    SAMPLES,
    arguments,
    assert_same,
    both,
    finish,
    llama,
    on_ranks,
    terminate_at,
    texts,
    train,
    trainer,
)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels)}


class IgnoresTheCount(Classifier):
    def forward(self, x, labels, **_):
        return super().forward(x, labels)


class Summing(Classifier):
    def forward(self, x, labels):
        return {"loss": F.cross_entropy(self.layers(x), labels, reduction="sum")}


class Contrasting(Classifier):
    def forward(self, x, labels):
        z = self.layers(x)
        return {"loss": F.cross_entropy(z @ z.T, torch.arange(len(z)).roll(1))}


class Calling(Classifier):
    """As a detector divides by the boxes of all ranks."""

    def forward(self, x, labels):
        torch.distributed.all_reduce(count := labels.sum() + 1)
        return {"loss": F.cross_entropy(self.layers(x), labels, reduction="sum") / count}


class Normalising(Classifier):
    def __init__(self):
        super().__init__()
        self.layers = mlp(nn.BatchNorm1d(8))


class Tagger(nn.Module):
    """Its loss is its own mean over tokens."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Embedding(32, 32)

    def forward(self, input_ids, labels, attention_mask):
        return {"loss": F.cross_entropy(self.layers(input_ids).transpose(1, 2), labels)}


def points():
    return [{"x": x, "labels": y} for x, y, _ in Points(SAMPLES)]


def subclass(**methods):
    from transformers import Trainer

    return type("Own", (Trainer,), methods)


def with_own_loss(loss):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return loss(self, model(**inputs)["loss"], inputs)

    return subclass(compute_loss=compute_loss)


def gathering(self, loss, inputs):
    self.accelerator.gather(loss.detach())
    return loss


def stream():
    import datasets

    return datasets.Dataset.from_list(texts(72)).to_iterable_dataset(4)


def equally_long(samples):
    ids = torch.tensor([(sample["input_ids"] * 3)[:8] for sample in samples])
    return {"input_ids": ids, "labels": ids}


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))


CLASSIFYING = {"model": Classifier, "data": points, "collate": None}
SPLIT = {"accelerator_config": {"split_batches": True}, "dataloader_drop_last": True}
STREAMING = {"data": stream, "max_steps": 14, "per_device_train_batch_size": 3}
WHOLE = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4, "num_train_epochs": 5}
IN_BATCHES = "any loss, one sample at a time", "one sample at a time", "in-batch negatives"
IN_BATCHES += ("whole micro-batches of any loss",)
IN_ROWS = "a mean over samples", "a sum over samples", "split batches", "max_steps and workers"
IN_ROWS += "a model that ignores the count", "checkpointing and evaluation", "a dispatched stream"
IN_ROWS += ("a stream for each rank",)
UNITS = {name: {"MicroBatches"} for name in IN_BATCHES} | {name: {"Rows"} for name in IN_ROWS}
MOVING = {
    "a mean over samples": CLASSIFYING,
    "a sum over samples": CLASSIFYING | {"model": Summing},
    "split batches": CLASSIFYING | SPLIT,
    "any loss, one sample at a time": {"model": Tagger, "per_device_train_batch_size": 1},
    "a model that ignores the count": CLASSIFYING | {"model": IgnoresTheCount},
    "a loss that calls the other ranks": CLASSIFYING | {"kind": lambda: with_own_loss(gathering)},
    "one sample at a time": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5},
    "checkpointing and evaluation": {"gradient_checkpointing": True, "eval_strategy": "epoch"},
    "max_steps and workers": {"max_steps": 12, "dataloader_num_workers": 1},
    "a dispatched stream": STREAMING | {"collate": equally_long},
    "a stream for each rank": STREAMING | {"accelerator_config": {"dispatch_batches": False}},
    "its own loader": {"kind": lambda: samples_for_itself()},
    "the root of a loss": CLASSIFYING | {"kind": lambda: with_own_loss(lambda _, x, __: x.sqrt())},
    "a router": {"model": lambda: with_a_router()},
    "its own mean over tokens": {"model": Tagger},
    "in-batch negatives": CLASSIFYING | SPLIT | {"model": Contrasting},
    "each rank's count of tokens": {"average_tokens_across_devices": False},
    "other samples on each rank": {"data": lambda: texts()[torch.distributed.get_rank() :: 2]},
    "whole micro-batches of any loss": CLASSIFYING | WHOLE | {"model": Contrasting},
    "micro-batches that call their peers": CLASSIFYING | WHOLE | {"model": Calling},
    "micro-batches with BatchNorm": CLASSIFYING | WHOLE | {"model": Normalising},
}


def every_case(folder):
    return {name: both(trainer, folder, **options) for name, options in MOVING.items()}


def test_these_trainers_give_the_stock_result_under_moving_shares(tmp_path):
    first, _ = on_ranks(2, every_case, tmp_path)
    assert not first.logged("stay even")
    for name, (stock, ours) in first.value.items():
        assert ours.moved and ours.redealt == UNITS.get(name, set()), name
        assert ours.parameters.allclose(stock.parameters, rtol=0, atol=1e-6), name
        for key in ("loss", "eval_loss", "step", "train_loss", "total_flos"):
            logs = [[line[key] for line in each.extra if key in line] for each in (stock, ours)]
            assert logs[1] == pytest.approx(logs[0], rel=1e-3), (name, key)


def test_a_last_step_keeps_its_short_micro_batch_on_one_process(tmp_path):
    assert_same(*on_ranks(1, both, trainer, tmp_path, **CLASSIFYING)[0].value)


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(32)}, "1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", eos_token="2"
    )


def supervised(use, folder, data=texts):
    import datasets
    import trl

    made = trl.SFTTrainer(
        lora().float(),
        arguments(folder, trl.SFTConfig, bf16=False),
        train_dataset=datasets.Dataset.from_list(data()),
        processing_class=tokenizer(),
    )
    return finish(made, use)


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="only the newest TRL is tested")
def test_trls_trainer_with_lora(tmp_path):
    stock, ours = on_ranks(2, both, supervised, tmp_path)[0].value
    assert ours.moved
    assert_same(stock, ours, 1e-5)
    assert ours.extra[0]["loss"] == pytest.approx(stock.extra[0]["loss"])


def test_mixed_precision(tmp_path):
    options = {"model": float_llama, "bf16": True}
    stock, ours = on_ranks(2, both, trainer, tmp_path, **options)[0].value
    assert ours.moved
    assert_same(stock, ours, 5e-3)


def float_llama():
    return llama().float()


def samples_for_itself():
    from transformers import Trainer

    return subclass(get_train_dataloader=lambda self: Trainer.get_train_dataloader(self))


def with_a_router():
    model = llama()
    plain = model.loss_function
    model.loss_function = lambda logits, **rest: plain(logits, **rest) + logits.square().mean()
    return model


def across_formats(folder):
    saving = {"save_strategy": "steps", "save_steps": 7}
    whole = train(trainer, False, folder / "stock", **saving)
    train(trainer, True, folder / "ours", **saving)
    return (
        whole,
        train(trainer, True, folder / "a", resume=str(folder / "stock/checkpoint-7")),
        train(trainer, True, folder / "ours", resume=True),
        train(trainer, False, folder / "b", resume=str(folder / "ours/checkpoint-7")),
        train(trainer, False, folder / "c", resume=str(folder / "stock/checkpoint-7")),
    )


def test_checkpoints_go_both_ways_between_the_stock_trainer_and_paceline(tmp_path):
    whole, *resumed, from_ours, from_its_own = on_ranks(2, across_formats, tmp_path)[0].value
    # The stock Trainer of transformers 4 does not itself come back to the undisturbed result.
    assert_same(from_its_own, from_ours, 1e-6)
    for each in resumed:
        assert_same(whole, each, 1e-6)
    assert len(resumed[0].shares) == 15 - 7


def test_a_restart_takes_the_trainers_own_save_and_one_after_the_end_trains_no_more(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 4, "max_steps": 11}
    stock = on_ranks(2, train, trainer, False, tmp_path / "stock", **options)[0].value
    job = (2, train, trainer, True, tmp_path / "output")
    options["folder"] = tmp_path / "saves"
    all_at_once = EVERY_RANK, 7, signal.SIGKILL
    on_ranks(*job, fault=all_at_once, must_succeed=False, **options)
    for steps in (7, 0):
        again = on_ranks(*job, **options)[0].value
        assert len(again.shares) == steps
        assert_same(stock, again, 1e-6)


def test_a_stream_resumes_in_its_second_epoch(tmp_path):
    options = MOVING["a dispatched stream"]
    stock = on_ranks(2, train, trainer, False, tmp_path, **options)[0].value
    job = (train, trainer, True, tmp_path)
    on_ranks(2, *job, fault=terminate_at(7), must_succeed=False, **options)
    resumed = on_ranks(3, *job, **options)[0].value
    assert len(resumed.shares) == 6
    assert_same(stock, resumed, 1e-6)


def test_only_a_trainer_can_be_prepared():
    with pytest.raises(TypeError, match=r"pass a transformers\.Trainer, not a Linear"):
        paceline.huggingface.prepare_trainer(nn.Linear(1, 1))


class Constant(Classifier):
    def forward(self, x, labels):
        return {"loss": (0 * self.layers(x) + 1).mean()}


def test_the_final_loss_does_not_follow_a_ranks_share(tmp_path):
    options = CLASSIFYING | {"model": Constant, "logging_strategy": "no"}
    for rank in on_ranks(2, train, trainer, True, tmp_path, **options):
        assert rank.value.moved and rank.value.extra[-1]["train_loss"] == pytest.approx(1)


def test_one_process_reports_its_loss(tmp_path):
    ours = on_ranks(1, train, trainer, True, tmp_path)[0].value
    assert ours.progress["loss"] == pytest.approx(ours.extra[-2]["loss"], rel=1e-3)
