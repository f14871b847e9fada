import pytest

from paceline_cli import output, ranking, scraping, views
from paceline_core.contract import worker
from paceline_core.measurements import RankMeasurement


@pytest.mark.parametrize(
    ("progress", "listed", "shown"),
    [
        ({}, "-", "Running"),
        ({"step": 7}, "step 7", "step 7"),
        ({"step": 7, "totalSteps": 10, "done": "70%"}, "70%", "step 7 of 10"),
    ],
)
def test_progress_shows_as_far_as_it_is_known(capsys, progress, listed, shown):
    metadata = {"namespace": "n", "name": "[red]", "creationTimestamp": "2026-01-01T00:00:00Z"}
    status = {"state": "Running", "progress": progress}
    job = {"metadata": metadata, "spec": {"workers": 2}, "status": status}
    output.show(views.jobs([job]))
    assert f"[red] Running 0/2 {listed} " in " ".join(capsys.readouterr().out.split())
    output.show(views.top(job, []))
    assert capsys.readouterr().out.rstrip().endswith(shown)


def test_the_padding_saved_is_the_mean_of_the_ranks(capsys):
    ranks = [RankMeasurement(n, "a", padding_saved=saved) for n, saved in enumerate((0.4, 0.6))]
    output.show(views.top({"metadata": {"name": "job"}}, ranks))
    assert "50% of tokens saved as padding" in capsys.readouterr().out


def test_a_jobs_loss_is_that_of_the_last_attempt_that_trained():
    trained, diverged, never_started = {"step": 5, "loss": 0}, {"step": 9}, {}
    assert ranking.BY_LOSS.value({"status": {"history": [trained, never_started]}}) == 0
    assert ranking.BY_LOSS.value({"status": {"history": [trained, diverged]}}) is None


def test_a_workers_own_figures_are_read_as_far_as_they_make_sense():
    text = f"""{worker.SHARE}{{rank="1"}} 0.5
{worker.SPEED}{{rank="1"}} NaN
{worker.SHARE}{{rank="x"}} 1
{worker.TIME}{{rank="1",phase="loading"}} 3
{worker.TIME}{{rank="1",phase="compute"}} 1
{worker.TIME}{{rank="1",phase="node"}} 9
"""
    assert scraping.read(text, "a") == [RankMeasurement(1, "a", 0.5, compute=0.25, loading=0.75)]
