"""A trainer's run that goes on in the same processes while workers leave, join and are lost.

A trainer's loop cannot be told of other ranks, and no step of it can be taken back. So each change
is a resume without a restart: the run is saved, its loop is left, the members form new groups, and
the loop is entered again.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from torch import nn

from paceline.checkpoints.membership import UPDATES_IN_DOUBT, Membership, PlannedChange, Regrouping
from paceline.checkpoints.run_folder import RunFolder
from paceline.common.lost import PeerLostError
from paceline.gradients.attached import detach
from paceline.job import obstacles
from paceline.job import session as sessions
from paceline.job.obstacles import turn_away
from paceline.job.seams import Request
from paceline.job.session import Session
from paceline.job.waiting import OwnCollectives
from paceline.reporting import process
from paceline.sampling import randomness
from paceline.training.assembly import Assembly
from paceline.training.watchdog import Watchdog
from paceline_core.contract import env

T = TypeVar("T")


class Rejoining:
    """One call of the script's to `train` or `fit`."""

    def __init__(self, model: Callable[[], nn.Module], likeness: Callable[[], dict[str, Any]]):
        """`likeness` is what a newcomer must have in common with the members."""
        self._model, self._likeness = model, likeness() if obstacles.are_sought() else {}
        self._random = randomness.capture(())
        self.membership: Membership | None = None
        self.folder: RunFolder | None = None
        """Once the members have met."""
        self.is_in_step: Callable[[], bool] = lambda: True

    def run(
        self, enter: Callable[[], T], leave: Callable[[], None], renumber: Callable[[], None]
    ) -> T:
        """`leave` ends what is left of a loop. `renumber` tells the library of the new ranks."""
        try:
            if obstacles.is_newcomer() and sessions.current(for_trainer=True).peers.is_outside:
                self._join()
                renumber()
            while True:
                try:
                    return enter()
                except RuntimeError as error:
                    if not self._goes_on_after(error):
                        raise
                    leave()
                    self._regroup(error.with_traceback(None))
                renumber()
        finally:
            if self.membership:
                self.membership.members.close(others_go_on=False)
                process.current().regroups = False

    def meet(self, session: Session, folder: RunFolder) -> Membership:
        """Collective, before each loop's first step."""
        if self.membership is None:
            self.membership = Membership(session)
            self.membership.found(folder.root, self._likeness)
        self.folder = folder
        return self.membership

    def give_up(self, reason: str, cause: RuntimeError | None = None) -> NoReturn:
        assert self.membership is not None
        self.membership.is_proven = False
        self.membership.members.close(others_go_on=cause is None and not self.folder)
        raise PeerLostError(f"the job must restart, since {reason}") from cause

    def _goes_on_after(self, error: RuntimeError) -> bool:
        if isinstance(error, PlannedChange):
            return True
        membership, can_go_on = self.membership, self.is_in_step() and process.current().regroups
        return bool(membership and can_go_on and membership.accepts(error))

    def _join(self) -> None:
        session = sessions.current()
        if not (root := os.environ.get(env.CHECKPOINT_DIR)):
            turn_away("it has no checkpoint folder")
        session.part(Watchdog)
        self.membership = Membership(session)
        self.membership.sigterm.catch()
        try:
            self.membership.knock(Path(root), self._likeness)
            self._regroup(None)
        except BaseException:
            self.membership.members.close(others_go_on=True)
            raise
        finally:
            self.membership.sigterm.release()

    def _regroup(self, cause: RuntimeError | None) -> None:
        assert self.membership is not None
        session = sessions.current()
        session.part(OwnCollectives).forget_listeners()
        if problem := self.membership.regroup(cause, self._take_up):
            self.give_up(problem, None if isinstance(cause, PlannedChange) else cause)
        process.withdraw_failure()
        os.environ.update(RANK=str(session.peers.rank), WORLD_SIZE=str(session.peers.size))
        for module in self._model().modules():
            detach(module)
        # What the script makes inside the call, such as a split of its data, comes out as before.
        randomness.restore(self._random, ())

    def _take_up(self) -> str | None:
        assert self.membership is not None
        session = sessions.current()
        with session.regrouping(self.membership.members):
            known = session.peers.gather(self.folder is not None)
        if not any(known):
            return "all who had trained have gone"
        session.part(Watchdog).after_regroup()
        self.folder = RunFolder.taken_up(session.peers, self.folder, known.index(True))
        return None if self.folder.checkpoint else "it has no checkpoint yet"


class SavingToRegroup(Regrouping):
    def __init__(self, *args: Any, parts: Assembly, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._divider = parts.divider

    def before_step(self, request: Request) -> None:
        self._membership.go_on(self._loop.step)
        super().before_step(request)

    def after_step(self, step: int) -> None:
        self._membership.is_proven |= self._step.updates >= UPDATES_IN_DOUBT

    def end_run(self) -> None:
        self._membership.is_proven = False
        super().end_run()

    def leave_run(self) -> None:
        self._members = None  # They outlast this loop.
        super().leave_run()

    def _meet_members(self) -> None:
        self._members = self.members

    def _can_spare_any(self) -> bool:
        return self._peers.size == 1 or self._can_spare([0])

    def _can_spare(self, ranks: Sequence[int]) -> bool:
        return self._divider.fits_evenly(self._peers.size - len(ranks))

    def _change(self) -> None:
        if (leaving := self._leaving(self._can_spare)) is None:
            return
        self._save(self._loop.place())
        self._settle()
        if self._progress.saved_step != self._loop.step:
            self._is_saving = False
            self._obstacles.add("it cannot save")
        elif self._peers.rank in leaving:
            self._membership.leave(self._loop.step)
        else:
            raise PlannedChange
