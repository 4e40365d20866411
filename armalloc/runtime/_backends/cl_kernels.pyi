from typing import Any, NoReturn, final

import numpy as np

from armalloc.runtime._calls import Bound

@final
class KernelOperand:
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def data(self) -> NoReturn: ...

@final
class PoolKernel: ...

@final
class KernelLaunch(Bound):
    def __new__(cls, op: Any, context: Any, sizes: Any) -> KernelLaunch: ...
