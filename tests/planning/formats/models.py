"""Small ONNX models, in ONNX's text syntax."""

from pathlib import Path

import onnx
import onnx.parser

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def model(text, opset=18):
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1, "com.microsoft" : 1]>'
    return onnx.parser.parse_model(header + text)


def sizes(trace):
    return dict(zip(trace.ids, trace.size.tolist(), strict=True))


def table(trace):
    rows = zip(trace.lower.tolist(), trace.upper.tolist(), trace.size.tolist(), strict=True)
    return dict(zip(trace.ids, rows, strict=True))


# The shape arithmetic of an exported encoder: sliced positions, an expanded mask, split heads.
TRANSFORMER = """
encoder (int64[batch, seq] ids, int64[batch, seq] mask) => (float[batch, seq, 4] out)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] minus = {-1},
 int64[1] four = {4}, int64 second = {1}, int64[1, 8] positions = {0, 1, 2, 3, 4, 5, 6, 7},
 int64[2] table_shape = {16, 4}, int64[2] middle = {1, 2}>
{
    table = ConstantOfShape(table_shape)
    shape = Shape(ids)
    length = Gather(shape, second)
    seq = Unsqueeze(length, zero)
    batch = Slice(shape, zero, one)
    used = Slice(positions, zero, seq, one)
    words = Gather(table, ids)
    places = Gather(table, used)
    hidden = Add(words, places)
    wanted = Concat<axis = 0>(batch, one, seq, minus)
    rank = Shape(wanted)
    ones = ConstantOfShape<value = int64[1] {1}>(rank)
    negative = Mul(ones, minus)
    is_open = Equal(wanted, negative)
    target = Where(is_open, ones, wanted)
    spread = Unsqueeze(mask, middle)
    square = Expand(spread, target)
    bias = Cast<to = 1>(square)
    width = Div(four, two)
    split = Concat<axis = 0>(batch, seq, minus, width)
    heads = Reshape(hidden, split)
    query = Transpose<perm = [0, 2, 1, 3]>(heads)
    key = Transpose<perm = [0, 2, 3, 1]>(heads)
    scores = MatMul(query, key)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, query)
    turned = Transpose<perm = [0, 2, 1, 3]>(mixed)
    joined = Concat<axis = 0>(shape, four)
    out = Reshape(turned, joined)
}
"""

CONTROL_FLOW = """
flow (float[4] x, bool flag, float[3, 4] rows) => (float[?] y, float[?, ?] all, float[?, ?] sums)
<int64 trips = {5}, int64[1] twice = {2}>
{
    for_if = Relu(x)
    for_loop = Neg(x)
    for_scan = Abs(x)
    picked = If(flag) <
        then_branch = yes () => (float[?] a) { a = Add(for_if, for_if) },
        else_branch = no () => (float[?] b) {
            b = If(flag) <
                then_branch = deep () => (float[?] c) { c = Identity(x) },
                else_branch = deeper () => (float[?] d) { d = Neg(x) }>
        }>
    y, all = Loop(trips, , picked) <
        body = step (int64 i, bool go, float[?] sum) => (bool on, float[?] next, float[?] each) {
            on = Identity(go)
            next = Add(sum, for_loop)
            each = Tile(next, twice)
        }>
    last, sums = Scan(y, rows) <
        num_scan_inputs = 1,
        body = scan (float[?] state, float[?] row) => (float[?] after, float[?] seen) {
            after = Add(row, for_scan)
            seen = Tile(state, twice)
        }>
}
"""

FUNCTIONS = """
main (float[2, 3] x) => (float[?, ?] y) { h = local.Outer(x)  y = local.Twice<axis = 0>(h) }
<domain: "local", opset_import: ["" : 18, "local" : 1]>
Outer (a) => (b) { inside = Relu(a)  b = local.Twice(inside) }
<domain: "local", opset_import: ["" : 18]>
Twice <axis: int = 1> (a) => (b) { b = Concat<axis: int = @axis>(a, a) }
"""

SEQUENCES = """
lists (float[7, 2] x) => (float[?, ?] joined)
<int64 three = {3}, int64 last = {-1}, int64 first = {0}>
{
    parts = SplitToSequence(x, three)
    tail = SequenceAt(parts, last)
    longer = SequenceInsert(parts, x)
    shorter = SequenceErase(longer, first)
    count = SequenceLength(shorter)
    steps = Range(first, count, three)
    pair = SequenceConstruct(tail, tail)
    stacked = ConcatFromSequence<axis = -1, new_axis = 1>(pair)
    joined = ConcatFromSequence<axis = 0>(shorter)
}
"""
