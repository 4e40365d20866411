from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, final

from numpy.typing import NDArray

from armalloc._tensor_info import TensorInfo
from armalloc.runtime._execution.carriers import Carrier
from armalloc.runtime._execution.ports import Port, Shapes

@final
class Argument:
    def __new__(cls, port: Port, memory: object, is_temporary: bool = False) -> Argument: ...
    @property
    def port(self) -> Port: ...
    @property
    def array(self) -> NDArray[Any] | None: ...
    @property
    def carrier(self) -> Carrier | None: ...
    @property
    def is_temporary(self) -> bool: ...
    @property
    def overlaps(self) -> bool: ...
    @property
    def low(self) -> int: ...
    @property
    def key(self) -> Hashable: ...

@final
class Request:
    @property
    def state(self) -> Any: ...
    @property
    def results(self) -> dict[str, Any]: ...

@final
class RequestReader:
    def __new__(
        cls,
        largest: Shapes,
        parameters: list[str],
        resizable: list[Port],
        recent: dict[bytes, Shapes],
        new_shapes: Callable[[bytes], Shapes],
        new_outputs: tuple[Callable[[TensorInfo], object] | None, ...],
    ) -> RequestReader: ...
    def read(
        self, inputs: Mapping[str, object], outputs: Mapping[str, object] | None, state: object, /
    ) -> Request: ...

def named_ports(ports: dict[str, Port], names: Iterable[str], kind: str) -> list[Port]: ...
def checked_names(
    ports: dict[str, Port], given: Mapping[str, object], kind: str
) -> dict[str, object]: ...
def fitted(port: Port, memory: object) -> Port: ...
