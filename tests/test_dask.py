"""`PoolPlugin` on real clusters. `make interop` installs what they need."""

import numpy as np
import pytest

import armalloc as am
from tests.support import run_python

distributed = pytest.importorskip("distributed")


def allocator_name():
    return np._core.multiarray.get_handler_name(np.empty(1000))


def smooth(a):
    padded = np.pad(a, ((1, 1), (0, 0)), "edge")
    return padded[:-2] + padded[1:-1] + padded[2:]


def in_tiles(block):
    return am.map_tiles(smooth, block, halo=1, memory_limit="3MiB", threads=2)


@pytest.mark.parametrize("processes", [True, False])
def test_every_worker_is_pooled_until_the_plugin_goes(processes):
    import dask.array as da

    from armalloc.dask import PoolPlugin

    def names():
        return {
            client.submit(allocator_name, workers=[worker], pure=False).result()
            for worker in [*client.nthreads()] * 3
        }

    options = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        distributed.LocalCluster(
            n_workers=1, threads_per_worker=2, processes=processes, **options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        assert names() == {"default_allocator"}  # so its threads are older than the plugin
        client.register_plugin(PoolPlugin(limit="256MiB"))
        cluster.scale(2)
        client.wait_for_workers(2)
        assert names() == {"armalloc"}

        image = np.random.default_rng(0).random((2000, 500))
        blocks = da.from_array(image, (500, 500))
        tiled = blocks.map_overlap(in_tiles, depth=(1, 0), boundary="none", meta=image[:0, :0])
        assert np.array_equal(tiled.compute(), smooth(image))
        assert names() == {"armalloc"}
        with pytest.raises(MemoryError):
            client.submit(np.ones, 300 << 20, np.uint8).result()

        client.unregister_worker_plugin("armalloc")
        assert names() == {"default_allocator"}


def test_a_bad_limit_is_refused_at_the_client():
    with pytest.raises(am.TraceError, match="not a size"):
        am.dask.PoolPlugin("much")


def test_the_plugin_needs_no_import_of_its_own_and_help_does_not_load_it():
    source = """
        import inspect, sys, armalloc
        inspect.getmembers(armalloc)
        print("distributed" in sys.modules, armalloc.dask.PoolPlugin.name)
    """
    assert run_python(source) == "False armalloc\n"
