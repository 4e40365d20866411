"""A video denoiser on OpenCL, with one step in NumPy. Frames change size, and two are in flight."""

import time
from collections import deque

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.tools import ImmediateAllocator, MemoryPool

import armalloc as am

LARGEST = am.TensorInfo((720, 1280), np.uint8)
SHAPES = [(720, 1280)] * 8 + [(540, 960)] * 8 + [(600, 800)] * 8
POOLS = 2
RING = POOLS + 1
SOURCE = """
#define PIXEL const int i = get_global_id(0); if (i >= count) return

__kernel void smooth(int count, __global const uchar *frame, __global float *out) {
    PIXEL;
    out[i] = (frame[max(i - 1, 0)] + 2 * frame[i] + frame[min(i + 1, count - 1)]) / 4.0f;
}

// `average` has room for the largest frame, and this one has `used` pixels.
__kernel void blend(int count, int used, float strength, __global const float *average,
                    __global const float *plane, __global float *next, __global float *out) {
    PIXEL;
    const float blended = i < used ? mix(plane[i], average[i], strength) : 0;
    next[i] = blended;
    if (i < used) out[i] = blended;
}

__kernel void to_bytes(int count, __global const float *plane, __global uchar *out) {
    PIXEL;
    out[i] = convert_uchar_sat_rte(plane[i]);
}
"""

context = cl.create_some_context(interactive=False)
kernels = {k.function_name: k for k in cl.Program(context, SOURCE).build().all_kernels()}


def over(count, *arguments):
    """A launch: the global size, the local size and the kernel's arguments."""
    return (count + -count % 64,), (64,), np.int32(count), *arguments


def each_pixel(source, out):
    return over(out.size, source, out)


def blending(plane, average, strength, out, next_average):
    numbers = np.int32(plane.size), np.float32(strength)
    return over(average.size, *numbers, average, plane, next_average, out)


def stretch(plane, out):
    """On the host, where NumPy has the percentiles."""
    dark, bright = np.percentile(plane[::8, ::8], [1, 99]).astype(np.float32)
    np.subtract(plane, dark, out=out)
    out *= 255 / max(bright - dark, 1)


def typed(dtype):
    return lambda x: am.TensorInfo(x.shape, dtype)


def denoiser():
    net = am.Network()
    frame = net.add_input("frame", LARGEST, resizable=True)
    strength = net.add_parameter("strength")
    average = net.add_state("average", np.zeros(LARGEST.shape, np.float32))

    plane = net.add_kernel(kernels["smooth"], [frame], typed(np.float32), launch=each_pixel)
    plane, next_average = net.add_kernel(
        kernels["blend"],
        [plane, average, strength],
        lambda plane, average: [plane, average],
        inplace=True,
        launch=blending,
    )
    net.set_state(average, next_average)
    plane = net.add_layer(stretch, [plane], inplace=True, backend="CpuAcc")
    clean = net.add_kernel(kernels["to_bytes"], [plane], typed(np.uint8), launch=each_pixel)
    net.add_output("clean", clean)
    return net


class PlainDenoiser:
    """The same steps without armalloc: an Array for each step, and copies to and from the host."""

    def __init__(self, queue):
        self.queue, self.pool = queue, MemoryPool(ImmediateAllocator(queue))
        self.average = cla.zeros(queue, LARGEST.shape, np.float32, allocator=self.pool)
        self.bytes_copied = 0

    def launch(self, name, launch):
        arguments = (each.data if isinstance(each, cla.Array) else each for each in launch)
        kernels[name](self.queue, *arguments)

    def run(self, frame, strength):
        queue, pool = self.queue, self.pool
        plane, blended = (cla.empty(queue, frame.shape, np.float32, allocator=pool) for _ in "ab")
        self.launch("smooth", each_pixel(cla.to_device(queue, frame, pool), plane))
        self.launch("blend", blending(plane, self.average, strength, blended, self.average))
        on_host = blended.get()
        stretch(on_host, on_host)
        plane.set(on_host)
        clean = cla.empty(queue, frame.shape, np.uint8, allocator=pool)
        self.launch("to_bytes", each_pixel(plane, clean))
        self.bytes_copied += 2 * (frame.nbytes + on_host.nbytes)
        return clean.get()


def start_of(buffer, shape):
    """A smaller frame is contiguous too, so it takes the first bytes and not a corner."""
    return buffer.reshape(-1)[: shape[0] * shape[1]].reshape(shape)


def film():
    """Each frame, with the strength of its blend: none where the size changes."""
    random = np.random.default_rng(0)
    for number, shape in enumerate(SHAPES):
        ramp = np.linspace(60, 180, shape[1], dtype=np.uint8)
        is_new_size = number == 0 or shape != SHAPES[number - 1]
        yield ramp + random.integers(0, 30, shape, np.uint8), 0 if is_new_size else 0.8


def denoise(loaded, ring, frames):
    """Yield the clean frames. A pair of buffers is used again only after its run has ended."""
    in_flight = deque()
    for number, (picture, strength) in enumerate(frames):
        if len(in_flight) == len(ring):
            yield in_flight.popleft().result()["clean"]
        frame, clean = (start_of(buffer, picture.shape) for buffer in ring[number % len(ring)])
        frame[...] = picture  # as a camera would
        in_flight.append(loaded.submit({"frame": frame, "strength": strength}, {"clean": clean}))
    while in_flight:
        yield in_flight.popleft().result()["clean"]


def milliseconds_each(results):
    start = time.perf_counter()
    count = sum(1 for _ in results)
    return 1e3 * (time.perf_counter() - start) / count


def main():
    queue, frames = cl.CommandQueue(context), list(film())
    plain = PlainDenoiser(queue)
    with am.Runtime(queue=queue).load(denoiser(), "GpuAcc", num_pools=POOLS) as loaded:
        ring = [(loaded.empty("frame"), loaded.empty("clean")) for _ in range(RING)]
        for frame, clean in ring:
            loaded.import_inputs({"frame": frame})
            loaded.import_outputs({"clean": clean})

        for clean, frame in zip(denoise(loaded, ring, frames), frames, strict=True):
            assert np.array_equal(clean, plain.run(*frame))
        print(f"{len(SHAPES)} frames of {len(set(SHAPES))} sizes, the same both ways")

        held = POOLS * loaded.pool_bytes + 2 * loaded.state["average"].nbytes
        plainly = (plain.run(*frame) for frame in frames)
        rows = [
            ("armalloc", held, loaded.bytes_copied, denoise(loaded, ring, frames)),
            ("plain", plain.pool.managed_bytes, plain.bytes_copied, plainly),
        ]
        print(f"{'':<10}{'bytes held':>12}{'bytes copied':>15}{'ms a frame':>12}")
        for name, size, copied, results in rows:
            print(f"{name:<10}{size:>12,}{copied:>15,}{milliseconds_each(results):>12.2f}")


if __name__ == "__main__":
    main()
