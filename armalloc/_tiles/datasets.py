"""Reads and writes parts of the arrays that users pass: in memory, mapped, or in chunked files."""

import itertools
import math
import mmap
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from armalloc._tiles.geometry import Index
from armalloc._tiles.seams import Array
from armalloc.errors import TraceError
from armalloc.memory._proc_maps import memory_map_at
from armalloc.numpy import Pool

# Under a limit, files are read and written in blocks of about this size, or of one chunk.
BLOCK = 1 << 20
# A fault in a mapped file can map all of the aligned range of this size around it.
FAULT_AROUND = 2 << 20
# A library holds about so many copies of a chunk while it decodes or encodes it.
CHUNK_COPIES = 4
MADV_PAGEOUT = 21  # Linux's; Python has no name for it


def require_plain(array: object, what: str) -> None:
    """Refuse a subclass of ndarray whose meaning would be lost in a plain copy."""
    if not isinstance(array, np.ndarray) or type(array) in (np.ndarray, np.memmap):
        return  # before np.ma is named, since importing that takes more than a MiB
    if isinstance(array, np.ma.MaskedArray):
        raise TraceError(
            f"{what} is a masked array, whose mask tiles would lose. Use its data and "
            "np.ma.getmaskarray of it as two plain arrays, or fill it with NaN"
        )
    raise TraceError(
        f"{what} is a {type(array).__name__}, but tiles are plain NumPy arrays; convert it "
        "with np.asarray"
    )


class Dataset:
    """An array in memory. The other kinds of dataset extend it."""

    buffer_bytes = 0  # what one read or write takes, beside the tile
    slack_bytes = 0  # what the system may keep resident meanwhile
    cache_bytes = 0  # what its library keeps, for all threads

    def __init__(self, array: Any, what: str) -> None:
        self.given, self.what = array, what
        self.array: Any = np.asarray(array) if isinstance(array, np.ndarray) else array
        self.shape: tuple[int, ...] = tuple(map(int, array.shape))
        self.dtype: np.dtype[Any] = array.dtype
        self.chunks = (1,) * len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def _read_only(self) -> Array:
        """Unlike an ordinary view, this refuses to be made writable again."""
        return as_strided(self.array, writeable=False)

    def view(self, index: Index) -> Array | None:
        """A read-only view of a part, unless a copy would be faster to work on."""
        if self.dtype.hasobject:
            return None
        view = self._read_only[index]
        return view if view.flags.c_contiguous or view.flags.f_contiguous else None

    def read(self, index: Index, pool: Pool | None) -> Array:
        """A copy of a part, in `pool`. What the reading itself takes stays out of the pool."""
        with pool or nullcontext():
            part = self._new_part(index)
        self.read_into(index, part)
        return part

    def _new_part(self, index: Index) -> Array:
        part: Array = np.empty_like(self.array[index])
        return part

    def read_into(self, index: Index, part: Array) -> None:
        part[...] = self.array[index]

    def write(self, index: Index, part: Array) -> None:
        self.array[index] = part

    def overlaps(self, other: "Dataset") -> bool:
        if not isinstance(other.array, np.ndarray):
            return other.overlaps(self)
        try:
            return bool(np.shares_memory(self.array, other.array, max_work=100_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def _blocks(self, index: Index, block: Sequence[int]) -> Iterator[tuple[Index, Index]]:
        """Split `index` at multiples of `block`. Yield each piece, and its place in the part."""
        pieces = []
        for (start, stop), size in zip(self._bounds(index), block, strict=True):
            edges = [start, *range(start - start % size + size, stop, size), stop]
            pairs = itertools.pairwise(edges)
            pieces.append([(slice(a, b), slice(a - start, b - start)) for a, b in pairs])
        for piece in itertools.product(*pieces):
            yield tuple(whole for whole, _ in piece), tuple(part for _, part in piece)

    def _bounds(self, index: Index) -> list[tuple[int, int]]:
        padded = itertools.zip_longest(index, self.shape, fillvalue=slice(None))
        return [each.indices(length)[:2] for each, length in padded]  # type: ignore[arg-type]


class MappedDataset(Dataset):
    """An array in a mapped file. Under a limit, its pages are unmapped as soon as they are used.

    They stay in the system's file cache, written or not, so nothing is lost.
    """

    def __init__(self, array: Array, what: str, mapping: mmap.mmap, limited: bool) -> None:
        super().__init__(array, what)
        self._mapping, self._limited = mapping, limited
        self._address = byte_bounds(np.frombuffer(mapping, np.uint8))[0]
        if (found := memory_map_at(self._address)) is None:
            raise TraceError("the array's file is no longer mapped")
        self._file = found.device, found.inode
        self._offset = found.offset + self._address - found.start
        # Discarding a private mapping's pages would undo the changes made to them.
        self._advice = mmap.MADV_DONTNEED if found.is_shared else MADV_PAGEOUT
        self._block = [
            max(BLOCK // abs(stride), 1) if stride else max(length, 1)
            for stride, length in zip(array.strides, self.shape, strict=True)
        ]
        self.slack_bytes = 2 * FAULT_AROUND

    def view(self, index: Index) -> Array | None:
        return None if self._limited else super().view(index)

    def read_into(self, index: Index, part: Array) -> None:
        for piece, place in self._pieces(index):
            part[place] = piece

    def write(self, index: Index, part: Array) -> None:
        for piece, place in self._pieces(index):
            piece[...] = part[place]

    def _pieces(self, index: Index) -> Iterator[tuple[Array, Index]]:
        if not self._limited:
            yield self.array[index], (slice(None),)
            return
        for where, place in self._blocks(index, self._block):
            piece = self.array[where]
            yield piece, place
            low, high = byte_bounds(piece)
            # The file's own offsets align large pages, and addresses align the small ones.
            start = max(low - self._address - FAULT_AROUND, 0) // mmap.PAGESIZE * mmap.PAGESIZE
            with suppress(OSError):  # the user has locked the pages
                self._mapping.madvise(
                    self._advice, start, high - self._address + FAULT_AROUND - start
                )

    def overlaps(self, other: Dataset) -> bool:
        if not isinstance(other, MappedDataset) or other._mapping is self._mapping:
            return super().overlaps(other)
        (low, high), (other_low, other_high) = self._file_range(), other._file_range()
        return self._file == other._file and low < other_high and other_low < high

    def _file_range(self) -> tuple[int, int]:
        low, high = byte_bounds(self.array)
        return low - self._address + self._offset, high - self._address + self._offset


class SliceableDataset(Dataset):
    """Anything else with a shape, a dtype and slicing, such as an array of Zarr or HDF5."""

    def __init__(self, array: Any, what: str, lock: threading.Lock, limited: bool) -> None:
        super().__init__(array, what)
        library = type(array).__module__.partition(".")[0]
        self._is_zarr, self._is_hdf5 = library == "zarr", library == "h5py" and hasattr(array, "id")
        self._lock = lock
        if not isinstance(self.dtype, np.dtype):
            self.dtype = self._get((slice(0, 1),) * len(self.shape)).dtype
        chunks = getattr(array, "shards", None) or getattr(array, "chunks", None)
        if isinstance(chunks, tuple) and all(isinstance(size, int) for size in chunks):
            self.chunks = chunks if len(chunks) == len(self.shape) else self.chunks
        block = list(self.chunks)
        for axis in reversed(range(len(block))):
            fit = max(BLOCK // (math.prod(block) * max(self.dtype.itemsize, 1)), 1)
            block[axis] *= min(fit, max(-(-self.shape[axis] // block[axis]), 1))
        self._block = block if limited else [max(length, 1) for length in self.shape]
        self.buffer_bytes = CHUNK_COPIES * math.prod(self.chunks) * self.dtype.itemsize
        self.slack_bytes = CHUNK_COPIES * BLOCK
        if self._is_hdf5 and chunks:
            self.cache_bytes = min(array.id.get_access_plist().get_chunk_cache()[1], self.nbytes)

    def view(self, index: Index) -> None:
        return None

    def _new_part(self, index: Index) -> Array:
        return np.empty([stop - start for start, stop in self._bounds(index)], self.dtype)

    def read_into(self, index: Index, part: Array) -> None:
        for where, place in self._blocks(index, self._block):
            piece, wanted = self._get(where), part[place]
            if piece.shape != wanted.shape:
                raise TraceError(
                    f"{self.what} is a {type(self.array).__name__}, whose slices do not convert "
                    "to NumPy arrays of their shape"
                )
            wanted[...] = piece

    def _get(self, where: Index) -> Array:
        with self._guard(self._is_zarr):
            piece = self.array[where]
            require_plain(piece, f"a slice of {self.what}")
            return np.asarray(piece)

    def write(self, index: Index, part: Array) -> None:
        for where, place in self._blocks(index, self._block):
            # Zarr rewrites a whole chunk to change a part of it, which would undo another thread's.
            whole_chunks = all(
                each.start % size == 0 and (each.stop % size == 0 or each.stop == length)
                for each, size, length in zip(where, self.chunks, self.shape, strict=True)
            )
            piece = part[place].astype(self.dtype)  # a copy, which the library may keep
            with self._guard(self._is_zarr and whole_chunks):
                self.array[where] = piece

    def _guard(self, thread_safe: bool) -> AbstractContextManager[object]:
        return nullcontext() if thread_safe else self._lock

    def overlaps(self, other: Dataset) -> bool:
        if isinstance(other, SliceableDataset) and self._identity() == other._identity():
            return True
        if not math.prod(self.shape):
            return False
        # A wrapper, such as xarray's, gives views of the array inside it.
        corners = ((slice(0, 1),) * len(self.shape), (slice(-1, None),) * len(self.shape))
        return (
            isinstance(other.array, np.ndarray)
            and hasattr(self.array, "__getitem__")
            and any(np.may_share_memory(self._get(each), other.array) for each in corners)
        )

    def _identity(self) -> object:
        """Equal for two objects that open the same stored array."""
        if self._is_zarr:
            root = getattr(self.array.store, "root", None) or getattr(self.array.store, "path", "")
            if root:
                return os.path.realpath(os.path.join(root, self.array.path))
            return str(self.array.store), self.array.path
        if self._is_hdf5:
            return self.array.id
        return id(self.array)


def dataset_of(array: Any, what: str, lock: threading.Lock, limited: bool) -> Dataset:
    """Libraries that are not known to be thread-safe are called with `lock` held."""
    require_plain(array, what)
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "dtype"):
            raise TraceError(
                f"{what} is a {type(array).__name__}, which has no dtype; use np.asarray"
            )
        return SliceableDataset(array, what, lock, limited)
    owner: Any = array
    while not isinstance(owner, mmap.mmap | None):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    if owner is None or not array.size:
        return Dataset(array, what)
    return MappedDataset(array, what, owner, limited)
