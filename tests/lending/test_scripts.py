"""An unedited script gets its stock run's result, under loans that change at every step."""

import functools
import itertools
import logging
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from paceline.job import session
from paceline.lending import dry_run, lender
from paceline.training import stock_loop
from tests.lending import kinds
from tests.lending.script import compared, script, sharded
from tests.trainers.scripts import assert_same, both, on_ranks, train


def each_model(names, **options):
    logging.getLogger("paceline").setLevel(logging.DEBUG)
    return {name: compared(name, **options) for name in names}


def test_models_that_treat_rows_apart_lend_their_whole_call():
    first, *_ = on_ranks(3, each_model, [*kinds.AT_THE_ROOT], loss="contrastive")
    assert all(first.value.values()), first.value
    assert len(first.logged("at each call of the model")) == len(kinds.AT_THE_ROOT), first.log


def test_the_rest_lend_at_a_part_and_keep_what_joins_their_rows_at_home():
    first, *_ = on_ranks(3, each_model, [*kinds.INSIDE])
    assert all(first.value.values()), first.value
    assert len(first.logged("at each call of the module 'trunk'")) == len(kinds.INSIDE), first.log


def test_fsdp():
    names = ["plain", "checkpoints", "its own mean over tokens", "a router's loss", "an LSTM"]
    names.append("a plain part beside a unit")
    for options in ({"loss": "Dice"}, {"loop": "two views", "loader": "ragged"}):
        first, *_ = on_ranks(3, each_model, names, wrap=sharded, **options)
        assert all(first.value.values()), first.log


def of_other_widths():
    for x, y in kinds.drawn():
        yield x, y[:, : 2 + int(torch.randint(2, ()))]


@pytest.mark.parametrize(
    ("model", "wrap"), [("BatchNorm", DistributedDataParallel), ("plain", sharded)]
)
def test_ranks_that_meet_in_the_model_may_have_rows_of_other_shapes(model, wrap):
    assert on_ranks(4, compared, model, loader=of_other_widths, wrap=wrap)[0].value


def generated(seed, count):
    dice, moved = random.Random(seed), 0
    for _ in range(count):
        names = [
            dice.choice([*each])
            for each in (kinds.MODELS, kinds.LOSSES, kinds.LOADERS, kinds.LOOPS)
        ]
        if names[3] == "two views" and "BatchNorm" in names[0]:
            names[3] = "plain"  # DDP itself overwrites the buffers that the first view has saved.
        if names[3] == "two views" and names[0] == "reentrant checkpoints":
            names[3] = "plain"  # And it refuses this.
        if names[1:3] == ["gathered", "ragged"]:
            names[2] = "drawn"  # all_gather needs equal shapes.
        moved += compared(*names)
    return moved


@pytest.mark.parametrize(
    ("ranks", "seed", "count"),
    [(2, 0, 24), (3, 1, 12), pytest.param(3, 2, 80, marks=pytest.mark.long)],
)
def test_generated_scripts(ranks, seed, count):
    assert on_ranks(ranks, generated, seed, count)[0].value >= 0.9 * count


def by_expert(self, x, y):
    """An expert that gets no row is not called. Every batch has rows for both."""
    z = torch.zeros_like(x)
    for expert, chosen in ((self.trunk, y[:, 0] == 0), (self.other, y[:, 0] != 0)):
        if len(rows := chosen.nonzero()[:, 0]):
            z = z.index_add(0, rows, expert(x[rows]))
    return z


def for_both_experts():
    for x, y in kinds.drawn():
        yield x, torch.cat([torch.ones_like(y[1:]), torch.zeros_like(y[:1])])


def experts():
    return kinds.Net(by_expert, other=kinds.layers())


def test_the_rows_that_stay_need_not_use_every_parameter():
    assert on_ranks(2, compared, experts, loader=for_both_experts)[0].value


class Packed(nn.Linear):
    reads_hints = False

    def forward(self, x, cu_seq_lens_q=None, max_length_q=None):
        return super().forward(x) * (max_length_q if self.reads_hints and max_length_q else 1)


def with_hints(model, batches, step, loss_of):
    x, _ = next(batches)
    z = model(x, cu_seq_lens_q=torch.arange(7 + step), max_length_q=2 + step)
    (loss := loss_of(z, x, step)).backward()
    return loss


def packed():
    kinds_of = Packed, type("Reading", (Packed,), {"reads_hints": True})
    return [compared(functools.partial(kind, 6, 6), loop=with_hints) for kind in kinds_of]


def test_pieces_of_a_packed_batch_go_without_its_hints_if_that_changes_nothing():
    assert on_ranks(2, packed)[0].value == [True, False]


def one_row():
    return kinds.drawn(1)


def test_a_single_row_moves_whole_whatever_the_model_does_with_it():
    first, _ = on_ranks(2, each_model, ["plain", "a router's loss"], loader=one_row)
    assert all(first.value.values()) and len(first.logged("at each call of the model")) == 2


def switch_on(model, step):
    model.module.mixing = 0.5 * (step >= 11)


def test_a_term_that_the_script_switches_on_is_compared_before_a_row_moves():
    first, _ = on_ranks(2, compared, "a switch", between=switch_on)
    assert first.value and not first.logged("may differ")


def test_a_mean_over_tokens_that_looked_like_one_over_rows():
    assert on_ranks(2, compared, "its own mean over tokens", loader="padded late")[0].value


def hidden_switch():
    mixing = [0.0]

    def body(self, x, y):
        return self.trunk(x) - mixing[0] * x.flip(0)

    def between(model, step):
        mixing[0] = 0.5 * (step >= 11)

    return train(script, True, lambda: kinds.Net(body), between=between)


def test_a_term_that_starts_unseen_is_found_by_a_later_comparison_and_the_step_is_named():
    first, _ = on_ranks(2, hidden_switch)
    assert len(first.logged("the model passed its comparison after step 9, but now does not")) == 1


def distilling():
    features = []

    def model():
        net = kinds.Net()
        net.trunk[1].register_forward_hook(lambda _, __, output: features.append(output))
        return net

    def loop(model, batches, step, loss_of):
        x, y = next(batches)
        loss = loss_of(model(x, y), x, step) + features.pop(0).std(0).mean()
        loss.backward()
        return loss

    return compared(model, loop=loop)


def test_a_hook_that_keeps_features_sees_the_stock_batch():
    first, _ = on_ranks(2, distilling)
    assert first.value and first.logged("at each call of the module 'trunk.0' and 1 more")


def penalising(model, batches, step, loss_of):
    x, y = next(batches)
    z = model(x.requires_grad_(), y)
    (slope,) = torch.autograd.grad(z.sum(), x, create_graph=True)
    (loss := loss_of(z, x.detach(), step) + slope.square().mean()).backward()
    return loss


def clipping_each(model, batches, step, loss_of):
    with model.no_sync():
        kinds.plain(model, batches, step, loss_of)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    return kinds.plain(model, batches, step, loss_of)


def compressing(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
    return wrapped


class Centring(nn.Linear):
    def forward(self, x, y):
        return super().forward(x - x.mean(0))


def clamping():
    model = Centring(kinds.WIDTH, kinds.WIDTH)
    model.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return model


HELD = {
    "takes gradients by hand": {"loop": penalising},
    "changes gradients before they are exchanged": {"loop": clipping_each},
    "the communication hook powerSGD_hook": {"wrap": compressing},
    "the model computes with a statistic of its batch": {
        "model": functools.partial(Centring, kinds.WIDTH, kinds.WIDTH)
    },
    "has a hook on a parameter's gradient": {"model": clamping},
}


def each_held():
    return [compared(**options) for options in HELD.values()]


def test_where_nothing_can_move_the_run_is_the_stock_run_and_one_message_says_why():
    first, _ = on_ranks(2, each_held)
    assert not any(first.value)
    for cause, line in zip(HELD, first.logged("so the shares stay even"), strict=True):
        assert cause in line


def joining(use):
    model = DistributedDataParallel(net := kinds.Net())
    if use:
        stock_loop.follow(model)
    optimizer, batches = torch.optim.SGD(net.parameters(), 0.05), kinds.drawn()
    with model.join():
        for step in range(10 + 4 * dist.get_rank()):
            kinds.plain(model, batches, step, kinds.LOSSES["Dice"])
            optimizer.step()
            optimizer.zero_grad()
    return net, None


def test_ranks_with_unequal_numbers_of_batches_run_as_they_would_have():
    first, _ = on_ranks(2, both, joining)
    assert_same(*first.value)
    assert len(first.logged("under DDP's join, so the shares stay even")) == 1


def dropping_some(model, batches, step, loss_of):
    with model.no_sync():
        kinds.plain(model, batches, step, loss_of)
    model.zero_grad(set_to_none=bool(step % 2))
    return kinds.plain(model, batches, step, loss_of)


def test_gradients_may_be_dropped_before_they_are_exchanged():
    assert on_ranks(2, compared, loop=dropping_some)[0].value


def sampling_alone(model, step):
    """With gradients, in training mode, and while the others wait elsewhere."""
    if step % 3 == 2:
        if dist.get_rank() == step % 2:
            with model.no_sync():
                model(torch.ones(6, kinds.WIDTH), torch.ones(6, 4, dtype=torch.int64))
        dist.barrier()


def with_lone_calls():
    lender._SECONDS_TO_MEET = 1.0  # A comparison may be due at such a call.
    return compared(between=sampling_alone)


def test_a_call_that_only_one_rank_makes_is_computed_there():
    assert on_ranks(2, with_lone_calls)[0].value


def dropping():
    net = kinds.Net(kinds.Net().body, nn.Dropout(0.5))
    states = []

    def between(model, step):
        if not step:
            torch.manual_seed(0)
        states.append(torch.get_rng_state().sum().item())

    return train(script, True, lambda: net.double(), between=between).lent, states


def test_dropout_passes_and_ranks_that_were_seeded_alike_stay_so():
    (lent, states), (_, others) = (rank.value for rank in on_ranks(2, dropping))
    assert lent and states[1:] == others[1:] and len(set(states)) > 5


def compiled(order):
    from torch._dynamo.testing import CompileCounter

    counter = CompileCounter()
    compile_ = functools.partial(torch.compile, backend=counter)

    def wrap(model):
        counter.frame_count = 0
        torch.compiler.reset()
        if order == "outside":
            return compile_(DistributedDataParallel(model))
        return DistributedDataParallel(compile_(model))

    names = "plain", "a router's loss"
    return [compared(name, wrap=wrap) and counter.frame_count for name in names]


@pytest.mark.parametrize("order", ["outside", "inside"])
def test_a_compiled_model_stays_compiled(order):
    assert all(on_ranks(2, compiled, order)[0].value)


def leaking_on_rank_0():
    has_leaked, runs = dry_run._Isolation.has_leaked, itertools.count()

    def now_and_then(self):
        return has_leaked(self) or (next(runs) == 3 and not session.current().peers.rank)

    dry_run._Isolation.has_leaked = now_and_then
    compared("plain", wrap=sharded)
    return next(runs)


def test_ranks_that_compare_together_stay_in_step_when_only_one_finds_a_trace():
    first, second = on_ranks(2, leaking_on_rank_0)
    assert first.value == second.value > 4
