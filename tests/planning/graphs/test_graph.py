import pickle

import pytest

import armalloc as am
from armalloc import Graph, Step
from armalloc.planning._graphs.buffers import assign_buffers
from tests.planning.graphs.arena import random_graph

SIZES = dict.fromkeys("xyz", 8)


def rows(trace):
    columns = trace.lower, trace.upper, trace.size, trace.alignment
    return dict(zip(trace.ids, zip(*(each.tolist() for each in columns), strict=True), strict=True))


def test_the_trace_has_the_lifetimes_as_written():
    steps = [
        Step("a", ["x", "weights"], ["y", "unread"], scratch=[5, 6]),
        Step("b", ["y"], ["a scratch"], inplace=True),
        Step("c", ["x"], []),
    ]
    sizes = {"x": 1, "idle": 2, "y": 3, "unread": 4, "a scratch": 3, "weights": 99}
    graph = Graph(
        sizes, steps, ["x", "idle"], ["a scratch"], {"x": 4, "y": 6}, external=["weights"]
    )
    assert rows(graph.trace) == {
        "x": (0, 3, 1, 4),
        "idle": (0, 1, 2, 1),
        "y": (0, 2, 3, 6),
        "unread": (0, 1, 4, 1),
        "a scratch #2": (0, 1, 5, 12),
        "a scratch #3": (0, 1, 6, 12),
        "a scratch": (1, 3, 3, 1),
    }


def test_aliases_are_one_row_under_all_their_names():
    steps = [
        Step("relu", ["x"], ["y"], inplace=True),
        Step("half", ["y"], ["half"], view=True, view_offset=8),
        Step("odd", ["y"], ["odd"], view=True, view_offset=2),
    ]
    sizes = {"x": 16, "y": 16, "half": 8, "odd": 4}
    graph = Graph(sizes, steps, ["x"], ["half"], {"half": 8, "odd": 4})
    buffers = assign_buffers(graph, inplace=True, views=True)
    assert rows(buffers.trace) == {"x = y = half@8": (0, 3, 16, 8), "odd": (2, 3, 4, 4)}
    assert (buffers.places["half"], buffers.places["odd"]) == (("x", 8), ("odd", 0))


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([Step("a", ["w"], ["y"])], "'w', in step 'a', is unknown"),
        (
            [Step("a", ["x"], ["y"]), Step("b", ["x"], ["y"])],
            "'y' is written twice, by 'a' and by 'b'",
        ),
        ([Step("a", [], ["x"])], "'x' is written twice, as an input"),
        ([Step("a", ["z"], ["y"])], "'a' reads 'z', which is no input"),
        ([], "output 'y' is no input, and no step writes it"),
        ([Step("a", ["y"], ["y"])], "cycle: step 'a' -> 'y' -> step 'a'"),
        (
            [Step("a", ["z"], ["y"]), Step("b", ["y"], ["z"])],
            "cycle: step 'a' -> 'y' -> step 'b' -> 'z' -> step 'a'",
        ),
        ([Step("a", ["z"], ["y"]), Step("b", ["x"], ["z"])], "reads 'z' before 'b' writes it"),
        ([Step("a", ["x"], ["y"], view=True, view_offset=1)], "'y' ends at byte 9 of 'x'"),
        (["a"], "must be of type Step"),
    ],
)
def test_a_bad_graph_names_its_fault(steps, message):
    with pytest.raises(am.TraceError, match=message):
        Graph(SIZES, steps, ["x"], ["y"])


def test_a_long_cycle_is_told_briefly():
    count = 5000
    steps = [Step(f"s{at}", [f"v{(at - 1) % count}"], [f"v{at}"]) for at in range(count)]
    with pytest.raises(am.TraceError, match=r"cycle: .{,300} \.\.\. -> step 's0'$"):
        Graph({f"v{at}": 1 for at in range(count)}, steps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Step("a", "xy"), "step 'a': reads must be a list of names"),
        (lambda: Step("a", [1]), "holds 1"),
        (lambda: Step(None), "name must be of type str"),
        (lambda: Step("a", scratch=-1), "scratch must be 0 or more"),
        (lambda: Step("a", scratch=[1.5]), "scratch must be an integer"),
        (lambda: Step("a", ["x"], inplace=["y"]), "names 'y', which it does not read"),
        (lambda: Step("a", [], ["y"], view=True), "must read its source"),
        (lambda: Step("a", ["w", "x"], ["y"], view="x"), "view must be True or False"),
        (lambda: Step("a", view_offset=4), "view=True"),
        (lambda: Graph([8], []), "sizes must be of type Mapping"),
        (lambda: Graph({"x": 1.5}, []), "size of 'x' must be an integer"),
        (lambda: Graph(SIZES, [], ["w"]), "'w', in inputs, is unknown"),
        (lambda: Graph(SIZES, [], alignment=0), "alignment must be 1 or more"),
        (lambda: Graph(SIZES, [], alignment={"w": 4}), "'w', in alignment, is unknown"),
        (lambda: am.plan_graph(am.Trace([], [], [])), "must be of type Graph"),
        (lambda: am.plan_graph(Graph({}, []), time_limit="soon"), "time_limit"),
        (lambda: am.plan_graph(Graph({}, []), progress=3), "progress"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(am.TraceError, match=message):
        make()


def test_graphs_and_their_plans_are_immutable_and_pickle():
    plan = am.plan_graph(random_graph(5), inplace=True, reorder=True)
    offsets = dict(plan.offsets)
    back = pickle.loads(pickle.dumps(plan))
    assert (back.offsets, back.steps, back.savings) == (offsets, plan.steps, plan.savings)
    assert rows(back.graph.trace) == rows(plan.graph.trace)
    with pytest.raises(AttributeError):
        plan.graph.steps = ()
    with pytest.raises(TypeError):
        plan.graph.sizes["in0"] = 1
