"""The manual stays true."""

import re
import shlex

import pytest
import typer

from lab import programs
from lab.paths import BIN, ROOT
from lab.shell import run
from paceline_cli import jobfile
from paceline_cli.main import app
from paceline_core.api import reference
from paceline_core.contract import control, graph, node, worker
from tests.support import need_programs

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_jobs_are_valid(page, tmp_path):
    text = page.read_text()
    links = re.findall(r"\]\((?!https?:)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    for block in re.findall(r"```yaml\n(apiVersion: paceline.*?)```", text, re.DOTALL):
        (tmp_path / "job.yaml").write_text(block)
        assert jobfile.load(tmp_path / "job.yaml").spec.workers


def test_the_agents_metrics_are_the_documented_ones():
    text = (ROOT / "docs/measurements.md").read_text()
    assert set(re.findall(r"`(paceline_\w+)", text)) == set(node.HELP)


@pytest.mark.parametrize("contract", [control, graph, worker], ids=lambda each: each.__name__)
def test_every_other_metric_is_documented(contract):
    names = {
        v
        for v in vars(contract).values()
        if isinstance(v, str) and re.fullmatch(r"paceline_\w+", v)
    }
    assert names - {contract.__package__} <= set(re.findall(r"`(paceline_\w+)", MANUAL))


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.render(), "run `make generate`"


def commands(program):
    shell = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", " ")
    parts = re.split(r"\n| \| | > ", shell)
    found = [
        shlex.split(part, comments=True)[1:] for part in parts if part.startswith(f"{program} ")
    ]
    assert found
    return found


def test_every_paceline_command_in_the_manual_parses():
    for words in commands("paceline"):
        command = typer.main.get_command(app)
        while hasattr(command, "commands"):
            command, words = command.commands[words[0]], words[1:]
        assert command.make_context("paceline", words).params


def test_every_helm_command_in_the_manual_renders():
    need_programs(*programs.CLIENTS)
    for _, release, chart, *flags in commands("helm"):
        flags = [flag for flag in flags if flag != "--reuse-values"]
        assert run(BIN / "helm", "template", release, ROOT / chart, "--kube-version=1.34.3", *flags)
