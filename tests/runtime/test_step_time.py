from paceline.reporting import progress


def test_the_step_time_forgets_the_tuners_trials(monkeypatch):
    job, now = progress.Progress(rank=0, world_size=2, local_rank=0, devices={}), 0
    monkeypatch.setattr(progress.time, "perf_counter", lambda: now)
    for step, seconds in enumerate([3] * 20 + [1] * 5):
        job.tuning, now = step < 19, now + seconds
        job.reach(step)
        assert not 0 < step < 20 or job.step_seconds == 3
    assert job.step_seconds == 1
