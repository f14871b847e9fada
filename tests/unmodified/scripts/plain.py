import json
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
sharded = sys.argv[1] == "fsdp2"
model = fully_shard(model) if sharded else torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    model(torch.full((2, 4), dist.get_rank() + 1.0)).square().mean().backward()
    optimizer.step()
weight = next(model.parameters()).detach()
total = float((weight.full_tensor() if sharded else weight).sum())
result = {"rank": dist.get_rank(), "size": dist.get_world_size(), "weights": total}
sys.stdout.write(f"RESULT {json.dumps(result)}\n")
dist.barrier()
dist.destroy_process_group()
time.sleep(1)  # torch aborts if a Gloo thread lets go of a tensor while Python shuts down
