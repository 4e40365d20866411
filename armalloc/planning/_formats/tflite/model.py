"""What planning needs of a model, as plain data. Types and operators go by the schema's names."""

import math
from dataclasses import dataclass

PLAN_METADATA = b"OfflineMemoryAllocation"
ORDER_METADATA = b"model_control_dependencies"  # refers to operators by their positions
COMPRESSION_METADATA = b"COMPRESSION_METADATA"  # of weights that the kernels decompress

# TFLite Micro gives an INT4 element a whole byte, and a resource handle is an int32.
_ITEM_BYTES = {
    name: size
    for size, names in {
        1: "BOOL INT4 INT8 UINT8",
        2: "BFLOAT16 FLOAT16 INT16 UINT16",
        4: "FLOAT32 INT32 UINT32 RESOURCE",
        8: "COMPLEX64 FLOAT64 INT64 UINT64",
        16: "COMPLEX128",
    }.items()
    for name in names.split()
}


@dataclass(eq=False, slots=True)
class Tensor:
    index: int  # among the tensors of all subgraphs
    name: str
    type: str
    shape: tuple[int, ...]
    data: memoryview  # of a constant
    is_variable: bool
    scales: int  # 0 if it is not quantised, and above 1 if each channel has its own

    @property
    def has_data(self) -> bool:
        return bool(self.data)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def item_bytes(self) -> int:
        """0 for a type of no fixed size."""
        return _ITEM_BYTES.get(self.type, 0)

    @property
    def nbytes(self) -> int:
        return self.elements * self.item_bytes


@dataclass(slots=True)
class Operator:
    name: str  # of the builtin, or the custom code; "" for a builtin that is newer than the schema
    is_custom: bool
    inputs: dict[int, Tensor]  # by position; an optional one that is left out is missing
    outputs: list[Tensor]
    options: dict[str, int]  # only those that planning needs
    variable: bytes = b""  # the name of the resource, for VAR_HANDLE
    container: bytes = b""  # and its namespace
    has_open_shape: bool = False  # whether the file leaves an extent of its result to the kernel


@dataclass(slots=True)
class Subgraph:
    tensors: list[Tensor]
    inputs: list[Tensor]
    outputs: list[Tensor]
    operators: list[Operator]


@dataclass(slots=True)
class Model:
    data: bytes
    subgraphs: list[Subgraph]
    metadata: list[bytes]  # the names of its entries
    plan_lengths: list[int]  # the tensors that each offline plan in it is for
    has_appended_weights: bool
    unreadable: str | None  # a part that TFLite Micro would not read, and no saving mends
