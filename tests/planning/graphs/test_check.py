"""The checker refuses what a run on tags would, and each kind of fault by name."""

import random

import pytest

from armalloc import Graph, PlanError, Step, plan_graph
from armalloc.planning._graphs.check import check_plan
from tests.planning.graphs.arena import random_graph, run


def test_whatever_it_accepts_runs_intact():
    verdicts = {True: 0, False: 0}
    for seed in range(150):
        rng, plan = random.Random(seed), plan_graph(random_graph(seed), inplace=True)
        for _ in range(8 * bool(plan.offsets)):
            offsets = dict(plan.offsets)
            offsets[rng.choice(list(offsets))] = rng.choice(list(offsets.values()))
            try:
                check_plan(plan.graph, plan.order, offsets, plan.scratch_offsets, True)
            except PlanError:
                verdicts[False] += 1
                continue
            verdicts[True] += offsets != plan.offsets
            run(plan.graph, plan.steps, offsets, plan.scratch_offsets, plan.size + 64)
    assert min(verdicts.values()) > 50


RELU = Step("relu", ["x"], ["y"], inplace=True)
APART, ON_X = {"x": 0, "y": 8, "z": 16}, {"x": 0, "y": 0, "z": 16}


@pytest.mark.parametrize(
    ("steps", "options", "offsets", "message"),
    [
        ([Step("conv", ["x"], ["y"])], {}, ON_X, "collide"),
        ([RELU], {}, {"x": 0, "y": 4}, "collide"),
        ([RELU, Step("late", ["x"])], {}, ON_X, "'x' is still needed when 'y' replaces it"),
        ([RELU], {"outputs": ["x"]}, ON_X, "'x' is still needed"),
        ([RELU], {"readonly": ["x"]}, ON_X, "may not write 'y' over 'x'"),
        ([Step("add", ["x", "z"], ["y"], inplace=["z"])], {}, ON_X, "may not write"),
        ([Step("conv", ["x"], ["y"], scratch=4)], {}, APART, "scratch .* collide"),
        ([RELU], {"alignment": 16}, APART, "misaligned"),
        ([RELU], {}, {"x": 0}, "has no offset"),
    ],
)
def test_wrong_addresses(steps, options, offsets, message):
    inputs = ["x", "z"] if "z" in offsets else ["x"]
    graph = Graph(dict.fromkeys("xyz", 8), steps, inputs, **options)
    scratch = [[0] * len(step.scratch_sizes) for step in steps]
    with pytest.raises(PlanError, match=message):
        check_plan(graph, range(len(steps)), offsets, scratch, True)


@pytest.mark.parametrize("step", [RELU, Step("flat", ["x"], ["y"], view=True)])
def test_aliases_need_the_option(step):
    graph = Graph({"x": 8, "y": 8}, [step], ["x"])
    check_plan(graph, [0], {"x": 0, "y": 0}, [[]], True)
    with pytest.raises(PlanError, match="collide"):
        check_plan(graph, [0], {"x": 0, "y": 0}, [[]], False)


@pytest.mark.parametrize(
    ("steps", "order", "message"),
    [
        ([Step("a"), Step("b")], [0, 0], "each step once"),
        ([RELU, Step("b", ["y"])], [1, 0], "before 'y' is written"),
        ([Step("a", state=["s"]), Step("b", state=["s"])], [1, 0], "out of order"),
        ([Step("a"), Step("b", barrier=True), Step("c")], [2, 1, 0], "across the barrier"),
    ],
)
def test_wrong_orders(steps, order, message):
    graph = Graph(dict.fromkeys("xy", 8), steps, ["x"])
    with pytest.raises(PlanError, match=message):
        check_plan(graph, order, {"x": 0, "y": 8}, [[]] * len(steps), True)
