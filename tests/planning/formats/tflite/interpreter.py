"""TFLite Micro's real interpreter, as the judge of a plan."""

import os
import re
import tempfile
from typing import NamedTuple

import numpy as np
from tflite_micro.python.tflite_micro.runtime import Interpreter
from tflite_micro.tensorflow.lite.micro.python.schema_py_generated import Model


class Outcome(NamedTuple):
    head: int  # bytes of the arena that tensors and scratch take
    outputs: list[bytes]


def run(data, runs=4, **options):
    """Run a model on seeded inputs. Several runs bring out the state that it keeps."""
    interpreter = Interpreter.from_bytes(data, arena_size=4 << 20, **options)
    main, rng = Model.GetRootAs(data).Subgraphs(0), np.random.default_rng(0)
    outputs = []
    for _ in range(runs):
        for index in range(main.InputsLength()):
            details = interpreter.get_input_details(index)
            interpreter.set_input(_random(rng, details["shape"], np.dtype(details["dtype"])), index)
        interpreter.invoke()
        outputs += [interpreter.get_output(at).tobytes() for at in range(main.OutputsLength())]
    return Outcome(_head(interpreter), outputs)


def _random(rng, shape, dtype):
    if dtype.kind == "f":
        return rng.uniform(0.25, 4, shape).astype(dtype)
    return rng.integers(*((0, 2) if dtype.kind == "b" else (-100, 100)), shape).astype(dtype)


def _head(interpreter):
    """It is only printed, by native code."""
    with tempfile.TemporaryFile() as log:
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            interpreter.print_allocations()
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        return int(re.search(rb"head (\d+) bytes", log.read())[1])
