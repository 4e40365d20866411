import random

import pytest

import armalloc as am
from armalloc import Graph, Step
from armalloc.planning._graphs import order
from armalloc.planning._graphs.buffers import Aliasing, assign_buffers
from armalloc.planning._graphs.demand import demands_of
from tests.planning.graphs.arena import random_graph, run_plan


def test_random_graphs_run_intact_and_no_option_costs_memory():
    helped = {"inplace": 0, "reorder": 0}
    for seed in range(150):
        graph = random_graph(seed)
        plans = [am.plan_graph(graph, inplace, reorder) for inplace in (0, 1) for reorder in (0, 1)]
        for plan in plans:
            run_plan(plan)
            assert all(
                each in valid_next(graph, plan.order[:at]) for at, each in enumerate(plan.order)
            )
        plain, reordered, inplace, both = (plan.size for plan in plans)
        assert both <= min(reordered, inplace) <= max(reordered, inplace) <= plain
        assert plain == am.plan(graph.trace).size == plans[3].size_as_written
        assert plans[3].savings == {"inplace": plain - inplace, "reorder": inplace - both}
        for option, saved in plans[3].savings.items():
            helped[option] += saved > 0
    assert min(helped.values()) > 15


def valid_next(graph, done):
    """The steps that may run next, by the manual's rules."""
    left = [index for index in range(len(graph.steps)) if index not in done]

    def waits(step, earlier):
        shares = set(step.reads) & set(earlier.writes) or set(step.state) & set(earlier.state)
        return shares or step.barrier or earlier.barrier

    return [
        index
        for at, index in enumerate(left)
        if not any(waits(graph.steps[index], graph.steps[earlier]) for earlier in left[:at])
    ]


def all_orders(graph, done=()):
    if len(done) == len(graph.steps):
        yield done
    for index in valid_next(graph, done):
        yield from all_orders(graph, (*done, index))


@pytest.mark.parametrize("aliased", [False, True])
def test_the_order_of_a_small_graph_is_the_best_of_all(aliased):
    aliasing = Aliasing(aliased, aliased, aliased)
    for seed in range(200):
        graph = random_graph(seed, most_steps=7)
        demands = demands_of(graph, aliasing)
        found, peak, floor = order.best_order(demands)
        peaks = {each: max(demands.profile(each)[1], default=0) for each in all_orders(graph)}
        assert floor == peak == peaks[tuple(found)] == min(peaks.values())
        # The search's model of memory is the trace's, but for inputs that nothing reads.
        if {name for step in graph.steps for name in step.reads}.issuperset(graph.inputs):
            assert assign_buffers(graph, found, **aliasing._asdict()).trace.lower_bound == floor


def branches(count, seed=0):
    """Wide results that are all made before any is narrowed."""
    rng = random.Random(seed)
    sizes = {"x": 1, "y": 1}
    sizes |= {f"wide{at}": rng.randint(500, 1000) for at in range(count)}
    sizes |= {f"thin{at}": rng.randint(1, 9) for at in range(count)}
    steps = [Step("widen", ["x"], [f"wide{at}"]) for at in range(count)]
    steps += [Step("narrow", [f"wide{at}"], [f"thin{at}"]) for at in range(count)]
    steps.append(Step("join", [f"thin{at}" for at in range(count)], ["y"]))
    return Graph(sizes, steps, ["x"], ["y"])


def test_a_search_that_is_cut_short_still_helps_and_claims_no_proof(monkeypatch):
    monkeypatch.setattr(order, "SPARE_MOVES", 0)
    monkeypatch.setattr(order, "LONGEST_WINDOW", 64)
    graph = branches(150)
    plan = am.plan_graph(graph, reorder=True)
    run_plan(plan)
    assert plan.size < 2000 < 100_000 < plan.size_as_written and not plan.optimal
    assert plan.order == am.plan_graph(graph, reorder=True).order
    with pytest.raises(am.PlanError, match="one may exist") as failure:
        am.plan_graph(graph, reorder=True, capacity=plan.lower_bound - 1)
    assert not failure.value.proven


def test_windows_of_any_length_keep_graphs_intact(monkeypatch):
    monkeypatch.setattr(order, "LONGEST_WINDOW", 4)
    for seed in range(60):
        graph = random_graph(seed, most_steps=30)
        demands = demands_of(graph, Aliasing(True, True, True))
        found, peak, floor = order.best_order(demands)
        peaks = [max(demands.profile(each)[1], default=0) for each in (found, sorted(found))]
        assert floor <= peak == peaks[0] <= peaks[1]
        run_plan(am.plan_graph(graph, True, True))


def chain(*extra, **options):
    steps = [Step("flat", ["x"], ["v"], view=True), Step("relu", ["v"], ["y"], inplace=True)]
    options = {"outputs": ["y"]} | options
    return Graph(dict.fromkeys("xvy", 64), [*steps, *extra], ["x"], **options)


@pytest.mark.parametrize(
    ("graph", "size"),
    [
        (chain(), 64),
        (chain(Step("later", ["x"])), 128),
        (chain(outputs=["x", "y"]), 128),
        (chain(readonly=["x"]), 128),
        (chain(external=["x"]), 64),
    ],
)
def test_a_step_overwrites_only_what_is_needed_by_no_name(graph, size):
    plan = am.plan_graph(graph, inplace=True)
    assert plan.size == size
    assert plan.offsets.get("v") == plan.offsets.get("x")


def test_reordering_can_let_a_step_work_in_place():
    plan = am.plan_graph(chain(Step("later", ["x"])), inplace=True, reorder=True)
    assert (plan.size, plan.steps[-1].name, plan.optimal) == (64, "relu", True)


@pytest.mark.parametrize("size", [8, 0])
def test_a_small_view_is_copied_rather_than_keep_its_source_alive(size):
    steps = [
        Step("slice", ["x"], ["part"], view=True, view_offset=size),
        Step("grow", ["part"], ["wide"]),
        Step("relu", ["wide"], ["y"], inplace=True),
    ]
    graph = Graph({"x": 800, "part": size, "wide": 800, "y": 800}, steps, ["x"], ["y"])
    assert am.plan_graph(graph, inplace=True).size == 800 + size


def test_capacity_time_limit_and_progress():
    # Padding puts the optimum, 129, above the bound, 125.
    graph = Graph({"a": 1, "b": 64, "c": 60}, [], list("abc"), alignment=64)
    heard = []
    plan = am.plan_graph(graph, True, True, time_limit=10, progress=heard.append)
    assert (plan.size, plan.optimal, heard[-1].size) == (129, True, 129)
    assert am.plan_graph(chain(), inplace=True, capacity=64).size == 64
    for small, capacity in ((graph, 128), (chain(), 127)):
        with pytest.raises(am.PlanError, match="any plan takes at least") as failure:
            am.plan_graph(small, capacity=capacity)
        assert failure.value.proven


def test_a_search_shrinks_a_graph_as_it_does_its_trace():
    rng = random.Random(1)
    sizes = {f"v{at}": rng.randint(1, 1000) for at in range(300)}
    steps = [
        Step("step", [f"v{max(at - rng.randint(1, 30), 0)}"], [f"v{at}"]) for at in range(1, 300)
    ]
    graph = Graph(sizes, steps, ["v0"], alignment=64)
    quick = am.plan_graph(graph)
    assert am.plan_graph(graph, capacity=quick.size - 1, threads=1).size < quick.size
