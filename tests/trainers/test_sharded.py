"""The Hugging Face Trainer over `shard_model`, which is the script's one line of Paceline's."""

import math

import pytest
import torch

import paceline
from paceline.compat.shards import local
from paceline.hardware.cgroup import resident
from tests.trainers import scripts
from tests.trainers.scripts import assert_same, both, on_ranks, terminate_at, train

TOLERANCE = scripts.TOLERANCES["trainer"]


def llama(use, *, lora):
    model = scripts.llama()
    layers = model.model.layers
    if use and lora:  # The base is divided first, since it may not fit otherwise.
        paceline.shard_model(model.requires_grad_(False), layers)
    if lora:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM"))
    return paceline.shard_model(model, layers) if use else model


def trainer(use, folder, *, lora=False, resume=None, **options):
    import transformers

    made = transformers.Trainer(
        llama(use, lora=lora),
        scripts.arguments(folder / str(use), **options),
        data_collator=scripts.padded,
        train_dataset=scripts.texts(),
        eval_dataset=scripts.texts(),
    )
    model, history = scripts.finish(made, False, resume)
    made.save_model()
    return model, [line[key] for line in history for key in ("loss", "eval_loss") if key in line]


BEST = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
WAYS = {
    "rows dealt, and the best model": BEST,
    "LoRA, recomputed": {
        "lora": True,
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
    },
    "rows lent": {"average_tokens_across_devices": False},
}


@pytest.mark.parametrize("way", WAYS)
def test_the_result_the_logs_and_the_saved_model_are_those_of_the_stock_run(way, tmp_path):
    from safetensors.torch import load_file

    stock, ours = on_ranks(3, both, trainer, tmp_path, **WAYS[way])[0].value
    assert ours.moved and ours.progress["sharded_bytes"]
    assert_same(stock, ours, TOLERANCE)
    assert ours.extra == pytest.approx(stock.extra, rel=1e-3)
    saved = (load_file(*(tmp_path / use).glob("*.safetensors")) for use in ("True", "False"))
    torch.testing.assert_close(*saved, rtol=0, atol=TOLERANCE)


def test_a_stop_and_fewer_ranks_give_the_stock_parameters(tmp_path):
    stock = on_ranks(3, train, trainer, False, tmp_path)[0].value
    job, folder = (train, trainer, True, tmp_path), tmp_path / "saves"
    stopped = on_ranks(3, *job, folder=folder, fault=terminate_at(4), must_succeed=False)
    assert [rank.exit_code for rank in stopped] == [143] * 3, stopped[0].error
    resumed = on_ranks(2, *job, folder=folder)[0].value
    assert resumed.progress["resumed_step"] == 5
    assert_same(stock, resumed, TOLERANCE)


def test_its_checkpoints_serve_a_trainer_without_paceline(tmp_path):
    ours = on_ranks(2, train, trainer, True, tmp_path, save_strategy="epoch")[0].value
    first = str(min((tmp_path / "True").glob("checkpoint-*"), key=lambda path: len(path.name)))
    assert_same(
        on_ranks(2, train, trainer, False, tmp_path, resume=first)[0].value, ours, TOLERANCE
    )


def large():
    import transformers

    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=12, num_attention_heads=2, **sizes)
    return transformers.LlamaForCausalLM(config)


def save_large(folder):
    large().bfloat16().save_pretrained(folder)


def from_its_files(folder):
    """The most that this rank took for the weights, over the size of its part, and one of them."""
    import transformers

    paceline.shard_model(warm := scripts.llama(), warm.model.layers)
    before = resident().private
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    loaded = resident().private - before
    paceline.shard_model(model, model.model.layers, dtype=torch.float32)
    own = sum(local(parameter).nbytes for parameter in model.parameters())
    return loaded / own, own / model.get_memory_footprint(), model.lm_head.weight.full_tensor()


def test_weights_go_from_their_files_to_their_owners(tmp_path):
    from safetensors.torch import load_file

    pytest.importorskip("transformers", "5", reason="older ones read all the weights")
    on_ranks(1, save_large, tmp_path)
    expected = load_file(tmp_path / "model.safetensors")["lm_head.weight"].float()
    for rank in on_ranks(2, from_its_files, tmp_path):
        loaded, part, head = rank.value
        assert loaded < 0.5 and part < 0.9 and head.equal(expected)


def from_the_meta_device(name):
    with torch.device("meta"):
        model = scripts.llama()
    model.name_or_path = name
    paceline.shard_model(model, model.model.layers)
    ids = torch.arange(8)[None]
    if name:
        with pytest.raises(ValueError, match="still has no values"):
            model(input_ids=ids)
        model.initialize_weights()
    return model(input_ids=ids, labels=ids).loss.item(), model.model.rotary_emb.inv_freq


@pytest.mark.parametrize("name", ["", "a/checkpoint"])
def test_a_model_on_the_meta_device_gets_random_weights_unless_it_names_others(name):
    pytest.importorskip("transformers", "5", reason="older ones initialise no rotary buffer")
    for rank in on_ranks(2, from_the_meta_device, name):
        loss, frequencies = rank.value
        assert loss == pytest.approx(math.log(32), rel=0.05)
        assert frequencies.tolist() == pytest.approx([1, 0.01])
