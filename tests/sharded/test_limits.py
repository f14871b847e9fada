"""Under memory limits that the kernel enforces, Paceline trains what the stock script cannot."""

import pytest
import torch
from huggingface_hub import snapshot_download

from bench import ranks
from bench.sharded.sizes import trains_within
from lab import cgroups
from tests.runtime.test_examples import EXAMPLES

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not (ranks.available() and cgroups.available()), reason="needs the lab"),
]

AS_FSDP = """from torch.distributed.fsdp import fully_shard
for unit in (*layers, model):
    fully_shard(unit)"""

STOCK_LOOP = """
for _, ids in zip(range(args.steps), loader):
    model(input_ids=ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""

DEEP = """
import sys, torch, torch.distributed as dist
from torch import nn
dist.init_process_group("gloo")
torch.manual_seed(0)
blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.GELU()) for _ in range(12))
model = nn.parallel.DistributedDataParallel(nn.Sequential(*blocks))
optimizer = torch.optim.SGD(model.parameters(), 0.5)
torch.manual_seed(dist.get_rank())
for _ in range(4):
    optimizer.zero_grad()
    z = model(torch.randn(128, 16, 64, 64)).mean((2, 3))
    nn.functional.cross_entropy(z @ z.T, torch.arange(len(z))).backward()
    optimizer.step()
if dist.get_rank() == 0:
    torch.save(model.state_dict(), sys.argv[1])
"""


def mebibytes(*sizes):
    return [size << 20 for size in sizes]


def test_the_example_fine_tunes_a_real_model_where_fsdp_runs_out(tmp_path):
    name = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.safetensors"])
    example, stock = EXAMPLES / "sharded/train.py", tmp_path / "stock.py"
    text = example.read_text().replace("model = paceline.shard_model(model, layers)", AS_FSDP)
    stock.write_text(text[: text.index("model, loader = paceline.prepare")] + STOCK_LOOP)
    options = "--model", name, "--steps=3"
    with ranks.cluster([ranks.Node()] * 3) as nodes:
        assert trains_within(nodes, mebibytes(2600, 1500, 1100), [str(example), *options])
        assert not trains_within(nodes, mebibytes(2600, 1500, 1100), [str(stock), *options])
        assert trains_within(nodes, mebibytes(2600, 2600, 2600), [str(stock), *options])


def test_an_unedited_script_trains_on_a_rank_that_cannot_hold_its_batch(tmp_path):
    (script := tmp_path / "deep.py").write_text(DEEP)
    stock, ours = [str(script), f"{tmp_path}/stock"], ["-m", "paceline", str(script)]
    with ranks.cluster([ranks.Node()] * 2) as nodes:
        assert trains_within(nodes, mebibytes(3000, 3000), stock)
        assert not trains_within(nodes, mebibytes(3000, 700), stock)
        assert trains_within(nodes, mebibytes(3000, 700), [*ours, f"{tmp_path}/ours"])
    torch.testing.assert_close(*(torch.load(tmp_path / name) for name in ("ours", "stock")))
