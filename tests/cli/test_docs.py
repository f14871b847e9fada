"""The manual stays true."""

import re
import shlex

import pytest

from lab.mpi import MPICH
from lab.paths import ROOT
from paceline.collectives.communicator import PIN
from paceline.collectives.plan import Pin
from paceline_core.api import reference
from paceline_core.contract import control, graph, node, worker
from tests import manual
from tests.collectives.ranks import require
from tests.support import free_port, public_data


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_agents_metrics_are_the_documented_ones():
    page = (ROOT / "docs/metrics.md").read_text()
    text = page.partition("\n### Nodes\n")[2].partition("\n#")[0]
    assert set(re.findall(r"`(paceline_\w+)", text)) == set(node.HELP)


@pytest.mark.parametrize("contract", [control, graph, worker], ids=lambda each: each.__name__)
def test_every_other_metric_is_documented(contract):
    names = {
        v
        for v in vars(contract).values()
        if isinstance(v, str) and re.fullmatch(r"paceline_\w+", v)
    }
    assert names - {contract.__package__} <= set(re.findall(r"`(paceline_\w+)", manual.TEXT))


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference.render(), "run `make generate`"


def test_every_command_in_the_manual_belongs_to_one_tier():
    by_tier = [command for tier in manual.TIERS for command in manual.commands(tier)]
    assert sorted(by_tier) == sorted(manual.commands())


@pytest.mark.parametrize("command", manual.commands("local"), ids=lambda command: command[:36])
def test_a_command_that_needs_no_cluster_runs(command, tmp_path):
    if command.startswith(PIN):
        assert Pin.parse(shlex.split(command)[0].partition("=")[2], size=4).bucket_bytes
        return
    row = "\t".join(["{}", *"1" * 13, *"a" * 26]) + "\n"
    (tmp_path / "train.txt").write_text("".join(row.format(n % 3 // 2) for n in range(60)))
    stand_ins = {
        "--nnodes 2 --nproc-per-node 8": "--nnodes 1 --nproc-per-node 2",
        "HOST": f"127.0.0.1:{free_port()} --local-addr 127.0.0.1",
        "-n 16": "-n 2",
        "100MiB": "2MiB",
        "bench collectives": "bench collectives --rounds=1 --sizes=4KiB",
        "--epochs 40": "--epochs 1",
    }
    if "england_covid" in command:
        stand_ins["england_covid.json"] = public_data("graphs/england_covid.json")
    if "--trace" in command:
        shortest = min(public_data("gavel/traces").glob("*.trace"), key=lambda f: f.stat().st_size)
        stand_ins["--trace FILE"] = f"--trace {shortest}"
        stand_ins["FILE"] = public_data("gavel/physical_cluster_throughputs.json")
    if command.startswith("mpiexec"):
        require(MPICH)
    env = MPICH.env if command.startswith("mpiexec") else {}
    printed = manual.run(command, tmp_path, stand_ins, env)
    assert re.search("test AUC|test MAE|mean_jct_hours|bus Gbit/s|will balance", printed)
