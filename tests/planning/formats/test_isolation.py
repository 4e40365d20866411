import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from armalloc import TraceError
from armalloc.planning import read_trace
from armalloc.planning._formats.onnx.isolation import isolated
from tests.planning.formats.models import LIGHT


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (os.abort, "crashed"),
        (lambda: signal.raise_signal(signal.SIGFPE), "crashed"),
        (lambda: sum(range(10**15)), "time limit"),
        (lambda: bytes(1 << 30), "memory limit|crashed"),  # a sanitizer aborts instead
        (lambda: [][0], r"malformed \(list index"),
    ],
)
def test_every_failure_becomes_a_trace_error(work, message, capfd):
    descriptors = len(os.listdir("/proc/self/fd"))
    with pytest.raises(TraceError, match=message):
        isolated(work, 1, 64 << 20)
    assert len(os.listdir("/proc/self/fd")) == descriptors
    assert capfd.readouterr() == ("", "")


def test_ctrl_c_ends_the_child(tmp_path):
    def work():
        (tmp_path / str(os.getpid())).touch()
        time.sleep(100)

    def interrupt():
        while not any(tmp_path.iterdir()):
            time.sleep(0.05)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        pool.submit(interrupt)
        isolated(work, 100, 64 << 20)
    with pytest.raises(ProcessLookupError):
        os.kill(int(next(tmp_path.iterdir()).name), 0)


def test_threads_read_models_at_once():
    with ThreadPoolExecutor(4) as pool:
        traces = pool.map(read_trace, [LIGHT / "light_zfnet512.onnx"] * 8)
    assert [len(trace) for trace in traces] == [23] * 8
