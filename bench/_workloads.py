"""Ordinary array programs, which know nothing of armalloc.

Each imports its libraries and returns the program to measure, so that imports can be left out of a
timing. A program makes its own data, and returns a number that no allocator may change.
`python -m bench._workloads NAME` runs one.
"""

import sys
from collections.abc import Callable

import numpy as np

Program = Callable[[], float]


def stencil() -> Program:
    """A reaction and diffusion on a grid: many temporaries of one size."""

    def program() -> float:
        u = np.random.default_rng(0).random((500, 500))
        for _ in range(100):
            around = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1)
            u = u + 0.1 * (around - 4 * u) + 0.01 * u * u * (1 - u)
        return float(u.mean())

    return program


def cnn() -> Program:
    """Three convolutions as matrix products, each with a pooling: sizes far apart."""

    def program() -> float:
        rng = np.random.default_rng(0)
        weights = [rng.random((9 * c, o), np.float32) for c, o in ((3, 32), (32, 32), (32, 64))]
        image = rng.random((448, 448, 3), np.float32)
        for _ in range(4):
            x = image
            for weight in weights:
                height, width, _ = x.shape
                x = np.pad(x, ((1, 1), (1, 1), (0, 0)))
                x = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (0, 1))
                x = np.maximum(x.reshape(height * width, -1) @ weight, 0)
                x = x.reshape(height // 2, 2, width // 2, 2, -1).max((1, 3))
        return float(x.mean())

    return program


def growing_table() -> Program:
    """Rows are appended again and again, so no size ever comes twice."""

    def program() -> float:
        rng, table = np.random.default_rng(0), np.zeros((0, 100))
        for _ in range(30):
            table = np.concatenate([table, rng.random((1500, 100))])
            spread = (table - table.mean(0)).std(0)
        return float(spread.sum())

    return program


def ragged_images() -> Program:
    """Photographs of many sizes are normalised, and a thumbnail of each is kept."""

    def program() -> float:
        rng, thumbnails = np.random.default_rng(0), []
        for _ in range(25):
            shape = rng.integers(200, 1200), rng.integers(200, 1600), 3
            image = rng.integers(0, 256, shape, np.uint8).astype(np.float32) / 255
            image = np.sqrt(np.abs(image - image.mean()) * 0.5 + image)
            thumbnails.append((image[::16, ::16] * 255).astype(np.uint8))
        return float(sum(each.mean() for each in thumbnails))

    return program


def ode_solver() -> Program:
    """SciPy's Runge-Kutta solver on a ring of 100,000 coupled oscillators."""
    from scipy.integrate import solve_ivp

    def slope(_: float, y: np.ndarray) -> np.ndarray:
        return (np.roll(y, -1) - np.roll(y, 2)) * np.roll(y, 1) - y + 8

    def program() -> float:
        start = np.random.default_rng(0).random(100_000)
        return float(solve_ivp(slope, (0, 3), start, t_eval=np.linspace(0, 3, 8)).y.mean())

    return program


def small_then_large() -> Program:
    """Many short records are read, summed up and dropped; then one large matrix is needed."""

    def program() -> float:
        total = 0.0
        for _ in range(3):
            records = [np.full(100 + number % 900, 0.5) for number in range(15_000)]
            total += sum(record[-1] for record in records)
            del records
            total += np.ones((3000, 3000)).trace()
        return float(total)

    return program


def fromiter() -> Program:
    """An array grows as items of unknown number arrive."""

    def program() -> float:
        row = np.arange(256.0)
        tables = (np.fromiter((row for _ in range(40_000)), (float, 256)) for _ in range(4))
        return float(sum(map(np.ndarray.trace, tables)))

    return program


def resize() -> Program:
    """A buffer grows to 200 MiB and shrinks again, a MiB at a time."""

    def program() -> float:
        buffer = np.ones(1 << 20, np.uint8)
        for mebibytes in [*range(2, 201), *range(199, 0, -1)] * 2:
            buffer.resize(mebibytes << 20, refcheck=False)
        return float(buffer.sum())

    return program


def sparse_arrays() -> Program:
    """Many histograms of 1 MiB each get a few counts, beside a table that stays nearly empty."""

    def program() -> float:
        rng, total = np.random.default_rng(0), 0.0
        table = np.zeros(1 << 27)
        for _ in range(8):
            histograms = [np.zeros(1 << 17) for _ in range(400)]
            for each in histograms:
                each[rng.integers(0, 2000, 20)] += 1
            table[0] += sum(each[:2000].sum() for each in histograms)
            del histograms, each
            total += rng.random(1 << 19).sum()
        return float(total + table[0])

    return program


def old_holes() -> Program:
    """Half of a data set's records are dropped, and then a loop works on larger temporaries."""

    def program() -> float:
        records = [np.full(12_500, 0.5) for _ in range(2000)]
        del records[::2]
        x = np.ones(1 << 15)
        for _ in range(3000):
            y = (x * x + x) * (x - 0.5)
        return float(y.sum() + sum(record[0] for record in records))

    return program


def ndimage() -> Program:
    """SciPy finds the edges in a video frame, and measures each."""
    from scipy import ndimage

    def program() -> float:
        frame = np.random.default_rng(0).random((1080, 1920), np.float32)
        for _ in range(3):
            smooth = ndimage.gaussian_filter(frame, 1)
            edges = np.hypot(ndimage.sobel(smooth, 0), ndimage.sobel(smooth, 1))
            labels, _ = ndimage.label(edges > 1.8 * edges.mean())
            weights = np.bincount(labels.ravel(), edges.ravel())
        return float(weights[1:].max())

    return program


def skimage() -> Program:
    """scikit-image denoises a picture, and rates the result."""
    from skimage.color import rgb2lab
    from skimage.metrics import structural_similarity
    from skimage.restoration import denoise_tv_chambolle

    def program() -> float:
        picture = np.random.default_rng(0).random((540, 960, 3))
        for _ in range(2):
            light = rgb2lab(picture)[..., 0] / 100
            clean = denoise_tv_chambolle(light, max_num_iter=8)
            rating = structural_similarity(light, clean, data_range=1)
        return float(rating)

    return program


def pandas() -> Program:
    """A million sales are filtered, joined, grouped and sorted."""
    import pandas as pd

    def program() -> float:
        rng, rows = np.random.default_rng(0), 1_000_000
        shops = pd.DataFrame({"shop": np.arange(1000), "tax": rng.random(1000)})
        sales = pd.DataFrame({"shop": rng.integers(0, 1000, rows), "price": rng.random(rows)})
        for floor in (0.1, 0.5, 0.3):
            joined = sales[sales.price > floor].merge(shops, on="shop")
            joined["gross"] = joined.price * (1 + joined.tax)
            best = joined.groupby("shop").gross.agg(["mean", "std"]).sort_values("mean")
        return float(best["mean"].iloc[-1])

    return program


def dask() -> Program:
    """Dask's threads work through an array in chunks, and free each other's."""
    import dask.array as da

    def program() -> float:
        x = da.random.default_rng(0).random((6000, 4000), chunks=(1000, 1000))
        spread = (da.sqrt(x * x + 1) - x).std(axis=0).mean()
        return float(spread.compute(scheduler="threads", num_workers=4))

    return program


WORKLOADS: dict[str, Callable[[], Program]] = {
    each.__name__: each
    for each in (
        stencil,
        cnn,
        growing_table,
        ragged_images,
        ode_solver,
        small_then_large,
        fromiter,
        resize,
        sparse_arrays,
        old_holes,
        ndimage,
        skimage,
        pandas,
        dask,
    )
}

if __name__ == "__main__":
    print(WORKLOADS[sys.argv[1]]()())
