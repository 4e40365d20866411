"""When a declared shape is believed, and what becomes of the dimensions that a user gives."""

import contextlib

import numpy as np
import onnx
import pytest

from armalloc import TraceError
from tests.planning.formats.models import model, sizes

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("node", ["Relu(x)", "Concat<axis = 0>(x)"])
def test_declared_shapes_serve_where_inference_has_none(read_onnx, node):
    custom = f"g (float[4] x) => (float[n] y) <float[%d] r> {{ r = {node}  y = local.Mine(r) }}"
    assert sizes(read_onnx(model(custom % 4), n=7))["y"] == 28
    with pytest.raises(TraceError, match=r"no shape inference for the local\.Mine.*give 'n'"):
        read_onnx(model(custom % 4))
    for stale in (2, 8):
        with pytest.raises(TraceError, match="out of date"):
            read_onnx(model(custom % stale), n=7)
    assert sizes(read_onnx(model("g (float[4] x) => (float[1] y) { y = Relu(x) }")))["y"] == 16


def test_a_declaration_that_proves_wrong_afterwards_is_refused(read_onnx):
    text = "g (float[8] x) => (float[4] a, float[4] b) { a = local.Mine(x)  b = Relu(x) }"
    with pytest.raises(TraceError, match=r"out of date: one says \[4\] where the model gives \[8"):
        read_onnx(model(text))


def test_axes_that_share_a_name_can_be_sized_one_by_one(read_onnx):
    text = "g (float[n, n] a, float[n, n] b) => (float[n, n] y) { y = %s(a, b) }"
    joined = model(text % "Concat<axis = 1>")
    with pytest.raises(TraceError, match=r"given as INPUT\[AXIS\]"):
        read_onnx(joined)
    assert sizes(read_onnx(joined, **{"n": 2, "a[1]": 100})) == {"a": 800, "b": 16, "y": 816}
    # The name no longer says how large the declared result is.
    with pytest.raises(TraceError, match="declare its largest shape"):
        read_onnx(model(text % "local.Mine"), **{"n": 2, "a[1]": 100})


def test_a_node_that_inference_rejects_is_read_if_its_shape_is_declared(read_onnx):
    # ONNX Runtime runs a one-sided transform of complex numbers, which the standard forbids.
    text = "g (float[1, 8, 2] x) => (float[1, %s, 2] y) { y = DFT<onesided = 1>(x) }"
    onnx = pytest.importorskip("onnx")
    with contextlib.suppress(onnx.shape_inference.InferenceError):
        onnx.shape_inference.infer_shapes(model(text % 5), strict_mode=True)
        pytest.skip("this onnx's inference accepts it")
    with pytest.warns(UserWarning, match="DFT node 'y' seems invalid.*declared shape is taken"):
        assert sizes(read_onnx(model(text % 5)))["y"] == 40
    with pytest.raises(TraceError, match="DFT node 'y' is invalid"):
        read_onnx(model(text % "?"))


@pytest.mark.parametrize("node", ["Add(x, five)", "MatMul(x, five)", "Reshape(x, shape)"])
def test_no_declaration_makes_good_what_no_runtime_runs(read_onnx, node):
    text = f"""g (float[n] x, float[5] five) => (float[5] y) <int64[1] shape = {{5}}>
        {{ y = {node} }}"""
    with pytest.raises(TraceError, match="node 'y' is invalid for inputs of shapes"):
        read_onnx(model(text), n=4)


def test_shapes_that_inference_declared_too_large_are_still_of_use(read_onnx):
    graph = model("""g (float[1, 1, 5] x) => (float[1, 1, 4] y)
        <float[1, 1, 4] p, float[1, 1, 4] r> {
        p = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = 1>(x)
        r = Relu(p)
        y = local.Mine(r) }""")
    assert sizes(read_onnx(graph)) == {"x": 20, "p": 12, "r": 12, "y": 16}


def test_shapes_that_inference_declared_too_small_are_not(read_onnx):
    graph = model("""g (float[100] x) => (float[69] y) <float[1] s = {0.7}, float[69] r> {
        r = Resize(x, , s)  y = local.Mine(r) }""")
    with pytest.raises(TraceError, match="out of date"):
        read_onnx(graph)


def test_an_input_with_a_default_is_planned_once_it_is_given_a_dimension(read_onnx):
    graph = model("g (float[1] x, float[n, m] s) => (float[n, m] y) { a = Relu(s)  y = Add(a, x) }")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 3), "f"), "s"))
    assert sizes(read_onnx(graph, n=5)) == {"x": 4, "s": 60, "a": 60, "y": 60}
    with pytest.warns(UserWarning, match="'s' is taken for a constant.*give 'm'"):
        assert sizes(read_onnx(graph)) == {"x": 4, "y": 12}
    graph.ir_version = 3  # in which it is a weight like any other
    with pytest.warns(UserWarning, match="no size depends on the dimension 'n'"):
        assert sizes(read_onnx(graph, n=5)) == {"x": 4, "y": 12}


def test_a_dimension_without_effect_is_reported(read_onnx):
    graph = model("g (float[n] x) => (float[out] y) { y = Relu(x) }")
    with pytest.warns(UserWarning, match="no size depends on the dimension 'out'"):
        assert sizes(read_onnx(graph, n=2, out=9)) == {"x": 8, "y": 8}
