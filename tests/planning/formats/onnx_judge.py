"""What ONNX Runtime really writes, which is what a size is judged by."""

import onnx
import pytest

runtime = pytest.importorskip("onnxruntime")
runtime.set_default_logger_severity(4)
_errors = runtime.capi.onnxruntime_pybind11_state
REFUSALS = _errors.NotImplemented, _errors.Fail, _errors.InvalidGraph, _errors.InvalidArgument


def session(model, level="DISABLE_ALL", save_as=None):
    options = runtime.SessionOptions()
    options.graph_optimization_level = getattr(runtime.GraphOptimizationLevel, f"ORT_{level}")
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.optimized_model_filepath = str(save_as or "")
    return runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def written(model, feeds):
    """Each node's results. The runtime is told no shape, so its kernels decide, not inference."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    graph = bare.graph
    del graph.value_info[:], graph.output[:]
    for value in graph.input:
        value.type.tensor_type.ClearField("shape")
    names = [name for node in graph.node for name in node.output if name]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, session(bare).run(names, feeds), strict=True))


def nbytes(result):
    return sum(map(nbytes, result)) if isinstance(result, list) else result.nbytes
