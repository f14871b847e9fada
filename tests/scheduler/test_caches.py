"""What is kept to save time changes no decision."""

import random
from dataclasses import replace

import pytest

from paceline_scheduler.model.rules import NodeRules, Requirement, Term
from paceline_scheduler.placement.cost import StepPredictor
from paceline_scheduler.queue.cycle import Cycle
from tests.scheduler.build import gang_of, ledger_of
from tests.scheduler.world import random_gang, random_world, seeds


def outline(decisions):
    return [
        (type(each), each.gang.name, getattr(each, "reason", ""), getattr(each, "placement", ""))
        for each in decisions
    ]


@pytest.mark.parametrize("batch", seeds(quick=40, long=1000), ids=str)
def test_gangs_that_keep_their_estimates_are_treated_as_new_records_would_be(batch):
    for world in map(random_world, batch):
        for number in range(20):
            if number < 10:
                world.submit(random_gang(world, f"g{number}"))
            for gang in world.running:
                left = gang.steps_left and gang.steps_left * world.chance.random()
                world.gangs[gang.name] = gang.progressed(steps_left=left, service_seconds=number)
            world.step(600)
            kept = world.cycle.snapshot
            waiting, running = (list(map(replace, each)) for each in (kept.waiting, kept.running))
            fresh = Cycle(replace(kept, waiting=waiting, running=running), world.policy)
            assert outline(fresh.decide()) == outline(world.cycle.decisions)


def test_a_new_survey_replaces_a_gangs_estimates():
    gang, survey = gang_of(left=100), ledger_of({}).survey
    surveys = [replace(survey, ratings={"T4": rating}) for rating in (0.5, 0.25)]
    before, after = (StepPredictor(gang, each).seconds_on("T4") for each in surveys)
    assert after == pytest.approx(2 * before)


@pytest.mark.parametrize("seed", range(30))
def test_a_node_that_answers_for_others_answers_as_each_would(seed):
    chance = random.Random(seed)
    ledger = ledger_of({f"n{index}": {} for index in range(12)})
    for host in ledger.hosts.values():
        host.node = replace(host.node, labels={key: chance.choice("xy") for key in "abc"})

    def term():
        label = Requirement(chance.choice("abz"), chance.choice(["In", "NotIn"]), ("x",))
        fields = [Requirement("metadata.name", "NotIn", ("n3",))] * (chance.random() < 0.2)
        return Term((label,), tuple(fields))

    rules = tuple(NodeRules(((term(), term()),)) for _ in range(2))
    gang = gang_of(gpus=0)
    gang = replace(gang, demand=replace(gang.demand, rules=rules))
    alone = [name for name, host in ledger.hosts.items() if not host.objection(gang)]
    assert list(ledger.eligible(gang)) == alone
