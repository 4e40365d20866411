"""Another process fills a ring of frames in shared memory. A network uses them where they are."""

from multiprocessing import Process
from multiprocessing.shared_memory import SharedMemory

import numpy as np

import armalloc as am

FRAME = am.TensorInfo((480, 640), np.uint8)
RING = 4


def frames_in(memory):
    return np.ndarray((2, RING, *FRAME.shape), FRAME.dtype, memory.buf)


def camera(name):
    memory = SharedMemory(name)
    frames_in(memory)[0] = np.arange(RING)[:, None, None]
    memory.close()


def process(captured, results):
    net = am.Network()
    brighter = net.add_layer(lambda x, out: np.add(x, 9, out), [net.add_input("x", FRAME)], FRAME)
    net.add_output("y", net.add_layer(np.invert, [brighter], FRAME))
    with am.Runtime().load(net) as loaded:
        for frame, result in zip(captured, results, strict=True):
            loaded.run({"x": frame}, {"y": result})
    print(f"corners {results[:, 0, 0].tolist()}, {loaded.bytes_copied} bytes copied")


if __name__ == "__main__":
    memory = SharedMemory(create=True, size=2 * RING * FRAME.nbytes)
    try:
        child = Process(target=camera, args=[memory.name])
        child.start()
        child.join()
        process(*frames_in(memory))
    finally:
        memory.unlink()
        memory.close()
