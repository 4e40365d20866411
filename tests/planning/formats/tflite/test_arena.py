"""The whole arena, and plans that suit each set of kernels.

device.csv has the unplanned head, and the smallest arena that loads, as measured with TFLite Micro
90b983c and its CMSIS-NN, built by GCC 12 and run on QEMU's mps3-an547.
"""

import csv
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from armalloc.planning._formats.tflite import overhead
from armalloc.planning._formats.tflite.kernels import KERNEL_SETS
from tests.planning.formats.tflite import cnns, interpreter, models, operators
from tests.planning.formats.tflite.models import schema

with Path(__file__).with_name("device.csv").open() as file:
    MEASURED = {row["model"]: row for row in csv.DictReader(file)}


@pytest.mark.parametrize("name", MEASURED)
def test_the_estimates_hold_on_a_cortex_m(command, name):
    report, _ = command(operators.named_model(name))
    for kernels, sizes in report["kernels"].items():
        head, arena = (int(MEASURED[name][f"{kernels} {part}"]) for part in ("head", "arena"))
        # The reference ADD_N gets room for a 64-bit host's pointers.
        spare = 16 * ("add_n" in name and kernels == "reference")
        assert sizes["size_unplanned"] == head + spare, kernels
        assert arena <= sizes["arena_unplanned"] <= arena + 256, kernels
        assert sizes["size"] <= sizes["size_unplanned"], kernels
    assert report["arena"] == max(each["arena"] for each in report["kernels"].values())


def chain(side, layers):
    """A layer is its channels, or None if it is depthwise, its filter's side and its stride."""
    network = cnns.Network("INT8")
    x = network.input(1, side, side, 8)
    for channels, size, stride in layers:
        window = (size, size), (stride, stride)
        x = network.conv(x, channels, *window) if channels else network.depthwise(x, 1, *window)
    network.main.output(x)
    return network.model.pack()


def head_of_chain(data, kernels):
    """The interpreter's planner on a saved `chain`, written apart from the product's."""
    model = schema.ModelT.InitFromPackedBuf(data)
    (graph,) = model.subgraphs
    offsets = [-1] * len(graph.tensors)
    for entry in model.metadata:
        offsets = model.buffers[entry.buffer].data.view("<i4")[3:].tolist()
    values = [graph.inputs[0], *(each.outputs[0] for each in graph.operators)]
    rows = [
        (np.prod(graph.tensors[t].shape), at, at + 1, offsets[t]) for at, t in enumerate(values)
    ]
    for at, each in enumerate(graph.operators, 1):
        count, size, _, depth = graph.tensors[each.inputs[1]].shape
        if size > 1 and kernels != "reference":
            scratch = 4 * 9 * depth if count > 1 else 4464 * (kernels == "cmsis-nn-mve")
            unit = 64 if count > 1 and kernels == "cmsis-nn-mve" else 1
            rows.append((-(-scratch // unit) * unit, at, at, -1))
    rows = [(-(-size // 16) * 16, *rest) for size, *rest in reversed(rows)]
    placed = [row for row in rows if row[3] >= 0]
    for size, first, last, _ in sorted((r for r in rows if r[3] < 0), key=lambda row: -row[0]):
        at = 0
        for start, length in sorted((r[3], r[0]) for r in placed if r[1] <= last and r[2] >= first):
            at = at if start - at >= size else max(at, start + length)
        placed.append((size, first, last, at))
    return max(row[0] + row[3] for row in placed)


@pytest.mark.parametrize("seed", range(12))
def test_a_plan_costs_no_kernel_set_a_byte(command, seed):
    rng = np.random.default_rng(seed)
    choices = [
        (c, k, s) for c in (8, 32, 64, None) for k in (1, 3) for s in (1, 1, 2) if c or k > 1
    ]
    data = chain(16, [choices[at] for at in rng.integers(len(choices), size=6)])
    report, planned = command(data)
    for kernels in KERNEL_SETS:
        before, after = head_of_chain(data, kernels), head_of_chain(planned, kernels)
        sizes = report["kernels"][kernels]
        assert after == sizes["size"] <= sizes["size_unplanned"] == before
        own, for_these = command(data, "--kernels", kernels)
        assert list(own["kernels"]) == [kernels]
        assert own["size"] == head_of_chain(for_these, kernels) <= after


def test_kernels_decide_the_scratch_of_a_graph(tmp_path):
    (path := tmp_path / "model.tflite").write_bytes(chain(8, [(8, 3, 1), (None, 3, 1)]))
    scratch = {
        kernels: [sum(step.scratch_sizes) for step in am.read_graph(path, kernels=kernels).steps]
        for kernels in (None, *KERNEL_SETS)
    }
    assert list(scratch.values()) == [[0, 0], [0, 0], [288, 0], [320, 4464]]
    with pytest.raises(am.TraceError, match="give one of reference, cmsis-nn-dsp"):
        am.read_graph(path, kernels="cmsis")


def test_a_plan_that_gains_nothing_is_not_written(command):
    data = chain(8, [(8, 3, 1)])
    text, planned = command(data, "--inplace", "--reorder", as_text=True)
    assert planned == data and "no offsets are written" in text
    assert not command(data)[0]["has_offsets"]

    model = models.Model()
    model.main.output(model.main.op("NEG", [model.main.input((8,))]))
    _, in_place = command(model.pack(), "--inplace")
    assert interpreter.run(in_place).head == 32
    assert interpreter.run(command(in_place)[1]).head == 64  # the earlier plan is gone


def test_the_capacity_is_for_the_whole_arena(command):
    data = chain(2, [(128, 1, 1)] * 12)
    arena = command(data)[0]["arena"]
    assert command(data, "--capacity", arena)[0]["fits"]
    report, planned = command(data, "--capacity", arena - 16, status=1)
    assert (report["fits"], report["proven"], report["arena"], planned) == (
        False,
        True,
        arena,
        None,
    )
    assert report["lower_bound"] == 1024 and f"{arena:,} bytes" in report["error"]


def test_a_capacity_that_suits_only_some_kernels_names_them(command):
    data = chain(8, [(None, 3, 1)])
    report, _ = command(data, "--capacity", 4096, status=1)
    assert "fits with --kernels reference or cmsis-nn-dsp" in report["error"]
    assert command(data, "--capacity", 4096, "--kernels", "cmsis-nn-dsp")[0]["fits"]


def test_the_report_and_the_header_give_the_arena(command, tmp_path):
    data, header = models.two_branches().pack(), tmp_path / "net.h"
    report, _ = command(data, "--inplace", "-o", header)
    assert (report["size"], report["size_unplanned"]) == (544, 800)
    assert f"NET_TENSOR_ARENA_SIZE {report['arena']}\n" in header.read_text()
    assert "NET_ARENA_SIZE 544\n" in header.read_text()
    text, _ = command(data, "--inplace", as_text=True)
    assert f"Declare {report['arena']:,} bytes" in text
    assert all(
        overhead.VERSION in each for each in (text, header.read_text(), report["arena_note"])
    )


@pytest.mark.parametrize(("name", "custom"), [("Mine", {}), ("ADD", {}), ("TILE", None)])
def test_an_operator_without_a_stock_kernel_makes_the_arena_unknown(
    command, tmp_path, name, custom
):
    model = models.two_branches()
    model.main.output(model.main.op(name, [0], custom=custom))
    report, saved = command(model.pack(), "--capacity", "1MiB", status=1)
    assert report["arena"] is report["fits"] is saved is None and not report["proven"]
    assert f"at least {report['arena_at_least']:,}" in report["error"]
    report, saved = command(model.pack(), "-o", tmp_path / "net.h")
    assert saved and report["arena"] is None and name in report["arena_note"]
    assert "TENSOR_ARENA_SIZE" not in (tmp_path / "net.h").read_text()
    assert "arena is unknown" in command(model.pack(), as_text=True)[0]
    assert "at least" in command(model.pack(), "--capacity", 900, status=1)[0]["error"]


@pytest.mark.parametrize(
    ("source", "weights"), [("FLOAT32", "int8"), ("UINT8", "uint8"), ("FLOAT32", "float16")]
)
def test_types_that_no_stock_kernel_takes_are_not_said_to_fit(command, source, weights):
    model = models.Model()
    main, scale = model.main, None if source == "FLOAT32" else 0.1
    x, matrix = main.input((1, 8), source, scale), main.weights((4, 8), weights, scale=0.1)
    if weights == "float16":
        matrix = main.op("DEQUANTIZE", [matrix], [main.tensor((4, 8))])
    result = main.tensor((1, 4), source, scale)
    main.output(main.op("FULLY_CONNECTED", [x, matrix, -1], [result], "FullyConnectedOptions"))
    with pytest.raises(RuntimeError):
        interpreter.run(model.pack())
    report, _ = command(model.pack(), "--capacity", "1MiB", status=1)
    assert report["fits"] is None and weights.upper() in report["error"]


def test_no_option_is_advised_where_the_interpreter_alone_is_too_large(command):
    data = chain(8, [(8, 3, 1)])
    for capacity, is_advised in ((256, False), (command(data)[0]["arena"] - 16, True)):
        text, _ = command(data, "--capacity", capacity, status=1, as_text=True)
        assert ("--inplace --reorder --tile may be smaller" in text) == is_advised


def test_an_order_that_needs_more_for_loading_is_not_taken(command):
    """Moved last, the widest convolution would be prepared on top of the others' data."""
    network = cnns.Network("INT8")
    x = network.input(1, 1, 1, 4)
    network.main.output(network.conv(x, 1024))
    network.main.output(network.conv(network.conv(x, 512), 4))
    report, _ = command(network.model.pack(), "--reorder")
    assert all(each["arena"] <= each["arena_unplanned"] for each in report["kernels"].values())


@pytest.mark.parametrize("kernels", [None, *KERNEL_SETS])
def test_no_order_trips_the_assertion_of_cmsis_nn_on_scratch(tmp_path, kernels):
    """A pointwise dense layer with one scale aborts if its buffer is among the first four."""
    network = cnns.Network("INT8")
    x = branch = network.input(1, 4, 4, 4)
    for _ in range(4):
        branch = network.conv(branch, 16, (3, 3))
    wide = network.image((1, 4, 4, 256))
    operands = [x, *network.parameters(x, (256, 4), 0, per_channel=False)]
    network.main.op("FULLY_CONNECTED", operands, [wide], "FullyConnectedOptions", keepNumDims=True)
    network.main.output(branch, network.conv(wide, 1))
    (path := tmp_path / "model.tflite").write_bytes(network.model.pack())
    plan = am.plan_graph(am.read_graph(path, kernels=kernels), reorder=True)
    assert list(plan.order).index(4) == (0 if kernels == "reference" else 4)


@pytest.mark.parametrize(
    "layers", [[(0, 64), (1, 64), (2, 4)], [(0, 128)] * 3 + [(at, 2) for at in (1, 2, 3)]]
)
def test_compressed_weights_may_be_decoded_into_the_arena_or_elsewhere(command, layers):
    data = operators.compressed(layers, 2)
    report, planned = command(data, "--inplace", "--reorder")
    own, ours = interpreter.run(data), interpreter.run(planned)
    assert (own.head, ours.head) == (report["size_unplanned"], report["size"])
    apart = [
        interpreter.run(each, alt_decompression_memory_size=1 << 16) for each in (data, planned)
    ]
    assert apart[1].outputs == apart[0].outputs == ours.outputs == own.outputs
    assert apart[1].head <= apart[0].head
    if len(layers) > 3:  # each branch runs to its end before the next starts
        assert apart[1].head < 2 * 512 < apart[0].head
