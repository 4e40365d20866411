import numpy as np
from numpy.typing import NDArray

def first_collision(
    lower: NDArray[np.int64],
    upper: NDArray[np.int64],
    start: NDArray[np.int64],
    end: NDArray[np.int64],
    births: NDArray[np.intp],
    deaths: NDArray[np.intp],
) -> tuple[int, int] | None: ...
