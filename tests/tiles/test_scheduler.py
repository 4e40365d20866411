"""Order, failure and Ctrl-C."""

import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import armalloc as am
from armalloc._tiles.scheduler import RESULTS_AHEAD, run_tiles
from tests.support import eventually, interruptions
from tests.tiles.functions import noise


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = threading.enumerate()
    yield
    assert threading.enumerate() == before


def test_results_combine_in_order_and_few_wait_for_a_slow_tile():
    started, threads = [], {}

    def worker(name):
        def work(index):
            assert threads.setdefault(name, threading.get_ident()) == threading.get_ident()
            started.append(index)
            if index == 0:
                assert eventually(lambda: len(started) == 4 * RESULTS_AHEAD)
                time.sleep(0.02)
                assert len(started) == 4 * RESULTS_AHEAD
            return [index]

        return work

    assert run_tiles(500, list(map(worker, "abcd")), combine=list.__add__) == list(range(500))


@pytest.mark.parametrize("where", ["tile", "combine", "progress", "ctrl-c"])
def test_a_failure_lets_no_further_tile_start(where):
    started = []

    def fail(here, index):
        if (here, index) == (where, 20):
            raise KeyboardInterrupt

    def work(index):
        started.append(index)
        fail("tile", index)
        if (where, index) == ("ctrl-c", 20):
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.001)
        return index

    with pytest.raises(KeyboardInterrupt):
        run_tiles(
            100_000,
            [work] * 4,
            combine=lambda _, index: fail("combine", index),
            progress=lambda done, _: fail("progress", done),
        )
    assert len(started) < 5000


def test_a_second_ctrl_c_still_waits_for_the_tiles_under_way():
    ended = []

    def work(index):
        for _ in range(3 * (index == 0)):
            time.sleep(0.02)
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)
        ended.append(index)

    with pytest.raises(KeyboardInterrupt):
        run_tiles(1000, [work] * 2)
    assert 0 in ended


def test_ctrl_c_at_any_place_leaves_no_thread():
    before = threading.enumerate()
    for _ in interruptions(lambda: run_tiles(6, [lambda _: time.sleep(0.001)] * 3)):
        assert threading.enumerate() == before


def test_an_exception_is_raised_as_it_is_and_out_holds_whole_tiles():
    x, out = noise(4000, 400), np.full((4000, 400), -1, np.float32)
    x[2000, 0] = np.nan

    def fn(x):
        return np.asarray_chkfinite(x) + 1

    with pytest.raises(ValueError, match="infs or NaNs") as caught:
        am.map_tiles(fn, x, halo=0, out=out, threads=3)
    if sys.version_info >= (3, 11):
        assert "gave fn a tile of shape" in caught.value.__notes__[0]
    written = (out == x + 1).all(1)
    assert written.any() and not written[2000] and (out[~written] == -1).all()
