"""Tiled models in the real interpreter."""

import math
import random

import pytest

from armalloc.cli import main
from armalloc.planning._formats.tflite.reader import parse
from armalloc.planning._formats.tflite.strips import rows
from armalloc.planning._formats.tflite.strips.rewrite import with_strips
from armalloc.planning._formats.tflite.strips.search import Stage
from tests.planning.formats.tflite import cnns, interpreter, models, operators


def names(data):
    return {each.name for each in parse(data).subgraphs[0].operators}


@pytest.mark.parametrize("seed", range(20))
def test_random_networks_give_the_same_bits_in_less_memory(command, seed):
    data = cnns.random_cnn(seed).pack()
    options = ["--inplace", "--reorder"] if seed % 2 else ["--kernels", "reference"]
    report, tiled = command(data, "--tile", *options)
    own, ours = interpreter.run(data, runs=1), interpreter.run(tiled, runs=1)
    assert ours.outputs == own.outputs
    assert (own.head, ours.head) == (report["size_unplanned"], report["size"])
    assert all(each["arena"] <= each["arena_unplanned"] for each in report["kernels"].values())
    if report["tiles"]:
        assert report["arena"] < command(data, *options)[0]["arena"]
    assert sorted(names(tiled) - names(data)) == (report["tiles"] or {}).get("new_operators", [])


@pytest.mark.parametrize("seed", range(60))
def test_any_layers_can_run_in_any_strips(seed):
    """Whether or not that gains, so that every rule meets every window."""
    rng, network = random.Random(seed), cnns.Network(("INT8", "FLOAT32", "INT16")[seed % 3], seed)
    x = network.input(1 + (seed % 7 == 0), rng.randint(56, 70), 7, 2)
    for _ in range(2):
        x = network.block(x)
    network.main.output(x)
    data = network.model.pack()
    model, expected = parse(data), interpreter.run(data, runs=1).outputs
    layers = []
    for operator in reversed(model.subgraphs[0].operators):
        if layers and layers[0].operator.name == "MUL":  # its gate needs the whole image
            break
        layers.insert(0, rows.layer_of(operator))
    stop = len(model.subgraphs[0].operators)
    count = rng.randint(2, max(min(layers[-1].result.shape[1] // 3, 13), 2))
    for padded_stride in (0, math.inf):
        tiled = with_strips(model, [Stage(stop - len(layers), stop, count, padded_stride)])
        assert interpreter.run(tiled, runs=1).outputs == expected


@pytest.mark.parametrize("padded_stride", [0, math.inf])
def test_conversions_broadcasts_and_other_pads_can_run_in_strips(padded_stride):
    network = cnns.Network("INT8")
    graph, shape = network.main, (1, 31, 5, 4)
    row = network.input(1, 1, 5, 4)
    x = graph.op("QUANTIZE", [graph.input(shape)], [network.image(shape)])
    x = graph.op("MUL", [x, x], [network.image(shape)], "MulOptions")
    x = graph.op("SUB", [row, x], [network.image(shape)], "SubOptions")
    x = graph.op("PRELU", [x, graph.weights((1, 1, 4), "int8")], [network.image(shape)])
    x = network.add(x, network.conv(x, 1, (4, 2), (1, 1), (2, 1)))
    wide = network.resized(x, (1, 31, 10, 4))
    x = graph.op(
        "CONCATENATION", [x, graph.op("RELU", [x])], [wide], "ConcatenationOptions", axis=2
    )
    x = graph.op("DEQUANTIZE", [x], [graph.tensor((1, 31, 10, 4))])
    amounts = graph.constant([(0, 0), (3, 1), (0, 0), (0, 2)])
    x = graph.op("PADV2", [x, amounts, graph.weights((1,))], [graph.tensor((1, 35, 10, 6))])
    graph.output(graph.op("HARD_SWISH", [x]))
    data = network.model.pack()
    layers = parse(data).subgraphs[0].operators
    assert all(map(rows.layer_of, layers))
    tiled = with_strips(parse(data), [Stage(0, len(layers), 6, padded_stride)])
    assert interpreter.run(tiled).outputs == interpreter.run(data).outputs


def mobile_network(type="INT8"):
    network = cnns.Network(type)
    x = network.conv(network.input(1, 64, 64, 3), 8, (3, 3), (2, 2))
    for width, stride in ((8, 1), (12, 2)):
        wide = network.depthwise(network.conv(x, 48), 1, (3, 3), (stride, stride))
        narrow = network.conv(wide, width)
        x = network.add(x, narrow) if stride == 1 else narrow
    network.main.output(x)
    return network.model


@pytest.mark.parametrize("type", ["INT8", "FLOAT32"])
def test_a_capacity_is_met_with_fewer_multiplies(command, type):
    data, options = mobile_network(type).pack(), ["--tile", "--kernels", "cmsis-nn-dsp"]
    least, _ = command(data, *options)
    assert least["arena"] < least["arena_unplanned"] / 2
    assert least["tiles"]["multiplies"] == 32 * 32 * (216 + 3 * 384 + 432) + 256 * (432 + 576)
    extra = [least["tiles"]["extra_multiplies"]]
    for share in (1, 1.3, 1.8):
        capacity = int(least["arena"] * share)
        report, tiled = command(data, *options, "--capacity", capacity)
        assert report["arena"] <= capacity
        extra.append(report["tiles"]["extra_multiplies"])
    assert extra == sorted(extra, reverse=True) and extra[-1] < extra[0] / 2
    assert interpreter.run(tiled, runs=1).outputs == interpreter.run(data, runs=1).outputs
    assert not command(data, *options, "--capacity", least["arena_unplanned"])[0]["tiles"]
    refusal, saved = command(data, *options, "--capacity", least["arena"] // 2, status=1)
    assert not refusal["proven"] and saved is None


def test_the_report_says_what_the_strips_cost(command):
    text, _ = command(mobile_network().pack(), "--tile", as_text=True)
    assert "extra multiplies: " in text and "AddConcatenation()" in text and "AddSlice()" in text
    text, _ = command(models.two_branches().pack(), "--tile", as_text=True)
    assert "--tile had no effect: no strips lower the whole arena" in text


def test_no_arena_is_given_for_a_tiled_model_without_a_word_on_saving_it(command, tmp_path, capsys):
    text, _ = command(mobile_network().pack(), "--tile", as_text=True)
    assert "save it with" not in text and "No plan found" not in text
    arguments = ["plan", str(tmp_path / "model.tflite"), "--tile"]
    assert main(arguments) == 0 and "save it with -o" in capsys.readouterr().out
    assert main([*arguments, "-o", str(tmp_path / "net.h")]) == 2
    assert "not saved" in capsys.readouterr().err and not (tmp_path / "net.h").exists()


def test_all_else_in_a_tiled_model_is_kept(command):
    model = mobile_network()
    model.add_metadata("licence", b"its text")
    start = models.Subgraph(model)
    start.op("ASSIGN_VARIABLE", [start.handle("a"), start.weights((1, 4))], [])
    model.main.op("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=start.index)
    model.main.output(
        model.main.op("READ_VARIABLE", [model.main.handle("a")], [model.main.tensor((1, 4))])
    )
    data = model.pack()
    report, tiled = command(data, "--tile")
    assert report["tiles"] and b"licence" in parse(tiled).metadata
    for ends in ("inputs", "outputs"):
        old, new = (getattr(parse(each).subgraphs[0], ends) for each in (data, tiled))
        assert [(t.index, t.name) for t in new] == [(t.index, t.name) for t in old]
    assert interpreter.run(tiled, runs=1).outputs == interpreter.run(data, runs=1).outputs


def test_what_cannot_be_tiled_is_refused(command):
    ordered, long = mobile_network(), models.Model()
    ordered.add_metadata("model_control_dependencies")
    x = long.main.input((1,))
    for _ in range(1001):
        x = long.main.op("NEG", [x])
    for data, options, reason in (
        (ordered.pack(), [], "fix its operators' positions"),
        (operators.named_model("compressed"), [], "compressed weights"),
        (long.pack(), [], "at most 1,000 operators"),
        (ordered.pack(), ["--blobs"], "is for offset plans"),
    ):
        text, saved = command(data, "--tile", *options, status=2, as_text=True)
        assert reason in text and saved is None
