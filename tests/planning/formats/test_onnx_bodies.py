"""If, Loop and Scan: their results, and the temporaries of their bodies."""

import itertools

import numpy as np
import pytest

from armalloc import TraceError
from tests.planning.formats.models import CONTROL_FLOW, model, sizes, table
from tests.planning.formats.onnx_judge import nbytes, written

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CONSTANTS = """int64 three = {3}, int64 many = {1000000}, int64 zero = {0}, int64[1] first = {0},
    bool yes = {1}, bool no = {0}, float[2] pair = {1, 2}, float[1] unit = {1}"""


def flow(nodes, declared="", opset=18):
    """A model of `nodes`, which make y from x."""
    return model(
        f"""g (float[4] x, float[3, 4] rows, bool flag, int64 n) => (float[] y)
        <{CONSTANTS}{declared and ", "}{declared}> {{ {nodes} }}""",
        opset,
    )


def branches(then, otherwise, result="y", condition="flag"):
    return f"""{result} = If({condition}) <then_branch = a () => (float[] p) {{ {then} }},
        else_branch = b () => (float[] q) {{ {otherwise} }}>"""


def loop(body, trips="three", condition="", go_on="Identity(go)", start="x"):
    """A loop that carries s into t, and stacks a copy of x."""
    return f"""y, stack = Loop({trips}, {condition}, {start}) <
        body = b (int64 i, bool go, float[] s) => (bool on, float[] t, float[] row)
        {{ on = {go_on}  row = Neg(x)  {body} }}>"""


def test_captured_values_live_through_control_flow(read_onnx):
    assert table(read_onnx(model(CONTROL_FLOW))) == {
        "x": (0, 4, 16),
        "flag": (0, 4, 1),
        "rows": (0, 6, 48),
        "for_if": (0, 4, 16),
        "for_loop": (1, 5, 16),
        "for_scan": (2, 6, 16),
        "picked": (3, 5, 16),
        "y": (4, 6, 16),
        "all": (4, 6, 5 * 32),
        "y scratch": (4, 5, (8 + 1 + 16) + (1 + 16 + 32)),
        "last": (5, 6, 16),
        "sums": (5, 6, 3 * 32),
        "last scratch": (5, 6, (16 + 16) + (16 + 32)),
    }


GROW = "t = Concat<axis = 0>(s, x)"
SHRINK = "end = Constant<value = int64[1] {-1}>()  t = Slice(s, first, end)"
SPREAD = "%s  k = Shape(r)  t = Cast<to = 1>(k)"  # as long as the rank of r
UNEQUAL = branches("p = Neg(x)", "q = Concat<axis = 0>(x, x)", "h")
SCAN = """last, y = Scan(%s) <num_scan_inputs = 1, %s
    body = b (float[?] s, float[?] r) => (float[?] t, float[?] u)
    { t = Neg(s)  u = Concat<axis = 0>(r, r) }>"""
SCAN_OF_UNKNOWN = """at = NonZero(x)
    p = Scan(at) <num_scan_inputs = 1, body = c (int64[?] r) => (float[?] u) { u = Neg(x) }>"""

FLOWS = {
    "unequal branches": flow(UNEQUAL + " y = Relu(h)"),
    "the smaller branch is the declared one": flow(UNEQUAL + " y = Relu(h)", "float[4] h"),
    "the smaller branch makes the larger result": flow(
        UNEQUAL + " shape = Shape(h)  less = Sub(nine, shape)  y = Expand(unit, less)",
        "int64[1] nine = {9}",
    ),
    "a known condition": flow(branches("p = Neg(rows)", "q = Neg(x)", condition="no")),
    "a branch that cannot run": flow(branches("p = Neg(x)", "q = Add(rows, pair)")),
    "a loop that grows": flow(loop(GROW)),
    "a loop that grows and may stop": flow(loop(GROW, condition="yes", go_on="Identity(flag)")),
    "a loop that may stop": flow(loop("t = Neg(s)", condition="flag")),
    "a loop that shrinks and may stop": flow(loop(SHRINK, go_on="Identity(flag)")),
    "a loop with no condition that its body stops": flow(
        loop("t = Neg(s)", go_on="Identity(flag)")
        + " shape = Shape(stack)  less = Sub(nine, shape)  z = Expand(unit, less)",
        "int64[1] nine = {9}",
    ),
    "a sequence of rows without their axis": flow(
        """parts = SplitToSequence<keepdims = 0>(rows, one)  row = SequenceAt(parts, zero)
        turned = Transpose(row)  y = Add(turned, x)""",
        "int64 one = {1}",
    ),
    "a loop that counts": flow(loop(GROW, "many", "yes", "Less(i, three)")),
    "a loop of no trips": flow(loop(GROW, "zero")),
    "a loop whose shape changes once": flow(
        loop("t = Add(s, x)", "n", start="unit"), "float[3, 4] stack"
    ),
    "a loop that fills a sequence": flow("""empty = SequenceEmpty()
        full = Loop(three, , empty) <body = b (int64 i, bool go, seq(float[]) s) =>
            (bool on, seq(float[]) t) { on = Identity(go)  t = SequenceInsert(s, x) }>
        y = ConcatFromSequence<axis = 0>(full)"""),
    "a loop whose trip number has an axis": flow(
        loop(SPREAD % "r = Gather(rows, i)").replace("int64 i", "int64[1] i")
    ),
    "a loop whose condition has an axis": flow(
        loop(SPREAD % "r = Where(go, one, one)", condition="sure").replace("bool ", "bool[1] "),
        "float one = {1}, bool[1] sure = {1}",
    ),
    "a sum over the rows of no trips": flow(
        loop(GROW, "zero").replace("float[] row", "float[4] row")
        + " f = Cast<to = 1>(stack)  z = ReduceSum<keepdims = 0>(f, first)"
    ),
    "a scan along other axes": flow(
        SCAN % ("x, rows", "scan_input_axes = [-1], scan_output_axes = [1],")
        + " z = Gather(y, zero)"
    ),
    "a scan of batches": flow(
        "a = Unsqueeze<axes = [0]>(x)  c = Unsqueeze<axes = [0]>(rows)" + SCAN % ('"", a, c', ""),
        opset=8,
    ),
    "a map over a sequence": flow("""parts = SequenceConstruct(x, rows)
        mapped = SequenceMap(parts)
            <body = b (float[] e) => (float[] f) { f = Concat<axis = 0>(e, e) }>
        y = SequenceAt(mapped, zero)"""),
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_result_takes_the_most_that_the_runtime_writes(read_onnx, name):
    most = {}
    for flag, n in itertools.product([False, True], [1, 3]):
        if flag or name != "a branch that cannot run":
            feeds = {"x": np.ones(4, "f"), "rows": np.ones((3, 4), "f")}
            feeds |= {"flag": np.array(flag), "n": np.array(n)}
            for value, result in written(FLOWS[name], feeds).items():
                most[value] = max(most.get(value, 0), nbytes(result))
    most.pop("empty", None)  # a constant
    assert most.items() <= sizes(read_onnx(FLOWS[name])).items()


SQUARE = "wide = Expand(x, shape)  %s = ReduceMax<keepdims = 0>(wide, first)"
SHAPE = "int64[2] shape = {100, 4}"
LOOP_OWN = 8 + 1 + 1 + 16  # the trip's number, the two conditions and the stacked row


@pytest.mark.parametrize(
    ("nodes", "declared", "scratch"),
    [
        (branches(SQUARE % "p", "q = Neg(x)"), SHAPE, 1600),
        (branches(SQUARE % "p", "q = Neg(x)", condition="no"), SHAPE, 0),
        (branches("k = Expand(unit, shape)  p = Add(x, k)", "q = Neg(x)"), SHAPE, 0),
        (
            branches("a = Neg(x)  b = Neg(a)  c = Neg(b)  p = Neg(c)", "e = Neg(x)  q = Neg(e)"),
            "",
            32,
        ),
        (
            branches(
                f"h = Neg(x) {branches(SQUARE % 'p', 'q = Neg(x)', 'k')} p = Add(h, k)",
                "q = Neg(x)",
            ),
            SHAPE,
            1600 + 16 + 16,
        ),
        (loop(SQUARE % "t"), SHAPE, LOOP_OWN + 16 + 1600 + 16),
        (loop(GROW), "", LOOP_OWN + 48 + 64),
        (
            loop("k = Unsqueeze(i, first)  part = Tile(x, k)  t = Neg(s)"),
            "",
            LOOP_OWN + 16 + 8 + 32,
        ),
        (
            loop(GROW, "n").replace("y,", "z,") + " y = Neg(z)",
            "float[40] z, float[9, 4] stack",
            LOOP_OWN + 160 + 176,
        ),
        (
            branches("at = NonZero(x)  p = Neg(x)", "q = Neg(x)").replace(
                "p) {", "p) <int64[1, 4] at> {"
            ),
            "",
            32,
        ),
    ],
)
def test_a_bodys_temporaries_are_its_nodes_scratch(read_onnx, nodes, declared, scratch):
    planned = sizes(read_onnx(flow(nodes, declared)))
    total = sum(size for name, size in planned.items() if name.endswith(" scratch"))
    assert scratch <= total < scratch + 8 * bool(scratch) + 1  # alignment may pad it


def test_a_loop_that_shrinks_needs_most_at_its_first_trip(read_onnx):
    nodes = loop(SHRINK, "n").replace("y,", "z,") + " y = Neg(z)"
    planned = sizes(read_onnx(flow(nodes, "float[1] z, float[9, 4] stack")))
    assert planned["z scratch"] >= LOOP_OWN + 16 + 12


def test_scratch_is_aligned_for_the_bodys_values(read_onnx):
    body = "wide = Cast<to = 11>(x)  p = Cast<to = 1>(wide)"
    graph = model(f"g (float[4] x, bool flag) => (float[4] y) {{ {branches(body, 'q = Neg(x)')} }}")
    trace = read_onnx(graph)
    assert trace.alignment[list(trace.ids).index("y scratch")] == 8


def test_the_body_of_an_unknown_operator_is_counted_as_it_is_declared(read_onnx):
    text = """g (float[4] x) => (float[4] y) {
        y = local.Search<decoder = b (float[%s] s) => (float[] t) { t = Neg(s) }>(x) }"""
    assert sizes(read_onnx(model(text % 100)))["y scratch"] == 800
    with pytest.raises(
        TraceError, match=r"'s' is unknown: it is an input of a body of the local\."
    ):
        read_onnx(model(text % "?"))


def test_a_branch_that_may_run_is_planned_for_or_refused(read_onnx):
    doubtful = branches("p = Neg(x)", "q = Det(rows)")
    with pytest.raises(TraceError, match=r"Det node 'q' is invalid.*If it does run, declare"):
        read_onnx(flow(doubtful))
    with pytest.warns(UserWarning, match="declared shape is taken"):
        assert sizes(read_onnx(flow(doubtful.replace("float[] q", "float[9] q"))))["y"] == 36
    for trips in ("n", "zero"):  # with no trip, the faulty body never runs
        idle = loop("t = Add(s, pair)", trips).replace("y,", "p,").replace("stack", "rest")
        if trips == "n":
            with pytest.raises(TraceError, match=r"in the body of the Loop.*Add node 't'"):
                read_onnx(flow(branches(idle, "q = Neg(pair)")))
        else:
            assert sizes(read_onnx(flow(branches(idle, "q = Neg(pair)"))))["y"] == 16


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (branches("at = NonZero(x)  p = Neg(x)", "q = Neg(x)"), "size of 'at' is unknown"),
        (branches(SCAN_OF_UNKNOWN, "q = Neg(x)"), "'y' is unknown: the NonZero node 'at'"),
        (branches("p = Add(x, pair)", "q = Add(rows, pair)"), "Add node 'p' is invalid"),
        (loop("t = Neg(s)", "n"), "size of 'stack' is unknown: the Loop node"),
        (loop("t = Neg(s)", "many", "flag"), "size of 'stack' is unknown: the Loop node"),
        (loop(GROW, "n"), "size of 'y' is unknown: the Loop node"),
        (loop(GROW, "many"), "size of 'y' is unknown: the Loop node"),
    ],
)
def test_no_size_is_guessed(read_onnx, nodes, message):
    with pytest.raises(TraceError, match=message):
        read_onnx(flow(nodes))
