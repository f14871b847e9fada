import gc

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from paceline.guards.unsharded import UnshardedGuard


def test_a_guard_may_be_collected_during_an_update_and_its_hook_goes_later():
    optimiser, guards = torch.optim.SGD([torch.zeros(1, requires_grad=True)]), []
    with register_optimizer_step_pre_hook(lambda *_: guards.clear()):
        gc.collect()
        guards.append(UnshardedGuard(None, None))
        before = len(hooks)
        optimiser.step()
        UnshardedGuard(None, None)
        assert len(hooks) == before
