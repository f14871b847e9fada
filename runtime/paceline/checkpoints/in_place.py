"""Training on while workers leave, join and are lost.

Each change is a resume without the disk or a restart: the pass is closed, the members form new
groups, all take up the last whole step, and the pass is opened again there.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from paceline.checkpoints import likeness, schedules
from paceline.checkpoints.boundary import Boundary
from paceline.checkpoints.handover import Standing, choose, hand_over
from paceline.checkpoints.plain_loop import LoopCheckpointer
from paceline.checkpoints.state import gradients_held, hold_gradients
from paceline.collectives import communicator
from paceline.common.log import logger
from paceline.common.lost import PeerLostError, is_lost_peer
from paceline.job.members import Members
from paceline.job.obstacles import Stage, turn_away
from paceline.job.roster import Chain, Member
from paceline.job.seams import Request
from paceline.reporting import process
from paceline.sampling.source import length
from paceline.training.watchdog import Watchdog
from paceline_core.contract.worker import INTERRUPTED_EXIT_CODE

SECONDS_TO_LEAVE = 1.0
"""After SIGTERM. If the whole job is being stopped, the others have had theirs by then."""

MOST_RANKS = 256
"""Each keeps two connections to every other."""

_UPDATES_IN_DOUBT = 4
"""The guards look at the first steps."""

_MOST_TRIES = 8

_STEPS_BEFORE_TUNING = 64
"""One change is often followed by another, and shares should settle first."""


class _Planned(RuntimeError):
    """Closes the pass for a change that all have agreed on."""


class _Intent(NamedTuple):
    was_told_to_stop: bool
    is_replaced: bool
    has_callers: bool
    can_regroup: bool
    unlike_first_rank: set[str]


class InPlace(LoopCheckpointer):
    """Whenever the members cannot go on, they save and stop as in any other job."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        assert self._loop.team is not None
        self._team, self._session, self._peers = (
            self._loop.team,
            self._loop.session,
            self._loop.peers,
        )
        self._void, self._obstacles = self._session.void, self._session.obstacles
        self._watchdog = self._session.part(Watchdog)
        self.has_just_joined = self._has_met = self._is_proven = self._is_asked = False
        self._has_lost_sibling = False
        self._first: Member | None = None
        """As the pass began."""
        self._gaps: list[int] = []
        """The batches that each of the first updates took."""
        self._updated_at = self._loop.step
        self._told_at = self._stalled_at = math.inf

    @property
    def _can_regroup(self) -> bool:
        return self._is_proven and not self._obstacles.reason

    @property
    def members(self) -> Members:
        assert self._members is not None
        return self._members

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

    def request(self) -> Request:
        request = super().request()
        if not self._can_regroup:
            return request | (Request.STOP_REGROUPING if self._obstacles.reason else Request.NONE)
        changes = self.members.has_callers or self.members.is_replaced
        if Request.STOP in request:
            self._told_at = min(self._told_at, time.monotonic())
            request, changes = Request.NONE, time.monotonic() > self._told_at + SECONDS_TO_LEAVE
        return request | (Request.REGROUP if changes else Request.NONE)

    def before_step(self, request: Request) -> None:
        if Request.STOP_REBALANCING in request:
            self._obstacles.add("the ranks keep something of one batch for the next")
        if Request.STOP_REGROUPING in request:
            self._obstacles.add("the script does something on another rank that needs it")
        super().before_step(request)
        self._obstacles.has_split = False
        self._is_asked |= Request.REGROUP in request
        if self._is_asked and not self._step.is_accumulating:
            self._is_asked = False
            self._change()
        self._progress.regroups = self._can_regroup and self._team.can_spare_any()

    def after_step(self, step: int) -> None:
        super().after_step(step)
        if self._is_proven or self._step.is_accumulating or not self._step.updates:
            return
        self._gaps.append(step - self._updated_at)
        self._updated_at, self._is_proven = step, len(self._gaps) == _UPDATES_IN_DOUBT
        if self._is_proven and (length(self._loop.loader) or 0) % min(self._gaps):
            self._obstacles.add(
                f"an epoch is no whole number of updates of {min(self._gaps)} batches"
            )
        if self._peers.size > MOST_RANKS:
            self._obstacles.add(f"it has more than {MOST_RANKS} ranks")

    def end_pass(self) -> None:
        """What a script does next, it often does on rank 0 alone."""
        if self._peers.seats[0] == 0 or self._loop.steps_left:
            return
        if self._peers.rank == 0:
            logger.info("the epoch's batches are done: waiting for a worker with rank 0")
        deadline = time.monotonic() + self._session.world.timeout.total_seconds()
        while not self._step.is_accumulating:
            is_late = time.monotonic() > deadline or not self._can_regroup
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
            self._is_proven = self._progress.regroups = False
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
        self._has_met, self._members = True, Members(self._session.world.rank)
        self._obstacles.stage, self._void.accepts = (lambda: loop.stage), self._accepts
        loop.supervisor = self
        own = likeness.describe(loop, self._format.items, folder.record)
        if peers.is_outside:
            self._join(own)
            return
        try:
            self.members.found(peers, folder.root, own)
        except OSError as error:
            self._obstacles.add(f"it cannot keep a list of its members: {error}")
            self.members.found(peers, None, own)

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
        if isinstance(error, _Planned):
            return True
        if not (self._can_regroup and self._is_loss(error)):
            return False
        self._stalled_at = time.monotonic()
        self.members.sever()
        if self._loop.in_step or self._step.is_accumulating:
            self._whole.boundary.secure()
        return True

    def _is_loss(self, error: RuntimeError) -> bool:
        return is_lost_peer(error) or isinstance(error, dist.DistError) or self.members.is_broken

    def _until_update(self, batch: Any) -> Iterator[Any]:
        updates = self._void.updates
        for _ in range(4 * max(self._gaps)):
            self._loop.step += 1
            yield batch
            if self._void.updates > updates:
                return
        self._give_up("the script has not come to an update")

    def _change(self) -> None:
        """Collective. Unless nothing is to change, it ends the pass or the process."""
        assert self._whole is not None
        peers, members, self._stalled_at = self._peers, self.members, time.monotonic()
        self._whole.agree()
        own = self._sigterm.came, members.is_replaced, members.has_callers, self._can_regroup
        intents = peers.gather(_Intent(*own, self._whole.unlike_first_rank))
        leaving = [r for r, each in enumerate(intents) if each.was_told_to_stop or each.is_replaced]
        can_regroup = all(each.can_regroup for each in intents)
        seats = [seat for rank, seat in enumerate(peers.seats) if rank not in leaving]
        # What only rank 0 keeps, such as an average of the weights, would miss the next steps.
        is_needed = 0 not in seats and any(each.unlike_first_rank for each in intents)
        if is_needed or not (can_regroup and self._team.fits_without(leaving)):
            if any(each.was_told_to_stop for each in intents):
                self._stop()
            leaving = []
        if not (leaving or (can_regroup and any(each.has_callers for each in intents))):
            return
        first = min(set(range(peers.size)) - set(leaving))
        if names := intents[first].unlike_first_rank:
            hand_over({name: self._format.items[name] for name in sorted(names)}, peers, 0, [first])
        if peers.rank in leaving:
            self._leave()
        if peers.rank == first:
            self._whole.unlike_first_rank = set()
            self._whole.note(Boundary(self._format.items))
        raise _Planned

    def _leave(self) -> NoReturn:
        logger.info("rank %d leaves after step %d", self.members.me.seat, self._loop.step)
        self.members.close(others_go_on=True)
        if self._has_lost_sibling:  # Its launcher ends the pod, and that death is the cause.
            self._progress.has_failed = True
        else:
            process.mark_left()
        raise SystemExit(INTERRUPTED_EXIT_CODE)

    def _is_taken_in(self, own: dict[str, Any]) -> bool:
        try:
            chain = Chain.find(self._folder.root)
            if difference := chain and likeness.difference(own, chain.run):
                turn_away(f"it has {difference}")
            return bool(chain and self.members.knock(chain, lambda: self._sigterm.came))
        except FileNotFoundError:  # The members remove their list as they finish.
            return False

    def _join(self, own: dict[str, Any]) -> None:
        try:
            if not self._is_taken_in(own):
                turn_away("it was told to stop" if self._sigterm.came else "they are not training")
            self._stalled_at = time.monotonic()
            self._regroup(has_agreed=True)
        except BaseException:
            self.members.close(others_go_on=True)
            raise
        self.has_just_joined = self._is_proven = self._has_stepped = True
        schedules.restore(self._format.items, self._folder, self._session.world.size)

    def _regroup(self, *, has_agreed: bool = False) -> None:
        before, error = self._peers.seats, self._void.cause
        for _ in range(_MOST_TRIES):
            # A rank may be evaluating by itself, unless the others have waited that long already.
            hangs = self._progress.hang or "Timed out" in str(error)
            limit = self._session.world.timeout.total_seconds()
            try:
                if not has_agreed:
                    self.members.agree(min(self.members.silence, limit) if hangs else limit)
            except PeerLostError as refusal:
                self._give_up(str(refusal))
            try:
                problem = self._take_up()
                break
            except RuntimeError as failure:
                if not self._is_loss(failure):
                    raise
                self.members.sever()
                error, has_agreed, problem = failure, False, f"regrouping keeps failing: {failure}"
        if problem:
            self._give_up(problem)
        world, gone = self._session.world, set(before) - set(self._peers.seats)
        siblings = {world.rank - world.local_rank + n for n in range(world.local_size)}
        self._has_lost_sibling |= bool(gone & siblings) and not isinstance(error, _Planned)
        self._void.cause = None
        self._progress.regroup_seconds = time.monotonic() - self._stalled_at
        if self._peers.rank == 0:
            logger.info(
                "ranks %s go on from step %d (they were %s), after %.2f s",
                *([*self._peers.seats], self._loop.step, [*before], self._progress.regroup_seconds),
            )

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
        self._is_proven, self._loop.failed = False, True
        if self._whole:
            self._whole.forget_new_epoch()
        self.members.close(others_go_on=self._whole is None or self._whole.last is None)
        raise error from (None if isinstance(cause, _Planned) else cause)
