"""A program written against any release keeps working. api_1.json was listed by release 0.1."""

import json
from pathlib import Path

import numpy as np
import pytest

import armalloc as am
from tests.release.surface import surface

RELEASED = json.loads(Path(__file__).with_name("api_1.json").read_text())


def accepts(now, released):
    """Whether every call that suited the `released` arguments means the same under `now`."""
    by_name = {each.lstrip("*").partition("=")[0]: each for each in now}
    for position, old in enumerate(released):
        new = by_name.pop(old.lstrip("*").partition("=")[0], None)
        if new is None or ("=" in old and new.lstrip("*") != old.lstrip("*")):
            return False
        if not old.startswith("*") and (new.startswith("*") or now.index(new) != position):
            return False
    return all("=" in added for added in by_name.values())


@pytest.mark.parametrize(
    ("now", "verdict"),
    [
        (["a", "b=1", "*c=2"], True),
        (["a=0", "b=1", "c=2", "*d=3"], True),
        (["a", "b=2", "*c=2"], False),
        (["a", "d=0", "b=1", "*c=2"], False),
        (["a", "*b=1", "*c=2"], False),
        (["a", "b=1"], False),
        (["a", "b=1", "*c=2", "*d"], False),
    ],
)
def test_what_counts_as_a_break(now, verdict):
    assert accepts(now, ["a", "b=1", "*c=2"]) is verdict


def test_every_released_name_argument_and_flag_is_accepted():
    now = surface()
    assert [name for name in RELEASED if name not in now] == []
    changed = {
        name: (old, now[name])
        for name, old in RELEASED.items()
        if old is not None and now[name] is not None and not accepts(now[name], old)
    }
    assert changed == {}


@pytest.mark.parametrize("kind", [am.BlobLifetimeManager, am.OffsetLifetimeManager])
def test_constructors_without_a_signature_take_their_released_keywords(kind):
    manager = am.MemoryManagerOnDemand(kind(time_limit=0), am.PoolManager())
    group = am.MemoryGroup(manager=manager, queue=None)
    tensor = am.Tensor(shape=4, dtype=np.int8, alignment=8, allocator=None, name="t")
    group.manage(tensor=tensor)
    group.end(tensor=tensor)
    assert list(group.trace.ids) == ["t"]
