from typing import Any

from typing_extensions import disjoint_base

@disjoint_base
class View:
    array: Any
    buffer: Any
    cl_array: Any
    queue: Any
