"""One formula in a process of its own. Each contender has a thread for each core."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import armalloc as am
from bench._local_functions import haze
from bench._tiles_process import new_input, resident
from bench.harness import in_turns, timer

CORES = len(os.sched_getaffinity(0))
SIGMA, RADIUS = 1.5, 5  # of SSIM's window


def contrast(a, b):
    d = (a - b) / (a + b + 1e-6)
    return np.where(d > 0, np.sqrt(abs(d)), 0)


def polynomial(a, b):
    return ((0.25 * a + 0.75) * a - 1.5) * a - 2 * b


# numexpr would compute in doubles for a literal float or for `maximum`, so it is spared both.
RATIO, D = "((b - a) / (b + a + k0))", "((a - b) / (a + b + k0))"
DEPTH = f"(k1 + k2 * b - k3 * abs({RATIO}))"
CLEAR = f"(k5 - k6 * {DEPTH} * {DEPTH})"
EXPRESSIONS = {
    "haze": (
        haze,
        f"(a - k4) / where({CLEAR} > k7, {CLEAR}, k7) + sqrt(b) * k4",
        (0.01, 0.12, 0.96, 0.78, 0.8, 1, 0.6, 0.1),
    ),
    "contrast": (contrast, f"where({D} > k1, sqrt(abs({D})), k1)", (1e-6, 0)),
    "polynomial": (polynomial, "((k0 * a + k1) * a - k2) * a - k3 * b", (0.25, 0.75, 1.5, 2)),
}


def ssim(mean: Callable[[Any], Any], a: Any, b: Any) -> Any:
    """The same lines serve armalloc's values and pyvips's images."""
    mean_a, mean_b = mean(a), mean(b)
    product, squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    covariance = mean(a * b) - product
    variances = mean(a * a) + mean(b * b) - squares
    c1, c2 = 0.01**2, 0.03**2
    return (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))


def as_network(formula: Callable[..., Any], a: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
    """`formula` gets the network and two values."""
    net = am.Network()
    values = [net.add_input(name, am.TensorInfo(a.shape, a.dtype)) for name in "ab"]
    net.add_output("y", formula(net, *values))
    loaded = am.Runtime().load(net, num_pools=CORES, reorder=True)
    return lambda: loaded.run({"a": a, "b": b})["y"]


def ssim_network(a: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
    from scipy import ndimage

    def blur(x: np.ndarray, out: np.ndarray) -> None:
        ndimage.gaussian_filter(x, SIGMA, output=out, radius=RADIUS, mode="nearest")

    def formula(net: am.Network, a: Any, b: Any) -> Any:
        return ssim(lambda x: net.add_layer(blur, [x], halo=(RADIUS, RADIUS)), a, b)

    return as_network(formula, a, b)


def ssim_pyvips(a: np.ndarray, b: np.ndarray) -> Callable[[], Any]:
    import pyvips

    pyvips.cache_set_max(0)  # or a second call would find its result there
    weights = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / SIGMA) ** 2)
    mask = pyvips.Image.new_from_list([(weights / weights.sum()).tolist()])

    def run() -> np.ndarray:
        images = (pyvips.Image.new_from_memory(x.data, *x.shape[::-1], 1, "float") for x in (a, b))
        result = ssim(lambda x: x.convsep(mask, precision="float"), *images)
        return np.frombuffer(result.write_to_memory(), np.float32).reshape(a.shape)

    return run


def with_numexpr(name: str, a: np.ndarray, b: np.ndarray) -> list[Callable[[], Any]]:
    import numexpr

    fn, text, numbers = EXPRESSIONS[name]
    numexpr.set_num_threads(CORES)
    names = {"a": a, "b": b} | {f"k{at}": np.float32(k) for at, k in enumerate(numbers)}
    return [as_network(lambda net, a, b: fn(a, b), a, b), partial(numexpr.evaluate, text, names)]


def main(job: str, side: str) -> dict[str, Any]:
    a, b = (new_input("image", int(side), seed) for seed in range(2))
    if prepare := {"network": ssim_network, "pyvips": ssim_pyvips}.get(job):
        prepare(a[:64], b[:64])()  # its imports are not its cost
        before = resident("VmRSS")
        prepare(a, b)()
        return {"bytes": resident("VmHWM") - before}
    pair = [ssim_network(a, b), ssim_pyvips(a, b)] if job == "SSIM" else with_numexpr(job, a, b)
    ours, theirs = (run()[::16] for run in pair)
    np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-4, strict=True)
    del ours, theirs
    times = in_turns(*(timer(run, 1) for run in pair), rounds=5 if job == "SSIM" else 15)
    return dict(zip(("ours", "theirs"), times, strict=True))


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
