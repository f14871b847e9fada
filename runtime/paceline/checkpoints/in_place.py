"""Training on while workers leave, join and are lost.

Each change is a resume without the disk or a restart: the pass is closed, the members form new
groups, all take up the last whole step, and the pass is opened again there.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from paceline.checkpoints import likeness, schedules
from paceline.checkpoints.boundary import Boundary
from paceline.checkpoints.handover import Standing, choose, hand_over
from paceline.checkpoints.membership import UPDATES_IN_DOUBT, Membership, PlannedChange, Regrouping
from paceline.checkpoints.plain_loop import LoopCheckpointer
from paceline.checkpoints.state import gradients_held, hold_gradients
from paceline.collectives import communicator
from paceline.common.log import logger
from paceline.common.lost import PeerLostError
from paceline.job.obstacles import Stage
from paceline.job.roster import Member
from paceline.job.seams import Request
from paceline.reporting import process
from paceline.sampling.source import length
from paceline.training.loop import Loop
from paceline.training.watchdog import Watchdog

_STEPS_BEFORE_TUNING = 64
"""One change is often followed by another, and shares should settle first."""


class InPlace(Regrouping, LoopCheckpointer):
    def __init__(self, loop: Loop, *args: Any, **kwargs: Any) -> None:
        super().__init__(loop, *args, membership=Membership(loop.session), **kwargs)
        assert loop.team is not None
        self._team, self._void = loop.team, loop.session.void
        self._watchdog = self._session.part(Watchdog)
        self.has_just_joined = self._has_met = False
        self._first: Member | None = None
        """As the pass began."""
        self._gaps: list[int] = []
        """The batches that each of the first updates took."""
        self._updated_at = loop.step

    def supervise(self, one_pass: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        loop, void = self._loop, self._void
        self._before_pass()
        try:
            while True:
                batch = None
                for batch in one_pass():
                    updates = void.updates
                    yield batch
                if not void.cause:
                    return
                # The script may count its batches, and update after every few.
                has_updated = batch is None or void.updates > updates
                if self._step.is_accumulating and not has_updated:
                    yield from self._until_update(batch)
                self._regroup()
                loop.epoch_trained = False
        except GeneratorExit:
            self._obstacles.add("the script leaves a pass before its end")
            raise

    def before_step(self, request: Request) -> None:
        self._obstacles.has_split = False
        super().before_step(request)

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if self._membership.is_proven or self._step.is_accumulating or not self._step.updates:
            return
        self._gaps.append(step - self._updated_at)
        self._updated_at, self._membership.is_proven = step, len(self._gaps) == UPDATES_IN_DOUBT
        if self._membership.is_proven and (length(self._loop.loader) or 0) % min(self._gaps):
            self._obstacles.add(
                f"an epoch is no whole number of updates of {min(self._gaps)} batches"
            )

    def end_pass(self) -> None:
        """What a script does next, it often does on rank 0 alone."""
        if self._peers.seats[0] == 0 or self._loop.steps_left:
            return
        if self._peers.rank == 0:
            logger.info("the epoch's batches are done: waiting for a worker with rank 0")
        deadline = time.monotonic() + self._session.world.timeout.total_seconds()
        while not self._step.is_accumulating:
            is_late = time.monotonic() > deadline or not self._membership.can_regroup
            own = [self._sigterm.came or self.members.has_callers, is_late]
            changes, gives_up = self._peers.start_any(own)()
            if changes:
                self._change()
            if gives_up:
                break
            time.sleep(0.05)
        self._give_up("no worker has come to take rank 0")

    def leave_pass(self) -> None:
        if not self._void.cause:
            super().leave_pass()

    def leave_run(self) -> None:
        loop, void = self._loop, self._void
        if loop.supervisor:
            self._obstacles.stage, loop.supervisor = (lambda: Stage.OUTSIDE), None
            self._membership.is_proven = self._progress.regroups = False
        if void.cause:
            error = PeerLostError("the script left its loop in a step that had lost a peer")
            self._watchdog.error, loop.failed = error, True
            process.fail(error)
        void.cause = void.accepts = None
        super().leave_run()

    def _meet_members(self) -> None:
        loop, peers, folder = self._loop, self._peers, self._folder
        if self._has_met:
            self._obstacles.add("the script has more than one training loop")
            super()._meet_members()
            return
        self._has_met, self._members = True, self.members
        self._obstacles.stage, self._void.accepts = (lambda: loop.stage), self._accepts
        loop.supervisor = self
        own = likeness.of_loop(loop, self._format.items, folder.record)
        if peers.is_outside:
            self._join(own)
        else:
            self._membership.found(folder.root, own)

    def _before_pass(self) -> None:
        assert self._whole is not None
        if self._void.cause:
            self._give_up("the script left a pass in a step that had lost a peer")
        if self.has_just_joined:  # The others have been through the top of this epoch already.
            self.has_just_joined = False
            self._whole.begin_at(self._whole.go_back())
        elif not self._loop.can_be_resumed:
            self._obstacles.add("the script has two passes in one epoch")
        elif not (self.members.is_broken and self._obstacles.has_split):  # Its sums may be garbage.
            self._whole.note_new_epoch()
        self._first = self.members.roster.members[0]

    def _accepts(self, error: RuntimeError) -> bool:
        assert self._whole is not None
        if isinstance(error, PlannedChange):
            return True
        if not self._membership.accepts(error):
            return False
        if self._loop.in_step or self._step.is_accumulating:
            self._whole.boundary.secure()
        return True

    def _until_update(self, batch: Any) -> Iterator[Any]:
        updates = self._void.updates
        for _ in range(4 * max(self._gaps)):
            self._loop.step += 1
            yield batch
            if self._void.updates > updates:
                return
        self._give_up("the script has not come to an update")

    def _can_spare_any(self) -> bool:
        return self._team.can_spare_any()

    def _change(self) -> None:
        assert self._whole is not None
        peers = self._peers
        self._whole.agree()
        unlike_first = peers.gather(self._whole.unlike_first_rank)

        def can_spare(ranks: Sequence[int]) -> bool:
            # What only rank 0 keeps, such as an average of the weights, would miss the next steps.
            seats = [seat for rank, seat in enumerate(peers.seats) if rank not in ranks]
            return (0 in seats or not any(unlike_first)) and self._team.fits_without(ranks)

        if (leaving := self._leaving(can_spare)) is None:
            return
        first = min(set(range(peers.size)) - set(leaving))
        if names := unlike_first[first]:
            hand_over({name: self._format.items[name] for name in sorted(names)}, peers, 0, [first])
        if peers.rank in leaving:
            self._membership.leave(self._loop.step)
        if peers.rank == first:
            self._whole.unlike_first_rank = set()
            self._whole.note(Boundary(self._format.items))
        raise PlannedChange

    def _join(self, own: dict[str, Any]) -> None:
        try:
            self._membership.knock(self._folder.root, own)
            self._regroup()
        except BaseException:
            self.members.close(others_go_on=True)
            raise
        self.has_just_joined = self._has_stepped = True
        schedules.restore(self._format.items, self._folder, self._session.world.size)

    def _regroup(self) -> None:
        if problem := self._membership.regroup(self._void.cause, self._take_up):
            self._give_up(problem)
        self._void.cause = None
        self._membership.go_on(self._loop.step)

    def _take_up(self) -> str | None:
        """Collective for the new members. Returns why they cannot go on."""
        loop, peers, whole, items = self._loop, self._peers, self._whole, self._format.items
        assert whole is not None
        with self._session.regrouping(self.members):
            comm = communicator.for_tensors([next(loop.model.parameters())])
            comm.tuner.steps_to_rest = _STEPS_BEFORE_TUNING
            standings = peers.gather(own := self._standing())
        if isinstance(choice := choose(standings), str):
            return choice
        source, needy = choice
        with self._step.lock:
            place = whole.go_back() if own.step is not None else None
            told = place, gradients_held(loop.model), self._gaps, self._progress.resumed_step
            place, held, self._gaps, self._progress.resumed_step = peers.from_rank(source, told)
            hand_over(items, peers, source, needy)
            if peers.rank in needy:
                whole.unlike_first_rank = set()
            assert place is not None
            whole.begin_at(place)
        loop.model.zero_grad()  # They are views of the old buckets.
        if not self._team.regroup():
            return "the ranks that are left have too little memory for the batch"
        hold_gradients(loop.model, held)
        self._watchdog.after_regroup()
        self._share_folder(source)
        return None

    def _standing(self) -> Standing:
        assert self._whole is not None
        if not (last := self._whole.last):
            return Standing()
        is_whole = last.epoch == self._loop.epoch and not self._whole.problem()
        like_first, obstacle = not self._whole.unlike_first_rank, self._obstacles.reason
        if self._whole.is_at_new_epoch and self._first not in self.members.roster.members:
            obstacle = "rank 0 may not have done its work at the end of the last epoch"
        return Standing(self._loop.epoch, last.step if is_whole else None, like_first, obstacle)

    def _share_folder(self, source: int) -> None:
        """Collective. A new rank 0 takes it from the old, whose writes then fail."""
        peers, progress = self._peers, self._progress
        if self._folder.regroup(source):
            self._writer, progress.saved_step = None, self._folder.newest_step()
            self._saved_step = progress.saved_step or 0
        own = self._saved_step, progress.saved_step
        self._saved_step, progress.saved_step = peers.from_first(own)
        self._first_step = peers.from_rank(source, self._first_step)
        # A save that was asked for, or under way, may have been lost with the old groups.
        self._saved_at, self._pending, self._is_asked = -math.inf, Request.NONE, False
        self._is_saving = self._has_ended = False
        self._arm_survival()

    def _give_up(self, reason: str) -> NoReturn:
        cause, self._void.cause = self._void.cause, None
        self._watchdog.error = error = PeerLostError(f"the job must restart, since {reason}")
        self._membership.is_proven, self._loop.failed = False, True
        if self._whole:
            self._whole.forget_new_epoch()
        self.members.close(others_go_on=self._whole is None or self._whole.last is None)
        raise error from (None if isinstance(cause, PlannedChange) else cause)
