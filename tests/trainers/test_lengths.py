"""Samples of unequal length give the stock run's result with less padding, through each way in."""

import copy
import functools
import random
from importlib.metadata import version

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import paceline
from bench.gpu import lengths
from paceline.training import stock_loop
from tests.trainers.scripts import arguments, both, finish, llama, on_ranks, padded, train, trainer
from tests.trainers.test_huggingface import subclass, supervised, tokenizer

SAMPLES, SAVED = 96, "padding_saved"


def texts():
    """Generated tokens, in the lengths of real dialogues where those are at hand."""
    dice, known = random.Random(1), lengths.read(next(map(str, lengths.files()), None))
    sizes = [2 + min(length // 6, 90) for length in dice.choices(known, k=SAMPLES)]
    return [{"input_ids": [dice.randrange(3, 32) for _ in range(size)]} for size in sizes]


class Pooling(nn.Module):
    def __init__(self, *, masks=True):
        super().__init__()
        self.words, self.head, self.masks = nn.Embedding(32, 8), nn.Linear(8, 3), masks

    def forward(self, input_ids, attention_mask, labels):
        weights = attention_mask[..., None] if self.masks else torch.ones_like(input_ids)[..., None]
        logits = self.head((self.words(input_ids).tanh() * weights).sum(1) / weights.sum(1))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


def with_classes(samples):
    return (batch := padded(samples)) | {"labels": batch["input_ids"][:, 0] % 3}


def on_the_left(samples):
    flipped = padded([{"input_ids": sample["input_ids"][::-1]} for sample in samples])
    return {name: tensor.flip(1) for name, tensor in flipped.items()}


def to_full_width(samples):
    return {name: t[:-1] for name, t in padded([*samples, {"input_ids": [3] * 100}]).items()}


def translating(samples):
    target = padded([{"input_ids": sample["input_ids"][::-3]} for sample in samples])
    return padded(samples) | {"labels": target["labels"]}


class Translating(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)

    def forward(self, input_ids, attention_mask, labels, num_items_in_batch=None, **_):
        source = (self.words(input_ids) * attention_mask[..., None]).sum(1, keepdim=True).tanh()
        logits = self.head(source + self.words(labels.clamp(min=0)).roll(1, 2))
        summed = F.cross_entropy(logits.transpose(1, 2), labels, reduction="sum")
        return {"loss": summed / num_items_in_batch}


class Stretching(Pooling):
    """As a model that encodes positions in another way in a wide batch."""

    def forward(self, input_ids, attention_mask, labels):
        output = super().forward(input_ids, attention_mask, labels)
        return output | {"loss": output["loss"] * (1 + (input_ids.shape[1] > 64))}


def growing():
    """Narrow batches, then some of long samples alone, and only then mixed ones."""
    sizes = [9, 20, 5, 40] * 12 + [70, 90, 75, 80] * 8 + [9, 90, 5, 40] * 8
    return [{"input_ids": [3 + (n * i) % 29 for i in range(size)]} for n, size in enumerate(sizes)]


def penalised():
    """Its loss has a small term that comes once in each call."""
    model = llama().float()
    plain, weight = model.loss_function, model.lm_head.weight
    model.loss_function = lambda **given: plain(**given) + 1e-3 * weight.square().sum()
    return model


def in_turn():
    from torch.utils.data import SequentialSampler

    return subclass(_get_train_sampler=lambda self, *_: SequentialSampler(self.train_dataset))


def with_own_loss():
    return subclass(compute_loss=lambda self, model, inputs, **_: model(**inputs).loss)


CLASSES = {"model": Pooling, "collate": with_classes}
BF16 = {"model": lambda: llama().float(), "bf16": True}
TRIMMED = {
    "a language model": {},
    "padded to one width": {"collate": to_full_width},
    "a classifier": CLASSES,
    "two sequences": {"model": Translating, "collate": translating},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "a loss of the script's own": {"kind": with_own_loss},
    "bf16": BF16,
}
UNTRIMMED = {
    "pooling over the padding": CLASSES | {"model": functools.partial(Pooling, masks=False)},
    "padding on the left": {"collate": on_the_left},
    "a term in each call, in bf16": BF16 | {"model": penalised},
    "one sample at a time": {"per_device_train_batch_size": 1},
}
EITHER = {
    "a change past a width": CLASSES | {"model": Stretching, "data": growing, "kind": in_turn}
}


def trainers(folder, names):
    usual, cases = {"data": texts, "num_train_epochs": 2}, TRIMMED | UNTRIMMED | EITHER
    return {name: both(trainer, folder, **usual | cases[name]) for name in names}


def assert_as_stock(name, stock, ours, tolerance=1e-6):
    tolerance = 5e-3 if "bf16" in name else tolerance
    assert (ours.parameters - stock.parameters).abs().max() < tolerance, name


@pytest.mark.parametrize(
    ("ranks", "names"),
    [(2, [*TRIMMED, *UNTRIMMED, *EITHER]), (1, ["a language model", "a loss of the script's own"])],
)
def test_the_trainer(tmp_path, ranks, names):
    first, *_ = on_ranks(ranks, trainers, tmp_path, names)
    assert not first.logged("may differ")
    for name, (stock, ours) in first.value.items():
        assert_as_stock(name, stock, ours)
        for key in ("loss", "total_flos"):
            logs = [[line[key] for line in each.extra if key in line] for each in (stock, ours)]
            assert logs[1] == pytest.approx(logs[0], rel=5e-3), (name, key)
        saved = ours.progress[SAVED] or 0
        may_keep = name in EITHER or (name == "label smoothing" and version("transformers") < "5")
        assert may_keep or (saved > 0.15 if name in TRIMMED else not saved), (name, saved)
        assert ours.moved or ranks == 1, name


def masks_seen(folder, name):
    """For each call with gradients, whether it had padding, and whether that was masked."""
    seen, options = [], {"data": texts, "num_train_epochs": 1, **TRIMMED[name]}
    make = options.get("model", llama)

    def note(_, __, inputs):
        seen.append((not inputs["input_ids"].all(), not inputs["attention_mask"].all()))

    def model():
        (made := make()).register_forward_pre_hook(note, with_kwargs=True)
        return made

    train(trainer, True, folder, **options | {"model": model})
    return seen[-4:]


@pytest.mark.parametrize("name", ["a language model", "bf16", "a classifier"])
def test_only_a_mask_that_changes_nothing_is_lifted(tmp_path, name):
    seen = on_ranks(1, masks_seen, tmp_path, name)[0].value
    assert {masked for padded, masked in seen if padded} == {name == "a classifier"}


def test_noise_whose_scale_follows_the_width_keeps_the_padding(tmp_path):
    options = {"data": texts, "num_train_epochs": 1, "neftune_noise_alpha": 5.0}
    assert not on_ranks(1, train, trainer, True, tmp_path, **options)[0].value.progress[SAVED]


def flattened(samples):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening()(samples)


def ctc():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 32}
    convolution = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [2], "mask_time_prob": 0}
    config = transformers.Wav2Vec2Config(
        num_hidden_layers=1, num_conv_pos_embedding_groups=1, layerdrop=0, **sizes, **convolution
    )
    config.update({name: 0.0 for name in vars(config) if "dropout" in name})
    config.ctc_loss_reduction = "mean"
    return transformers.Wav2Vec2ForCTC(config)


def spoken(samples):
    batch = padded(samples)
    sound = F.pad(batch["input_ids"], [0, 400 - batch["input_ids"].shape[1]], value=5).sin()
    return {"input_values": sound.double().cumsum(1), "labels": batch["labels"]}


OWN_BATCHES = {
    "group_by_length": {"train_sampling_strategy": "group_by_length"},
    "batch_rebalance": {"train_sampling_strategy": "batch_rebalance"},
    "padding-free": {"collate": flattened, "gradient_accumulation_steps": 4},
    "CTC": {"model": ctc, "collate": spoken, "remove_unused_columns": False},
}


def with_own_batches(folder):
    usual = {"data": texts, "num_train_epochs": 2, "logging_steps": 500}
    return {name: both(trainer, folder, **usual | case) for name, case in OWN_BATCHES.items()}


def test_scripts_that_sort_or_pack_keep_their_batches_and_still_move_work(tmp_path):
    if not hasattr(pytest.importorskip("transformers.trainer_pt_utils"), "BatchRebalanceSampler"):
        pytest.skip("this release of transformers has no batch_rebalance")
    for name, (stock, ours) in on_ranks(2, with_own_batches, tmp_path)[0].value.items():
        assert_as_stock(name, stock, ours)
        assert ours.moved, name
        assert ours.extra[-1]["train_loss"] == pytest.approx(stock.extra[-1]["train_loss"]), name


def graphs_by_epoch(folder):
    import transformers
    from torch._dynamo.utils import counters

    graphs = []

    class Counting(transformers.TrainerCallback):
        def on_epoch_end(self, *_, **__):
            graphs.append(counters["stats"]["unique_graphs"])

    kind = functools.partial(transformers.Trainer, callbacks=[Counting()])
    options = CLASSES | {"data": texts, "torch_compile_backend": "eager", "num_train_epochs": 4}
    return train(trainer, True, folder, kind=lambda: kind, **options), graphs


@pytest.mark.long
def test_a_compiled_model_settles(tmp_path):
    ours, graphs = on_ranks(2, graphs_by_epoch, tmp_path)[0].value
    assert ours.progress[SAVED] > 0.15 and 0 < graphs[1] == graphs[-1] <= 6


def preferring(use, folder):
    import datasets
    import trl

    words = [" ".join(map(str, sample["input_ids"])) for sample in texts()]
    pairs = {"prompt": ["3 4 "] * SAMPLES, "chosen": words, "rejected": words[::-1]}
    options = arguments(folder, trl.DPOConfig, bf16=False, num_train_epochs=2)
    data, model = datasets.Dataset.from_dict(pairs), llama().float()
    made = trl.DPOTrainer(
        model, copy.deepcopy(model), options, train_dataset=data, processing_class=tokenizer()
    )
    return finish(made, use)


@pytest.mark.long
def test_trls_preference_trainer(tmp_path):
    pytest.importorskip("trl")
    stock, ours = on_ranks(2, both, preferring, tmp_path)[0].value
    assert_as_stock("DPO", stock, ours, 1e-4)
    assert ours.lent


def sharded(use, folder):
    import transformers

    from tests.trainers.test_fsdp import as_if_on_gpus

    as_if_on_gpus()
    options = arguments(folder, fsdp=True, fsdp_config={"version": 2}, num_train_epochs=1)
    made = transformers.Trainer(llama().float(), options, padded, texts())
    return finish(made, use)


def test_the_trainer_under_fsdp(tmp_path):
    pytest.importorskip("accelerate", "1.16", reason="older ones look for a GPU in more places")
    stock, ours = on_ranks(2, both, sharded, tmp_path)[0].value
    assert_as_stock("FSDP2", stock, ours, 1e-5)
    assert ours.redealt == {"Rows"} and ours.progress[SAVED] > 0.15


def test_trls_trainer_keeps_its_metrics(tmp_path):
    pytest.importorskip("trl")
    stock, ours = on_ranks(2, both, supervised, tmp_path, data=texts)[0].value
    assert_as_stock("TRL", stock, ours, 1e-5)
    assert ours.moved and ours.progress[SAVED] > 0.15
    for key in ("loss", "mean_token_accuracy", "entropy", "num_tokens"):
        logs = [[line[key] for line in each.extra if key in line] for each in (stock, ours)]
        assert logs[1] == pytest.approx(logs[0], rel=1e-3), key


def lit(use, folder):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = llama()

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    lightning.Trainer(
        accelerator="cpu",
        num_nodes=dist.get_world_size(),
        strategy=paceline.lightning.PacelineStrategy() if use else "ddp",
        precision="64-true",
        max_epochs=2,
        default_root_dir=folder,
        barebones=True,
    ).fit(module := Module(), DataLoader(texts(), 6, collate_fn=padded))
    return module, None


@pytest.mark.parametrize("ranks", [1, 2])
def test_lightning(tmp_path, ranks):
    stock, ours = on_ranks(ranks, both, lit, tmp_path)[0].value
    assert_as_stock("Lightning", stock, ours)
    assert ours.progress[SAVED] > 0.15 and (ours.lent or ranks == 1)


def reading_logits(when, output, step):
    """Returns the loss, and what is still held of the output at the update."""
    if step < 9 and when != "always":
        return output.loss, None
    if when == "after the update":
        return output.loss, output
    extra = output.logits.square().mean() if when != "never" else 0
    return extra + (0 if when == "late, in place of the loss" else output.loss), None


def own_loop(use, when):
    model, seen = DistributedDataParallel(net := llama()), []
    if use:
        stock_loop.follow(model)
    optimizer, data = torch.optim.SGD(net.parameters(), 0.1), texts() * 2
    loader = DataLoader(data, 6, sampler=DistributedSampler(data), collate_fn=padded)
    for step, batch in enumerate(loader):
        loss, kept = reading_logits(when, model(**batch), step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        seen += [loss.item(), kept.logits.sum().item() if kept else 0]
    return net, seen


def own_loops():
    found = {}
    for when in ("never", "always", "late", "late, in place of the loss", "after the update"):
        found[when] = both(own_loop, when)
        paceline.job.session.current().peers.gather(None)
        paceline.job.session.current().close()
    return found


def test_logits_are_the_stock_ones_whenever_a_script_reads_them():
    for when, (stock, ours) in on_ranks(2, own_loops)[1].value.items():
        assert_as_stock(when, stock, ours)
        assert ours.extra == pytest.approx(stock.extra, rel=1e-5), when
        assert ours.lent and bool(ours.progress[SAVED]) == (when != "always"), when
