"""Who goes on after a change, from whose state, and under a real launcher."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paceline.balance.shares import UNLIMITED
from paceline.checkpoints.handover import Standing, choose
from paceline.job.members import going_on, silence_seconds
from paceline.job.presence import Presence, State
from paceline.job.roster import Chain, Member, Roster
from paceline.sampling.memory import presumed_rooms
from paceline.startup.launchers import seat_of_newcomer
from paceline_core.contract import env
from tests.support import free_port

MEMBERS = [Member(seat, 0, "127.0.0.1", 1 + seat) for seat in range(8)]


@given(st.lists(st.sampled_from(["left", "right", "dead"]), min_size=1, max_size=8))
def test_of_two_sides_that_cannot_hear_each_other_the_smaller_stops(sides):
    def view_from(own):
        states = {own: State.READY, "dead": State.GONE}
        pairs = zip(MEMBERS, sides, strict=False)
        return going_on({member: states.get(side, State.SILENT) for member, side in pairs}, ())

    smaller, larger = sorted(["left", "right"], key=sides.count)
    assert len(view_from(larger)) == sides.count(larger)
    assert not view_from(smaller) or sides.count(smaller) == sides.count(larger)


def test_of_rosters_that_are_proposed_at_once_all_take_up_one(tmp_path):
    chain = Chain.begin(tmp_path, "token", {}, Roster(0, tuple(MEMBERS)))
    with ThreadPoolExecutor(len(MEMBERS)) as threads:
        taken = set(threads.map(lambda member: chain.add(Roster(1, (member,))), MEMBERS))
    assert taken == {Chain.find(tmp_path).newest()}
    Chain.begin(tmp_path, "token", {}, Roster(0, tuple(MEMBERS)))
    with pytest.raises(OSError, match="No such file"):
        chain.add(Roster(2, (MEMBERS[0],)))


STANDINGS = st.builds(Standing, st.just(3), st.none() | st.integers(7, 8), st.booleans(), st.none())


@given(st.lists(STANDINGS | st.just(Standing()), min_size=1, max_size=5))
def test_all_end_with_one_whole_step_and_rank_0_with_all_that_it_must_keep(standings):
    choice = choose(standings)
    if isinstance(choice, str):
        assert not any(each.step and each.is_like_first for each in standings)
        return
    source, needy = choice
    after = [standings[source if rank in needy else rank] for rank in range(len(standings))]
    assert source not in needy and after[0].is_like_first
    assert {each.step for each in after} in ({7}, {8})


def test_ranks_in_different_epochs_do_not_go_on():
    assert choose([Standing(3, 7), Standing(4, 7)]) == "the ranks are in different epochs"


def test_a_newcomer_is_given_no_more_than_its_memory_should_hold():
    assert presumed_rooms([40, 100, UNLIMITED], [1.0, 2.0, 0.0], [40, 80, 16]) == [40, 100, 16]


@pytest.mark.parametrize(
    "hello", [b'["wrong", [5, 1, "127.0.0.1", 9]]\n', b"GET / HTTP/1.1\r\n\r\n"]
)
def test_a_caller_without_the_token_hears_nothing_and_is_not_taken_in(hello):
    presence = Presence("127.0.0.1", 5.0)
    presence.tell(State.TRAINING, Roster(0, (MEMBERS[0],)))
    presence.open(MEMBERS[0], "token")
    with socket.create_connection(("127.0.0.1", presence.port), 5) as connection:
        connection.sendall(hello)
        assert connection.recv(1) == b"" and not presence.callers
    presence.close()


def test_bad_settings_are_named(monkeypatch):
    monkeypatch.setenv(env.SILENCE_SECONDS, "soon")
    with pytest.raises(ValueError, match="from 1 to 3600, not 'soon'"):
        silence_seconds()
    with pytest.raises(ValueError, match="INDEX/WORKERS"):
        seat_of_newcomer({env.JOINS_AS: "2"})


SCRIPT = """
import os, pathlib, signal, sys, time
import torch, paceline
from torch.utils.data import DataLoader

folder, rank = pathlib.Path(sys.argv[1]), int(os.environ["RANK"])
torch.manual_seed(0)
model, loader = paceline.prepare(torch.nn.Linear(4, 1), DataLoader(torch.randn(64, 4), 8))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
paceline.checkpoint(loader, {"optimizer": optimizer}, directory=folder)
for x in loader.steps(20):
    if (rank, loader.step) == (int(sys.argv[2]), 10) and not (folder / "killed").exists():
        (folder / "killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    model(x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
(folder / f"end-{rank}").write_text(repr(model.weight.tolist()))
"""


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 2])
def test_no_torchrun_waits_for_the_pod_that_was_lost(tmp_path, victim):
    (script := tmp_path / "train.py").write_text(SCRIPT)

    def start(index, nodes, port, **variables):
        place = f"--nnodes={nodes}", f"--node-rank={index}", f"--master-port={port}"
        command = (
            sys.executable,
            "-m",
            "torch.distributed.run",
            *place,
            script,
            tmp_path,
            str(victim),
        )
        own = {env.IN_PLACE: "1", "GLOO_SOCKET_IFNAME": socket.if_indextoname(1), **variables}
        return subprocess.Popen(command, env=os.environ | own)

    port = free_port()
    pods = [start(index, 3, port) for index in range(3)]
    try:
        assert pods[victim].wait(120)
        if victim == 0:
            pods.append(start(0, 1, free_port(), **{env.JOINS_AS: "0/3"}))
        assert {pod.wait(120) for pod in pods if pod is not pods[victim]} == {0}
    finally:
        for pod in pods:
            pod.terminate()
    ends = [path.read_text() for path in tmp_path.glob("end-*")]
    assert len(ends) == len(pods) - 1 and len(set(ends)) == 1
