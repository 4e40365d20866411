import numpy as np
import pytest

import armalloc as am
from tests.dropin.blocks import MIB


@pytest.fixture
def pool(blocks):
    return blocks.make_pool(debug=True)


def test_live_blocks_name_the_line_that_made_them(blocks, pool):
    kept = [blocks.allocate(pool, size) for size in (10, 20, MIB)]
    del kept[1]
    live = pool.live_blocks()
    assert [block.size for block in live] == [10, MIB]
    assert "blocks.py:" in live[0].origin and live[0].origin.endswith("in allocate")


def test_origins_skip_library_code():
    with am.numpy.Pool(debug=True) as pool:
        array = np.ones(100)
    (block,) = pool.live_blocks()
    assert block.size == array.nbytes
    assert block.origin.endswith("test_origins_skip_library_code")


def test_origins_need_debug_mode(blocks):
    with pytest.raises(am.StateError, match="debug=True"):
        blocks.make_pool().live_blocks()


def test_new_memory_is_poisoned(blocks, pool):
    assert blocks.marks(blocks.allocate(pool, 1000)) == {0xFF}


def test_freed_memory_is_poisoned(blocks, pool):
    neighbour, block = blocks.allocate(pool, 256), blocks.allocate(pool, 256)
    blocks.mark(block, 7)
    stale = blocks.stale_view(block)
    assert blocks.marks(stale) == {7}
    del block
    pool.check()
    assert blocks.marks(stale) == {0xFF}
    assert pool.active_bytes == neighbour.size


@pytest.mark.parametrize("size", [1, 128, MIB])
def test_check_finds_an_overrun_of_a_live_block(blocks, pool, size):
    block = blocks.allocate(pool, size)
    blocks.mark(block, 0)
    pool.check()
    blocks.overrun(block)
    with pytest.raises(am.ArmallocError, match=f"past the end of the {size:,} bytes.*blocks.py"):
        pool.check()
    with pytest.warns(RuntimeWarning, match="past the end"):
        del block
        blocks.finish()
        pool.trim()


def test_an_overrun_of_a_freed_block_is_reported_once(blocks, pool):
    with pytest.warns(RuntimeWarning, match="past the end of the 100 bytes"):
        blocks.overrun(blocks.allocate(pool, 100))
        with pytest.raises(am.ArmallocError, match="past the end"):
            pool.check()
    pool.check()
