"""Scripts that would train another model than one process does: each is put right, or stopped."""

import copy
import io
import random
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import all_reduce
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import (
    DataLoader,
    Dataset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
    random_split,
)

import paceline
from paceline.guards import updates
from paceline.job import session
from tests.runtime.ranks import launch, run
from tests.runtime.scripts import Points, mlp, plain, shuffle_shares, with_paceline


def rank():
    return paceline.init().rank


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


# What is trained is not what was prepared.


def beside_the_model(prepare):
    torch.manual_seed(0)
    model, head = mlp(), nn.Linear(3, 3).double()
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    model[0].requires_grad_(False)
    model, loader = prepare(model, DataLoader(Points(), 16))
    optimizer = torch.optim.Adam([*model[2].parameters(), scale], lr=0.01)
    second = torch.optim.SGD(head.parameters(), lr=0.1)
    for step, (x, y, _) in enumerate(batch for _ in range(3) for batch in loader):
        if step == 5:
            model[0].requires_grad_(True)
            optimizer.add_param_group({"params": model[0].parameters()})
        logits = model(x) * scale
        descend(optimizer, F.cross_entropy(logits, y))
        descend(second, F.cross_entropy(head(logits.detach()), y))
    return model.state_dict(), head.state_dict(), scale.detach()


def test_thawed_and_outside_parameters_get_the_whole_batchs_gradient():
    expected = run(1, beside_the_model, plain)[0].value
    for ended in run(3, with_paceline, beside_the_model):
        torch.testing.assert_close(ended.value, expected, rtol=1e-9, atol=1e-11)


def first_step(prepared=None):
    model, loader = paceline.prepare(prepared or mlp(), DataLoader(Points(), 16))
    batches = iter(loader)
    return model, batches, *next(batches)[:2]


def wrong_updates():
    model, _batches, x, y = first_step()
    optimizer, before = torch.optim.SGD(model.parameters(), 1e-9), copy.deepcopy(model)
    with pytest.raises(RuntimeError, match=r"'0\.weight' that was not exchanged"), model.no_sync():
        descend(optimizer, F.cross_entropy(model(x), y))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

    model, _batches, x, y = first_step()
    (model[2].bias.grad,) = torch.autograd.grad(F.cross_entropy(model(x), y), model[2].bias)
    with pytest.raises(RuntimeError, match=r"'2\.bias' that was not exchanged"):
        torch.optim.SGD(model.parameters(), 1e-9).step()

    for start, cause in ((1.0, "clipped, scaled or accumulated"), (1.0 + rank(), "other values")):
        model, _batches, x, y = first_step()
        everything = [*model.parameters(), scale := nn.Parameter(torch.full((3,), start).double())]
        F.cross_entropy(model(x) * scale, y).backward()
        nn.utils.clip_grad_norm_([scale], 0.01)
        with pytest.raises(RuntimeError, match=f"number 4 of group 0 in SGD.*{cause}"):
            torch.optim.SGD(everything, 0.1).step()

    with pytest.raises(ValueError, match="cannot be wrapped in DistributedDataParallel"):
        DistributedDataParallel(nn.Sequential(model))

    model, loader = paceline.prepare(mlp(), DataLoader(Points(49), 16))
    with pytest.raises(RuntimeError, match="draws batches ahead"):
        for x, y, _ in list(loader):
            F.cross_entropy(model(x), y).backward()


def test_an_update_that_would_differ_between_ranks_is_refused_before_it_is_made():
    run(2, wrong_updates)


def the_scripts_own_business():
    """Optimisers that are meant to see one rank's data, or whose gradients DDP exchanges."""
    updates._SECONDS_TO_MEET = 0.5 if rank() == 0 else 60
    model, _batches, x, y = first_step()
    nudge = torch.zeros_like(x, requires_grad=True)
    descend(torch.optim.SGD([nudge], 1.0), F.cross_entropy(model(x + nudge), y))
    if rank() == 0:
        probe = nn.Linear(6, 3).double()
        descend(torch.optim.SGD(probe.parameters(), 0.1), F.cross_entropy(probe(x), y))
    dist.barrier()
    updates._SECONDS_TO_MEET = 60
    critic = DistributedDataParallel(nn.Linear(6, 1).double())
    optimizer = torch.optim.SGD(critic.parameters(), 0.1)
    for _ in range(2):
        descend(optimizer, critic(x).square().mean())
    return nudge.detach(), critic.module.weight.detach()


def test_what_the_script_keeps_apart_is_left_alone():
    first, second = run(2, the_scripts_own_business)
    assert not torch.equal(first.value[0], second.value[0])
    assert torch.equal(first.value[1], second.value[1])
    assert len(first.logged("on its own data alone")) == 1


# Ranks differ before `prepare`.


class Augmented(Dataset):
    """Noise from the global generators and from its own, and a file that it opens on first use."""

    def __init__(self):
        self.dice, self.opened = random.Random(rank()), False

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.opened = True
        noise = torch.rand(2) + random.random() + np.random.rand()
        return noise, index + (self.dice.random() < 0.5), f"sample {index}"


class MyShard:
    def __iter__(self):
        return iter(range(rank(), 50, 2))

    def __len__(self):
        return 25


def unequal_data():
    torch.manual_seed(rank())
    names = [f"file {n}" for n in range(9)]
    mistakes = {
        "under index|in their Subset": DataLoader(random_split(Points(), [40, 10])[0], 8),
        "under index 0": DataLoader(TensorDataset(torch.randn(20, 3)), 8, num_workers=1),
        "sort lists of files": DataLoader(names[::-1] if rank() else names, 3),
        "sampler picks other samples": DataLoader(Points(), 8, sampler=MyShard()),
    }
    for cause, loader in mistakes.items():
        with pytest.raises(ValueError, match=cause):
            paceline.prepare(mlp(), loader)
        with pytest.raises(ValueError, match=cause):
            paceline.split(loader)
    drawn = SubsetRandomSampler(torch.randperm(40)[:32].tolist())
    state, data = torch.get_rng_state(), Augmented()
    paceline.split(DataLoader(data, 8, num_workers=1, sampler=drawn))
    assert not data.opened
    paceline.split(DataLoader(data, 8))
    assert torch.equal(state, torch.get_rng_state())


def test_ranks_with_other_samples_are_stopped_and_random_augmentation_is_not():
    run(2, unequal_data)


def unseeded():
    torch.manual_seed(rank())
    model, projection = mlp(), torch.randn(6, 6)
    model.mixing = torch.randn(4)
    average, teachers = copy.deepcopy(model), [mlp()]
    paceline.prepare(model, DataLoader(Points(), 8))
    torch.testing.assert_close(average.state_dict(), model.state_dict(), rtol=0, atol=0)
    return (teachers[0].state_dict(), model.mixing), projection


def test_networks_made_from_unequal_random_state_agree_and_other_tensors_are_named():
    first, second = run(2, unseeded)
    torch.testing.assert_close(first.value[0], second.value[0], rtol=0, atol=0)
    assert not torch.equal(first.value[1], second.value[1])
    assert first.logged("not seeded alike, and differ in projection.")


# State outside the parameters.


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 1).double()
        self.register_buffer("centre", torch.zeros(6).double())
        self.register_buffer("cache", torch.zeros(1).double())

    def forward(self, x):
        self.centre, self.cache = self.centre.lerp(x.mean(0), 0.3), x[:, 0].clone()
        return self.head(x - self.centre)


def with_buffers():
    shuffle_shares()
    model, loader = paceline.prepare(Centred(), DataLoader(Points(48), 16))
    centres = []
    for x, _, _ in loader:
        model(x).square().mean().backward()
        centres.append(model.centre.clone())
    assert torch.equal(model.cache, x[:, 0])
    return centres


def test_buffers_agree_after_every_step_unless_a_rank_has_made_one_its_own():
    first, second = run(2, with_buffers)
    torch.testing.assert_close(first.value, second.value, rtol=0, atol=0)
    assert len(first.logged("buffer 'centre' is computed from each rank's share")) == 1


class Recurrent(nn.Module):
    def __init__(self, keeps):
        super().__init__()
        self.cell, self.keeps, self.hidden = nn.GRUCell(6, 3).double(), keeps, None

    def forward(self, x, hidden=None):
        hidden = self.hidden if self.keeps == "attribute" else hidden
        output = self.cell(x, None if hidden is None else hidden[: len(x)])
        self.hidden = output.detach()
        return output


def carrying(keeps, alone):
    torch.manual_seed(0)
    model, loader = Recurrent(keeps), DataLoader(Points(100), 9)
    if not alone:
        model, loader = paceline.prepare(model, loader)
    optimizer, hidden = torch.optim.SGD(model.parameters(), lr=0.1), None
    for x, y, _ in loader:
        time.sleep(0.01 * len(x) * (rank() == 1))
        output = model(x, hidden)
        hidden = output.detach().clone() if keeps == "argument" else None
        descend(optimizer, F.cross_entropy(output, y))
    return model.state_dict()


@pytest.mark.parametrize("keeps", ["argument", "attribute", "nothing"])
def test_state_that_is_carried_between_batches_keeps_the_shares_as_they_are(keeps):
    expected, ranks = run(1, carrying, keeps, True)[0].value, run(2, carrying, keeps, False)
    torch.testing.assert_close(ranks[0].value, expected, rtol=1e-9, atol=1e-11)
    assert bool(ranks[0].logged("the shares stay as they are")) == (keeps != "nothing")


def carrying_unseen():
    shuffle_shares()
    model, loader = paceline.prepare(nn.GRUCell(6, 3).double(), DataLoader(Points(), 10))
    hidden = None
    with pytest.raises(RuntimeError) as raised:
        for x, _, _ in loader:
            (hidden := model(x, hidden)).sum().backward()
            hidden = 0.9 * hidden.detach()
    return raised.value.__notes__


def test_an_error_just_after_a_change_of_shares_names_the_way_out():
    assert all("pass balance=False" in ended.value[0] for ended in run(2, carrying_unseen))


# A share shrinks in `collate_fn`.


def readable(samples):
    return default_collate([sample for sample in samples if sample])


def packed(samples):
    """Two rows for each sample, so that no dimension shows how many there are."""
    x, y, _ = readable([s for s in samples if s and s[2] != 20])
    return x.repeat(2, 1), y.repeat(2), None


def dropping(prepare, collate, workers=0):
    torch.manual_seed(0)
    data = [None if index in (1, 4, 5, 6, 14) else Points()[index] for index in range(32)]
    model, loader = prepare(mlp(), DataLoader(data, 4, collate_fn=collate, num_workers=workers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for x, y, _ in loader:
        descend(optimizer, F.cross_entropy(model(x), y))
    evaluated = (
        loader if prepare is plain else paceline.split(DataLoader(data, 4, collate_fn=collate))
    )
    count = paceline.all_reduce(torch.tensor(sum(len(x) for x, _, _ in evaluated)))
    return model.state_dict(), count


def both_ways_of_dropping(prepare):
    return dropping(prepare, readable, workers=1), dropping(prepare, packed)


def test_weights_follow_the_samples_that_arrived():
    expected = run(1, both_ways_of_dropping, plain)[0].value
    for ended in run(3, with_paceline, both_ways_of_dropping):
        torch.testing.assert_close(ended.value, expected, rtol=1e-9, atol=1e-11)


def failing_collate():
    data = [None if index == 1 else torch.ones(6).double() for index in range(4)]
    loader = DataLoader(data, 2, collate_fn=lambda samples: torch.stack(samples))
    list(paceline.prepare(mlp(), loader)[1])


def test_a_sample_that_one_process_would_fail_on_is_not_dropped_in_silence():
    ranks = launch(2, failing_collate)
    assert "TypeError: expected Tensor" in ranks[1].error


# The script's own collectives.


def compute_by_rank(call):
    """Rank 1 takes long, and rank 0 waits for it before backward."""
    model, loader = paceline.prepare(mlp(), DataLoader(Points(), 10), balance=False)
    for x, y, _ in loader:
        loss = F.cross_entropy(model(x), y)
        time.sleep(0.4 * rank())
        call(loss.detach().clone())
        loss.backward()
    return [entry.compute_seconds for entry in session.current().progress.ranks]


def every_kind_of_call():
    return [
        compute_by_rank(call)
        for call in (
            all_reduce,
            paceline.all_reduce,
            lambda _: dist.barrier(),
            lambda loss: dist.all_gather_object([None] * 2, loss),
        )
    ]


def test_waiting_in_the_scripts_own_collectives_is_not_compute():
    for quick, slow in run(2, every_kind_of_call)[0].value:
        assert quick < slow / 2


# The model stays plain, and the session can end.


def saved_whole():
    model, _batches, x, _ = first_step(nn.Linear(6, 3).double())
    model(x).sum().backward()
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Linear]):
        loaded = torch.load(io.BytesIO(file.getvalue()))
    assert vars(loaded).keys() == vars(copy.deepcopy(model)).keys() == vars(nn.Linear(1, 1)).keys()


def test_a_model_saved_whole_holds_nothing_of_pacelines():
    run(2, saved_whole)


def in_two_sessions():
    first = session.current()
    results = [beside_the_model(paceline.prepare)]
    first.close()
    assert session.current() is not first and session.current().progress.step is None
    return [*results, beside_the_model(paceline.prepare)]


def test_a_session_can_be_closed_and_made_again():
    torch.testing.assert_close(*run(2, in_two_sessions)[0].value, rtol=1e-9, atol=1e-11)


def scaling_one_sample_first(use):
    torch.manual_seed(0)
    model, scale = mlp(), nn.Parameter(torch.ones(3).double())
    loader = DataLoader(Points(), batch_sampler=[[0], [1, 2, 3, 4], [5, 6, 7, 8]])
    model, loader = paceline.prepare(model, loader) if use else (model, loader)
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1)
    for x, y, _ in loader:
        descend(optimizer, F.cross_entropy(model(x) * scale, y))
    return scale.detach()


def test_gradients_from_a_batch_of_one_sample_are_not_taken_for_exchanged():
    expected = run(1, scaling_one_sample_first, False)[0].value
    for each in run(2, scaling_one_sample_first, True):
        torch.testing.assert_close(each.value, expected)
