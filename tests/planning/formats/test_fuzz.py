"""A damaged file gives a trace or a TraceError. ARMALLOC_FUZZ_CASES=20000 looks harder."""

import os
import random

import pytest
from google.protobuf.message import Message

from armalloc import TraceError
from tests.planning.formats import models

CASES = int(os.environ.get("ARMALLOC_FUZZ_CASES", "200"))
CSV = b"""title
id,start,end,size,alignment,hint,gaps,offset
'=a%2C,0,3,4096,8,-1,1-2@0:4,0
"b",3,9,"1,234,567",1,7,,
total,0,9,16.0,2,0,,64
"""
PIECES = [*(bytes([byte]) for byte in b",;\t\"'\r\n -+.eE%@\0\xff09"), b"9" * 19, b"E+999", b"%ED"]
NUMBERS = [0, 1, -1, 2, 3, -7, 9, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]
OPERATORS = ["If", "Loop", "Scan", "Conv", "Split", "Range", "Einsum", "MaxPool", "Resize", "Pad"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def damage_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        piece = rng.choice([b"", rng.choice(PIECES), rng.randbytes(1)])
        data[at : at + rng.randint(0, 1)] = piece
    return bytes(data)


def fields(message):
    for field, value in message.ListFields():
        yield message, field.name, value
        for child in value if hasattr(value, "append") else [value]:
            if isinstance(child, Message):
                yield from fields(child)


def damage_structure(model, rng):
    """Most damaged bytes do not parse, whereas a damaged field reaches shape inference."""
    for _ in range(rng.randint(1, 3)):
        everything = list(fields(model))
        names = [value for _, _, value in everything if isinstance(value, str)]
        owner, name, value = rng.choice(everything)
        repeated = hasattr(value, "append")
        sample = value[0] if repeated else value
        choices = {int: NUMBERS, str: names + OPERATORS}.get(type(sample))
        if repeated and choices and rng.random() < 0.8:
            value[rng.randrange(len(value))] = rng.choice(choices)
        elif repeated:
            del value[rng.randrange(len(value))]
        elif choices and name not in ("type", "elem_type", "data_type"):
            setattr(owner, name, rng.choice(choices))
        else:
            owner.ClearField(name)
    return model


def outcomes(read, files):
    """Which of the two outcomes occurred. Any other exception fails the test."""
    seen = set()
    for file in files:
        try:
            read(file)
            seen.add("read")
        except TraceError:
            seen.add("refused")
    return seen


def test_damaged_csv(read_csv):
    files = (damage_bytes(CSV, random.Random(seed)) for seed in range(10 * CASES))
    assert outcomes(read_csv, files) == {"read", "refused"}


@pytest.mark.parametrize("name", ["TRANSFORMER", "CONTROL_FLOW", "FUNCTIONS", "SEQUENCES"])
def test_damaged_models(read_onnx, name):
    def damaged(seed):
        model, rng = models.model(getattr(models, name)), random.Random(seed)
        if seed % 4:
            return damage_structure(model, rng)
        return damage_bytes(model.SerializeToString(), rng)

    files = map(damaged, range(CASES // 4))
    assert outcomes(lambda file: read_onnx(file, batch=2, seq=3), files) == {"read", "refused"}
