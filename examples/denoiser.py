"""A video denoiser on OpenCL, with one step in NumPy. Frames change size, and come from a ring."""

import statistics
import time

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from pyopencl.tools import ImmediateAllocator, MemoryPool

import armalloc as am

LARGEST = am.TensorInfo((720, 1280), np.uint8)
SHAPES = [(720, 1280)] * 8 + [(540, 960)] * 8 + [(600, 800)] * 8
RING = 3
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


def launch(name, queue, count, *arguments):
    kernels[name](queue, (count + -count % 64,), (64,), np.int32(count), *arguments)


def smooth(queue, frame, out):
    launch("smooth", queue, frame.size, frame.data, out.data)


def blend(queue, average, plane, strength, next_average, out):
    arrays = (array.data for array in (average, plane, next_average, out))
    launch("blend", queue, average.size, np.int32(plane.size), np.float32(strength), *arrays)


def stretch(plane, out):
    """On the host, where NumPy has the percentiles."""
    dark, bright = np.percentile(plane[::8, ::8], [1, 99]).astype(np.float32)
    np.subtract(plane, dark, out=out)
    out *= 255 / max(bright - dark, 1)


def to_bytes(queue, plane, out):
    launch("to_bytes", queue, plane.size, plane.data, out.data)


def denoiser():
    net = am.Network()
    frame = net.add_input("frame", LARGEST, resizable=True)
    strength = net.add_parameter("strength")
    average = net.add_state("average", np.zeros(LARGEST.shape, np.float32))

    plane = net.add_layer(smooth, [frame], lambda x: am.TensorInfo(x.shape, np.float32))
    next_average, plane = net.add_layer(
        blend, [average, plane, strength], lambda average, plane: [average, plane], inplace=True
    )
    net.set_state(average, next_average)
    plane = net.add_layer(stretch, [plane], inplace=True, backend="CpuAcc")
    clean = net.add_layer(to_bytes, [plane], lambda x: am.TensorInfo(x.shape, np.uint8))
    net.add_output("clean", clean)
    return net


class PlainDenoiser:
    """The same layers without armalloc: an Array for each step, and copies to and from the host."""

    def __init__(self, queue):
        self.queue, self.pool = queue, MemoryPool(ImmediateAllocator(queue))
        self.average = cla.zeros(queue, LARGEST.shape, np.float32, allocator=self.pool)
        self.bytes_copied = 0

    def run(self, frame, strength):
        queue, pool = self.queue, self.pool
        plane, blended = (cla.empty(queue, frame.shape, np.float32, allocator=pool) for _ in "ab")
        smooth(queue, cla.to_device(queue, frame, pool), plane)
        blend(queue, self.average, plane, strength, self.average, blended)
        on_host = blended.get()
        stretch(on_host, on_host)
        plane.set(on_host)
        clean = cla.empty(queue, frame.shape, np.uint8, allocator=pool)
        to_bytes(queue, plane, clean)
        self.bytes_copied += 2 * (frame.nbytes + on_host.nbytes)
        return clean.get()


def start_of(buffer, shape):
    """A smaller frame is contiguous too, so it takes the first bytes and not a corner."""
    return buffer.reshape(-1)[: shape[0] * shape[1]].reshape(shape)


def capture(frame, random):
    ramp = np.linspace(60, 180, frame.shape[1], dtype=np.uint8)
    np.add(ramp, random.integers(0, 30, frame.shape, np.uint8), out=frame)


def main():
    queue, random = cl.CommandQueue(context), np.random.default_rng(0)
    plain, seconds, plain_seconds = PlainDenoiser(queue), [], []
    with am.Runtime(queue=queue).load(denoiser(), "GpuAcc") as loaded:
        ring, screen = [loaded.empty("frame") for _ in range(RING)], loaded.empty("clean")
        for buffer in ring:
            loaded.import_inputs({"frame": buffer})
        loaded.import_outputs({"clean": screen})

        for number, shape in enumerate(SHAPES):
            frame, clean = start_of(ring[number % RING], shape), start_of(screen, shape)
            capture(frame, random)
            is_new_size = number == 0 or shape != SHAPES[number - 1]
            strength = 0 if is_new_size else 0.8

            start = time.perf_counter()
            loaded.run({"frame": frame, "strength": strength}, {"clean": clean})
            seconds.append(time.perf_counter() - start)
            expected = plain.run(frame, strength)
            plain_seconds.append(time.perf_counter() - start - seconds[-1])
            assert np.array_equal(clean, expected)

        held = loaded.pool_bytes + loaded.state["average"].nbytes
        print(f"{len(SHAPES)} frames of {len(set(SHAPES))} sizes, the same both ways")
        print(f"{'':<10}{'bytes held':>12}{'bytes copied':>15}{'ms a frame':>12}")
        for name, size, copied, times in (
            ("armalloc", held, loaded.bytes_copied, seconds),
            ("plain", plain.pool.managed_bytes, plain.bytes_copied, plain_seconds),
        ):
            print(f"{name:<10}{size:>12,}{copied:>15,}{1e3 * statistics.median(times):>12.2f}")


if __name__ == "__main__":
    main()
