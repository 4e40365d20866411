"""Random networks of local layers, each with what it must give, worked out on whole arrays."""

import functools
import re

import numpy as np

import armalloc as am

# All tensors are uint32, of the shape (rows, columns, 2), so that every result is exact.
SOURCE = """
#define AT(y, x) in[(clamp(y, 0, h - 1) * w + clamp(x, 0, w - 1)) * 2 + get_global_id(0) % 2]
kernel void resample(global const uint *in, global uint *out, int h, int w,
                     int hy, int hx, int up, int down, uint gain) {
    int x = get_global_id(0) / 2 % w, y = get_global_id(0) / 2 / w / up * down;
    out[get_global_id(0)] =
        3 * AT(y - hy, x - hx) + gain * AT(y + down - 1 + hy, x + hx) + AT(y, x);
}
kernel void blend(global const uint *a, global const uint *b, global uint *out) {
    out[get_global_id(0)] = 5 * a[get_global_id(0)] + b[get_global_id(0)];
}
kernel void look_up(global const uint *in, global const uint *table, global uint *out) {
    out[get_global_id(0)] = in[get_global_id(0)] + table[in[get_global_id(0)] % 2];
}
kernel void total(global const uint *in, global uint *out, int size) {
    uint sum = 0;
    for (int i = get_global_id(0); i < size; i += 2) sum += in[i];
    out[get_global_id(0)] = sum;
}
"""
PAIR = am.TensorInfo(2, np.uint32)
MOST_TILES = 60  # on a device, where each costs several waits


@functools.cache
def kernels(context):
    import pyopencl as cl

    return {each.function_name: each for each in cl.Program(context, SOURCE).build().all_kernels()}


def resample(hy, hx, up, down, x, gain, out, *scratch):
    rows, columns = np.arange(len(out)) // up * down, np.arange(x.shape[1])

    def at(dy, dx):
        return x.take(rows + dy, 0, mode="clip").take(columns + dx, 1, mode="clip")

    result = 3 * at(-hy, -hx) + gain * at(down - 1 + hy, hx) + at(0, 0)
    for each in scratch:
        each[...] = x
    out[...] = result


def blend(a, b, out):
    out[...] = 5 * a + b


def look_up(x, table, out):
    out[...] = x + table[x % 2]


def total(x, out):
    x.sum((0, 1), out=out)


def reverse(x, out):
    out[...] = x[::-1]


def launch_from_python(kernel, launch, queue, *operands):
    size, _, *arguments = launch(*operands) if launch else ((operands[-1].size,), None, *operands)
    if size[0]:
        kernel(queue, size, None, *(x if np.isscalar(x) else x.data for x in arguments))


def least_limit(load):
    """What `load(memory_limit=0)` says that it needs."""
    try:
        load(memory_limit=0).close()
    except am.OutOfMemoryError as error:
        return int(re.search(r"at least ([\d,]+) bytes", str(error))[1].replace(",", ""))
    return 0


def tile_counts(loaded):
    with loaded:
        return [int(n.replace(",", "")) for n in re.findall(r"([\d,]+) tiles", repr(loaded))]


class RandomNetwork:
    """With a `context`, some of its layers are kernels."""

    def __init__(self, seed, context=None):
        self.rng = rng = np.random.default_rng(seed)
        self.kernels = context and kernels(context)
        self.net = net = am.Network()
        self.shape = (int(rng.integers(20, 150)), int(rng.choice([1, 7, 16, 48])), 2)
        self.resizable, self.two_axes = rng.random(2) < (0.3, 0.4)
        info = am.TensorInfo(self.shape, np.uint32)
        self.steps, self.state = [], None
        self.inputs = {name: net.add_input(name, info, resizable=self.resizable) for name in "ab"}
        self.gain = net.add_parameter("gain")
        self.known = {net.add_constant(data := self.noise(2)): data}
        self.tables = list(self.known)
        # Each value has the scalings that led to it, so that only those of one length are mixed.
        self.values = dict.fromkeys(self.inputs.values(), ())
        if not self.resizable:
            self.state = net.add_state("last", data := self.noise(self.shape))
            self.known[self.state] = data
            constant = net.add_constant(data := self.noise(self.shape))
            self.known[constant] = data
            self.values.update(dict.fromkeys(list(self.known)[1:], ()))
        for _ in range(rng.integers(1, 9)):
            self.add_layer()
        if self.state is not None:
            self.next = self.pick(like=self.state)
            net.set_state(self.state, self.next)
        results = [step[2] for step in self.steps]
        self.outputs = {"y": results[-1], "z": results[rng.integers(len(results))]}
        for name, value in self.outputs.items():
            net.add_output(name, value)

    def noise(self, shape):
        return self.rng.integers(0, 1 << 32, shape, np.uint32)

    def pick(self, like=None):
        pool = [v for v, path in self.values.items() if like is None or path == self.values[like]]
        return pool[-1] if self.rng.random() < 0.6 else pool[self.rng.integers(len(pool))]

    def add_layer(self):
        rng, x = self.rng, self.pick()
        kind = rng.choice(["resample"] * 4 + ["ufunc"] * 2 + ["blend", "look_up", "total", "whole"])
        path, outputs, launch = self.values[x], None, None
        options = {"halo": (0, 0) if self.two_axes else 0, "inplace": rng.random() < 0.5}
        if kind == "resample":
            hy, hx = map(int, rng.integers(0, 3, 2))
            up, down = [(1, 1), (1, 1), (1, 1), (2, 1), (1, 2), (1, 3)][rng.integers(6)]
            up, down = (up, down) if len(path) < 2 else (1, 1)
            extra = int(rng.integers(down))
            path += ((up, down, extra),) * (up != down)

            def outputs(x):
                return am.TensorInfo(((x.shape[0] * up + extra) // down, *x.shape[1:]), x.dtype)

            def launch(x, gain, out):
                numbers = np.int32([*x.shape[:2], hy, hx, up, down])
                return (out.size,), None, x, out, *numbers, gain

            fn, inputs = functools.partial(resample, hy, hx, up, down), [x, self.gain]
            halo = (hy, hx) if self.two_axes else hy
            options = {"halo": halo, "multiple": int(rng.choice([1, 1, 2]))}
        elif kind == "blend":
            fn, inputs = blend, [x, self.pick(like=x)]
        elif kind == "ufunc":
            other = [self.pick(like=x), self.tables[-1], self.gain][rng.integers(3)]
            fn, inputs, options = np.subtract, [x, other], {"inplace": options["inplace"]}
        elif kind == "look_up":
            fn, inputs, options["whole"] = look_up, [x, self.tables[-1]], self.tables[-1:]
        elif kind == "total":
            fn, inputs, outputs = total, [x], PAIR
            options.update(reduce=np.add, inplace=False)

            def launch(x, out):
                return (2,), None, x, out, np.int32(x.size)
        else:
            fn, inputs, options = reverse, [x], {}

        on_device = self.kernels and kind in self.kernels and rng.random() < 0.7
        if on_device and rng.random() < 0.3:
            layer = functools.partial(launch_from_python, self.kernels[kind], launch)
            value = self.net.add_layer(layer, inputs, outputs, **options)
        elif on_device:
            value = self.net.add_kernel(
                self.kernels[kind], inputs, outputs, launch=launch, **options
            )
        else:
            if kind == "resample" and rng.random() < 0.3:
                options["scratch"] = lambda x: x
            value = self.net.add_layer(fn, inputs, outputs, backend="CpuAcc", **options)
        self.steps.append((fn, inputs, value, outputs))
        if kind == "total":
            self.tables.append(value)
        else:
            self.values[value] = path

    def frame(self):
        """Inputs for one run, and its outputs. It advances the state."""
        shape = self.shape
        if self.resizable and self.rng.random() < 0.7:
            shape = (int(self.rng.integers(shape[0] + 1)), int(self.rng.integers(shape[1]) + 1), 2)
        given = {name: self.noise(shape) for name in self.inputs}
        given["gain"] = np.uint32(self.rng.integers(1, 100))
        arrays = self.known | {value: given[name] for name, value in self.inputs.items()}
        arrays[self.gain] = given["gain"]
        for fn, inputs, value, outputs in self.steps:
            info = am.TensorInfo(arrays[inputs[0]].shape, np.uint32)
            info = outputs(info) if callable(outputs) else outputs or info
            arrays[value] = np.empty(info.shape, info.dtype)
            fn(*(arrays[each] for each in inputs), arrays[value])
        if self.state is not None:
            self.known[self.state] = arrays[self.next]
        return given, {name: arrays[value] for name, value in self.outputs.items()}


def placed(rng, array, loaded, name, queue):
    """An equal array, in one of the kinds of memory that a run takes."""
    kind = rng.integers(4 if queue else 3)
    if kind == 3:
        import pyopencl.array

        return pyopencl.array.to_device(queue, array)
    if kind == 0:
        return array.copy()
    if kind == 1:
        found = np.empty((*array.shape, 2), array.dtype)[..., 0]
    else:
        found = loaded.empty(name, array.shape)
    found[...] = array
    return found


def check_random_network(seed, queue=None):
    """Run it under a random limit, and return whether any stage was cut."""
    case = RandomNetwork(seed, queue and queue.context)
    rng, pools = case.rng, int(case.rng.integers(1, 4))
    load = functools.partial(
        am.Runtime(queue=queue).load,
        case.net,
        "GpuAcc" if queue else "CpuAcc",
        pools,
        import_memory=rng.random() < 0.9,
        affinity=am.MemoryAffinity.BUFFER if rng.random() < 0.2 else None,
        reorder=rng.random() < 0.2,
        debug=rng.random() < 0.1,
    )
    limit = int(least_limit(load) * rng.choice([1, 1.2, 2, 4]))
    while queue and max(tile_counts(load(memory_limit=limit)), default=0) > MOST_TILES:
        limit *= 2
    with load(memory_limit=limit) as loaded:
        assert loaded.pool_bytes * pools <= limit
        runs, submits = [], rng.random() < 0.4
        for _ in range(3):
            given, expected = case.frame()
            given.update({name: placed(rng, given[name], loaded, name, queue) for name in "ab"})
            outputs = {"y": placed(rng, ~expected["y"], loaded, "y", queue)}
            runs.append(((loaded.submit if submits else loaded.run)(given, outputs), expected))
        for results, expected in runs:
            for name, result in (results.result() if submits else results).items():
                found = result if isinstance(result, np.ndarray) else result.get()
                np.testing.assert_array_equal(found, expected[name], f"seed {seed}: {loaded}")
        return "tiles" in repr(loaded)
