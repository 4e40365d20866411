"""One network serves eight threads from two pools, so two runs proceed at once."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import armalloc as am

info = am.TensorInfo(1 << 16, np.float64)
net = am.Network()
squares = net.add_layer(np.square, [net.add_input("x", info)], info)
total = net.add_layer(lambda x, out: x.mean(out=out), [squares], am.TensorInfo((), np.float64))
net.add_output("power", total)


def serve(level):
    return int(loaded.run({"x": np.full(info.shape, level, info.dtype)})["power"])


with am.Runtime().load(net, num_pools=2) as loaded, ThreadPoolExecutor(8) as threads:
    print(list(threads.map(serve, range(8))))
