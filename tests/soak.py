"""Planned pools and networks under eight threads and injected failures: `python -m tests.soak`."""

import argparse
import faulthandler
import gc
import logging
import os
import queue
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

import armalloc as am
from tests.planned.helpers import new_manager

THREADS = 8
ROUNDS = 10


class Flaky(am.HostAllocator):
    def __init__(self):
        self.live = set()

    def allocate(self, size, alignment=0):
        if random.random() < 0.05:
            raise MemoryError("injected")
        address = super().allocate(size, alignment)
        self.live.add(address)
        return address

    def free(self, handle):
        self.live.remove(handle)
        super().free(handle)


class FlakyCustom(am.ICustomAllocator):
    def __init__(self, host):
        self.host = host

    def allocate(self, size, alignment):
        return self.host.allocate(size, alignment)

    def free(self, handle):
        self.host.free(handle)


class Soak:
    def __init__(self, backends):
        self.allocator = Flaky()
        self.manager = new_manager()
        self.group = am.MemoryGroup(self.manager)
        for size in (64, 1000, 4096):
            self.group.tensor(size, np.uint8)
        self.strays = queue.SimpleQueue()  # for whichever thread comes next to check and drop

        info, network = am.TensorInfo(64, np.float32), am.Network()
        value = network.add_input("x", info)
        for _ in range(3):
            value = network.add_layer(self.increment, [value], info)
        network.add_output("y", value)
        runtime = am.Runtime({name: FlakyCustom(self.allocator) for name in backends})
        self.networks = [runtime.load(network, name, num_pools=3) for name in backends]

    @staticmethod
    def increment(*arguments):
        source, target = arguments[-2:]
        if isinstance(source, np.ndarray):
            np.add(source, 1, out=target)
        else:
            target[:] = source + 1

    def use_a_pool(self, mine, mark):
        try:
            mine.acquire(random.choice([None, None, 0, 1e-4]))
        except am.PoolTimeoutError:
            return
        except am.StateError:
            with suppress(am.StateError):
                self.manager.populate(self.allocator, 3)
            return
        tensors = mine.tensors
        for index, tensor in enumerate(tensors):
            tensor.array[:] = mark + index
        os.sched_yield()
        for index, tensor in enumerate(tensors):
            assert (tensor.array == mark + index).all(), "two holders share memory"
        mine.release()

    def pass_a_view_on(self, mine, mark):
        tensor = am.Tensor(random.randrange(200_000), np.uint8, allocator=self.allocator)
        tensor.allocate()
        tensor.array[::64] = mark
        self.strays.put((tensor.array[::64], mark))
        view, mark = self.strays.get()
        assert (view == mark).all(), "a view lost its memory"

    def run_a_network(self, mine, mark):
        loaded = random.choices(self.networks, [30, 1][: len(self.networks)])[0]
        assert (loaded.run({"x": np.full(64, mark, np.float32)})["y"] == mark + 3).all()

    def free_memory(self, mine, mark):
        with suppress(am.StateError):
            random.choice([self.manager.clear, *(n.free_working_memory for n in self.networks)])()

    def work(self, thread, operations):
        mine = self.group.clone()
        steps = (self.use_a_pool, self.pass_a_view_on, self.run_a_network, self.free_memory)
        for step in random.choices(steps, (70, 10, 18, 2), k=operations):
            with suppress(am.OutOfMemoryError):
                step(mine, 10 * thread)


def footprint():
    gc.collect()
    with open("/proc/self/statm") as statm:
        resident = int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir("/proc/self/fd"))


def soak(operations, backends):
    """Return (resident bytes, descriptors) after each round."""
    random.seed(0)
    state, footprints = Soak(backends), []
    with ThreadPoolExecutor(THREADS) as threads:
        for _ in range(ROUNDS):
            share = [operations // ROUNDS // THREADS] * THREADS
            list(threads.map(state.work, range(THREADS), share))
            footprints.append(footprint())
    state.manager.clear()
    for loaded in state.networks:
        loaded.close()
    assert not state.allocator.live, "memory was not given back"
    return footprints


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--backends", nargs="+", default=["CpuAcc", "GpuAcc"])
    args = parser.parse_args()
    faulthandler.enable()
    faulthandler.dump_traceback_later(1200, exit=True)  # a hang
    logging.getLogger("armalloc").setLevel(logging.ERROR)
    footprints = soak(args.operations, args.backends)
    (early, early_files), (late, late_files) = footprints[2], footprints[-1]
    print(f"{args.operations:,} operations; resident {early:,} then {late:,} bytes; ", end="")
    print(f"descriptors {early_files} then {late_files}")
    assert late < early + (16 << 20) and late_files <= early_files, "the process grows"


if __name__ == "__main__":
    main()
