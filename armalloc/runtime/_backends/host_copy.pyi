from typing import Any

from numpy.typing import NDArray

def copy_array(target: NDArray[Any], source: NDArray[Any], callers: int = 1) -> None: ...
