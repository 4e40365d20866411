"""What `add_layer` takes beside a function, and the mistakes in that."""

import pickle

import numpy as np
import pytest

import armalloc as am
from tests.runtime.conftest import DATA, INFO, copy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda x: {"halo": -1}, "halo must be 0 or more"),
        (lambda x: {"halo": 1.5}, "halo must be an integer"),
        (lambda x: {"halo": (None,)}, "no axis to cut"),
        (lambda x: {"halo": 1, "multiple": 0}, "multiple must be 1 or more"),
        (lambda x: {"halo": 1, "multiple": (2, 2)}, "one entry for each"),
        (lambda x: {"multiple": 2}, "need a halo"),
        (lambda x: {"reduce": np.add}, "need a halo"),
        (lambda x: {"whole": [x]}, "need a halo"),
        (lambda x: {"halo": 0, "reduce": "sum"}, "reduce must be a function"),
        (lambda x: {"halo": 1, "reduce": np.add}, "needs a halo of 0"),
        (lambda x: {"halo": 0, "reduce": (np.add, np.add)}, "2 functions, for 1 outputs"),
        (lambda x: {"halo": 0, "whole": [x[:3]]}, "among its inputs"),
        (lambda x: {"halo": 0, "whole": True}, "whole must be"),
    ],
)
def test_bad_options_name_the_layer_and_add_nothing(options, message):
    net = am.Network()
    x = net.add_input("x", INFO)
    with pytest.raises(am.TraceError, match=f"layer 'copy#0'.*{message}"):
        net.add_layer(copy, [x], **options(x))
    assert "0 layers" in repr(net)


def test_a_network_with_a_halo_survives_pickling():
    net = am.Network()
    x, table = net.add_input("x", INFO), net.add_constant([1, 2])
    net.add_output("y", net.add_layer(copy, [table, x], INFO, halo=2, whole=[table], multiple=2))
    with am.Runtime().load(pickle.loads(pickle.dumps(net))) as loaded:
        assert np.array_equal(loaded.run({"x": DATA})["y"], DATA)
