"""A finalizer that runs as Python exits, when no thread can start."""

import pytest

from tests.support import run_python

SOURCE = """
    import sys

    import numpy as np

    import armalloc as am

    class Flusher:
        def __init__(self):
            self.am, self.x = am, np.arange(1 << 22, dtype="f4")
            net = am.Network()
            net.add_output("y", net.add_input("x", am.TensorInfo(self.x.shape, "f4")) * 2 + 1)
            self.loaded = am.Runtime().load(net, num_pools=2)
            self.flush()

        def flush(self):
            am, x, loaded = self.am, self.x, self.loaded
            {statement}

        def __del__(self, is_finalizing=sys.is_finalizing):
            assert is_finalizing()
            try:
                self.flush()
            except RuntimeError as error:
                print(error)

    flusher = Flusher()
"""


@pytest.mark.parametrize(
    "call",
    [
        "am.map_tiles(lambda x: x * 2 + 1, x, halo=0, threads=2)",
        "loaded.run(dict(x=x))['y']",
        "loaded.submit(dict(x=x)).result()['y']",
        "list(loaded.map([dict(x=x)] * 4))[-1]['y']",
    ],
)
def test_work_is_done_on_the_calling_thread(call):
    source = SOURCE.format(statement=f"print(({call} == x * 2 + 1).all())")
    assert run_python(source, timeout=30) == "True\nTrue\n"


def test_what_needs_a_thread_says_so():
    source = SOURCE.format(statement="am._threads.Thread(target=int).start()")
    assert run_python(source, timeout=30) == "armalloc cannot start a thread while Python exits\n"
