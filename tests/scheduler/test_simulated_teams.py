from bench.simulate import teams
from bench.simulate.gavel import TraceJob
from bench.simulate.planned import SAVE_SECONDS
from tests.scheduler.test_teams import team


def test_an_owner_waits_only_for_the_borrower_to_save():
    def job(owner, arrival):
        return TraceJob(arrival, 1000, 4, {"v100": 1}, {"v100": 1}, owner)

    times, seen = teams.replay([job("b", 0), job("a", 500)], {"v100": 4}, 4, [team("a", V100=4)])
    assert seen.guaranteed_waits == [SAVE_SECONDS]
    assert times == {"a": [1030], "b": [500 + 1030 + 60 + 500]}
