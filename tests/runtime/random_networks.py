"""Random networks with every feature, each beside its meaning in plain NumPy.

A layer takes inputs of any sizes, and reads backwards all that it may not be in place on. So memory
that is shared when it should not be changes the result.
"""

import random
from functools import partial

import numpy as np

import armalloc as am

_SOURCE = """
__kernel void blend(__global const int *a, int a_size, __global const int *b, int b_size,
                    int amount, int backwards, __global int *out) {
    const int i = get_global_id(0);
    const int first = !a_size ? 0 : a[backwards ? a_size - 1 - i % a_size : i % a_size];
    out[i] = (3 * first + (b_size ? b[b_size - 1 - i % b_size] : 0) + amount + i) & 0xFFFF;
}
"""


def mixed(a, b, amount, backwards, shape):
    def spread(values):
        return np.resize(values, shape) if values.size else np.zeros(shape, np.int32)

    first, second = a.ravel()[:: -1 if backwards else 1], b.ravel()[::-1]
    index = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return np.array((3 * spread(first) + spread(second) + amount + index) & 0xFFFF, np.int32)


def mix_on_host(a, b, amount, backwards, out):
    if backwards:
        out[...] = -1
    first = a.copy()
    out[...] = -2
    out[...] = mixed(first, b, amount, backwards, out.shape)


class Mixer:
    """The same on a device."""

    def __init__(self, context):
        import pyopencl as cl

        self.kernel = cl.Kernel(cl.Program(context, _SOURCE).build(), "blend")
        self.kernel.set_scalar_arg_dtypes(
            [None, np.int32, None, np.int32, np.int32, np.int32, None]
        )

    def __call__(self, queue, a, b, amount, backwards, out):
        if out.size:
            arguments = a.data, a.size, b.data, b.size, amount, backwards, out.data
            self.kernel(queue, (out.size,), (1,), *arguments)


def int32(shape):
    return am.TensorInfo(shape, np.int32)


RULES = [
    lambda a, b: b,
    lambda a, b: int32((np.prod(a.shape, dtype=int) + 1) // 2),
    lambda a, b: int32((2, *a.shape[-2:])),
    lambda a, b: int32(min((a.nbytes + b.nbytes) // 4, 300)),
]
FIXED = [(), (0, 3), (7,), (4, 32), (3, 128), (256,)]


class RandomNetwork:
    """`mixer` is None for a network that has no layer on a device."""

    def __init__(self, seed, mixer=None, backend="CpuAcc", host_layers=True):
        self.random = rng = random.Random(seed)
        self.network, self._mixer, self.backend = am.Network(), mixer, backend
        self._sides = [None] * 2 + ["CpuAcc"] * host_layers + ["GpuAcc"] * (mixer is not None)
        self._steps, self._largest, self._resizable = [], {}, set()
        self._values, self._constants, self.initial = [], {}, {}
        net = self.network
        self._amount = net.add_parameter("amount")
        for name in "xz"[: rng.randint(1, 2)]:
            self._largest[name] = rng.choice(FIXED[2:])
            if resizable := rng.random() < 0.6:
                self._resizable.add(name)
            value = net.add_input(name, int32(self._largest[name]), resizable=resizable)
            self._values.append(value)
            self._steps.append((value, lambda known, name=name: known[name]))
        data = self._data(rng.choice(FIXED))
        self._define(net.add_constant(data), lambda known: data)
        states, shape = [], rng.choice(FIXED)
        for name in "stu"[: rng.randint(0, 3)]:
            self.initial[name] = self._data(shape if rng.random() < 0.8 else rng.choice(FIXED))
            states.append(net.add_state(name, self.initial[name]))
            self._define(states[-1], lambda known, name=name: known[name])
        self._fixed = {v for v in self._values if v.name not in self._resizable}

        self._next = {}
        for _ in range(rng.randint(0, 10)):
            action, unset = rng.random(), [s for s in states if s.name not in self._next]
            if action < 0.3:
                self._add_view(self._pick())
            elif action < 0.4 and unset:
                self._set(rng.choice(unset))
            else:
                self._add_layer(self._pick())
        for state in states:
            if state.name not in self._next:
                self._set(state)
        self._outputs = {f"y{k}": self._pick() for k in range(rng.randint(1, 3))}
        for name, value in self._outputs.items():
            net.add_output(name, value)

    def inputs(self):
        shapes = {
            name: [self.random.choice([n, n, n // 2, self.random.randint(0, n)]) for n in shape]
            if name in self._resizable
            else shape
            for name, shape in self._largest.items()
        }
        arrays = {name: self._data(shape) for name, shape in shapes.items()}
        return arrays | {"amount": self.random.randrange(100)}

    def expected(self, inputs, state):
        """The outputs, and the next state."""
        known = inputs | state
        for value, compute in self._steps:
            known[value] = compute(known)
        outputs, state = (
            {n: known[v] for n, v in each.items()} for each in (self._outputs, self._next)
        )
        return outputs, state

    def _data(self, shape):
        return np.random.default_rng(self.random.getrandbits(32)).integers(0, 999, shape, np.int32)

    def _pick(self):
        return self.random.choice(self._values[-2:] if self.random.random() < 0.6 else self._values)

    def _define(self, value, compute):
        self._values.append(value)
        self._steps.append((value, compute))

    def _add_view(self, source):
        rng, is_fixed = self.random, source in self._fixed
        choices = [lambda a: a.reshape(-1)]
        if source.shape:
            rows = slice(rng.choice([None, 0, 1, 2, 32, 128, -2]), rng.choice([None, None, 200]))
            choices += [lambda a: a[rows], lambda a: a[:3], lambda a: a[:-1]]
        if is_fixed:
            choices += [lambda a: a.reshape(1, *a.shape)]
            choices += [lambda a: a[-1]] * bool(source.shape and source.shape[0])
        select = rng.choice(choices)
        view = select(source)
        self._define(view, lambda known: np.asarray(select(known[source])))
        self._fixed |= {view} if is_fixed else set()

    def _set(self, state):
        rng = self.random
        alike = [v for v in self._values if v in self._fixed and v.info == state.info]
        if rng.random() < 0.4:
            value = rng.choice(alike)
        elif rng.random() < 0.7:
            value = self._add_layer(state, "like first")
        else:
            value = self._add_layer(self._pick(), state.info)
        self.network.set_state(state, value)
        self._next[state.name] = value

    def _add_layer(self, a, output=None):
        rng, b = self.random, self._pick()
        if output is None:
            output = rng.choice(["like first"] * 8 + RULES + [int32(rng.choice(FIXED))])
        rule = output if callable(output) else lambda a, b: a if output == "like first" else output
        inplace, has_twin = output == "like first" and rng.random() < 0.7, rng.random() < 0.2
        side = rng.choice(self._sides)
        on_device = (side or self.backend) == "GpuAcc"

        def layer(*arguments):
            mix = partial(self._mixer, arguments[0]) if on_device else mix_on_host
            a, amount, b, out, *more = arguments[on_device:]
            if has_twin:
                twin, spare = more
                mix(b, a, amount, True, spare)
                mix(spare, spare, 1, True, twin)
            mix(a, b, amount, not inplace, out)

        def result(known):
            shape = rule(int32(known[a].shape), int32(known[b].shape)).shape
            return mixed(known[a], known[b], known["amount"], not inplace, shape)

        def twin_result(known):
            spare = mixed(known[b], known[a], known["amount"], True, known[b].shape)
            return mixed(spare, spare, 1, True, (5,))

        add = partial(
            self.network.add_layer, layer, [a, self._amount, b], inplace=inplace, backend=side
        )
        if on_device and not has_twin and rng.random() < 0.5:

            def launch(a, amount, b, out):
                numbers = (np.int32(n) for n in (b.size, amount, not inplace))
                return out.size, 1, a, np.int32(a.size), b, *numbers, out

            inputs, kernel = [a, self._amount, b], self._mixer.kernel
            add = partial(self.network.add_kernel, kernel, inputs, inplace=inplace, launch=launch)
        if has_twin:
            value, twin = add(lambda *infos: [rule(*infos), int32(5)], lambda a, b: b)
            self._define(twin, twin_result)
        else:
            value = add(None if output == "like first" else output)
        self._define(value, result)
        if isinstance(output, am.TensorInfo) or (output == "like first" and a in self._fixed):
            self._fixed.add(value)
        return value


def _in_shared_memory(loaded, name, array):
    shared = loaded.empty(name, array.shape)
    shared[...] = array
    return shared


def _on_host(array):
    return array if isinstance(array, np.ndarray) else array.get()


def check_random_network(seed, queue=None, mixer=None, allocators=None):
    """Run it several times, with every kind of argument and on two states, and then in flight."""
    rng = random.Random(seed)
    backend = "CpuAcc" if mixer is None or rng.random() < 0.15 else "GpuAcc"
    case = RandomNetwork(seed, mixer, backend, host_layers=rng.random() < 0.7)
    options = {
        "import_memory": rng.random() < 0.8,
        "num_pools": rng.randint(1, 3),
        "debug": rng.random() < 0.1,
        "affinity": rng.choice([None, None, am.MemoryAffinity.BUFFER]),
    }
    with am.Runtime(allocators, queue).load(case.network, backend, **options) as loaded:
        ring = {"x": loaded.empty("x")}
        loaded.import_inputs(ring)

        def in_ring(name, array):
            if name not in ring:
                return array
            part = ring[name].reshape(-1)[: array.size].reshape(array.shape)
            part[...] = array
            return part

        places = [in_ring, partial(_in_shared_memory, loaded), lambda _, array: array.copy("F")]
        if queue is not None:
            from pyopencl.array import to_device

            places.append(lambda _, array: to_device(queue, array))
        streams = [[loaded.state, case.initial], [loaded.new_state(), case.initial]]
        for _ in range(5):
            inputs, stream = case.inputs(), rng.choice([streams[0], *streams])
            expected, stream[1] = case.expected(inputs, stream[1])
            given = {n: rng.choice(places)(n, a) for n, a in inputs.items() if n != "amount"}
            outputs = {
                n: rng.choice(places)(n, np.full_like(y, -1))
                for n, y in expected.items()
                if rng.random() < 0.5
            }
            results = loaded.run(inputs | given, outputs, state=stream[0])
            for found, wanted in ((results, expected), (stream[0], stream[1]), (given, inputs)):
                for name in found:
                    np.testing.assert_array_equal(
                        _on_host(found[name]), wanted[name], name, strict=True
                    )
            if rng.random() < 0.1:
                loaded.free_working_memory()
            if rng.random() < 0.1:
                stream[0].reset()
                stream[1] = case.initial

        frames = []
        for _ in range(4):
            inputs, stream = case.inputs(), rng.choice(streams)
            expected, stream[1] = case.expected(inputs, stream[1])
            given = {n: rng.choice(places[1:])(n, a) for n, a in inputs.items() if n != "amount"}
            frames.append((inputs | given, stream[0], expected))
        in_flight = [(loaded.submit(x, state=state), expected) for x, state, expected in frames]
        for found, wanted in [*((future.result(), each) for future, each in in_flight), *streams]:
            for name in found:
                np.testing.assert_array_equal(found[name], wanted[name], name, strict=True)
