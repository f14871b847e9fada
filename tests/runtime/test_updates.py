"""The session's one pair of hooks on all optimisers."""

from types import SimpleNamespace

import torch

from paceline.job.seams import StepParticipant
from paceline.job.updates import Participants, Updates
from paceline.job.void import Void


class Noting(StepParticipant):
    def __init__(self, name, notes):
        self.name, self.notes = name, notes

    def before_update(self, optimiser):
        self.notes.append(f"{self.name} before")

    def after_update(self, optimiser):
        self.notes.append(f"{self.name} after")


def test_participants_hear_in_order_after_a_closure_and_only_while_their_loop_lives():
    optimiser, notes = torch.optim.SGD([torch.zeros(1)]), []
    updates = Updates(SimpleNamespace(void=Void()))
    loops = [Participants([Noting(name, notes)]) for name in "ab"]
    try:
        updates.tell(loops[0])
        updates.tell(loops[1])
        optimiser.step(lambda: notes.append("closure"))
        assert notes == ["closure", "a before", "b before", "a after", "b after"]
        notes.clear()
        optimiser.step(lambda: loops.remove(loops[0]))
        assert notes == ["b before", "b after"]
    finally:
        updates.close()
    optimiser.step()
    assert updates.count == 2
