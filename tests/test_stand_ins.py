from dataclasses import replace

import pytest
from known import known_predictor

from predictor import Network, Predictor, UnmeasuredError
from predictor.graph import constant
from predictor.stand_ins import priced_as


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("TILE/uint8", "TILE/int8"),
        ("TILE/bool", "TILE/int8"),
        ("GATHER/int32", "GATHER/float32"),
        ("PAD/float16", "PAD/int16"),
        ("PACK/float64", "PACK/int64"),
        ("GREATER/int64", "EQUAL/int64"),
        ("FLOOR_MOD/int64", "FLOOR_MOD/int32"),
        ("MINIMUM/uint32", "MAXIMUM/int32"),
        ("CAST/bool>int64", "CAST/bool>int32"),
        # Nothing stands in for arithmetic in another float type, for a quantised kernel, or for a variant.
        ("ADD/float64", "ADD/float64"),
        ("POW/int8", "POW/int8"),
        ("TILE/bool (mode=odd)", "TILE/bool (mode=odd)"),
    ],
)
def test_a_default_sweep_prices_a_type_by_its_width_or_its_class(swept, name, stand_in):
    assert priced_as(name, Predictor.load(swept / "predictor.json").kernels) == stand_in


def test_a_family_that_was_only_timed_for_one_model_stands_in_for_no_other():
    net, known = Network(), known_predictor()
    graph = net.graph(net.apply("TILE", net.input(4, 8, dtype="bool"), constant([2, 2])))
    general = known.kernels["ADD/float32"]
    general = replace(general, terms=("out",) * len(general.terms), swept={})
    assert replace(known, kernels={"TILE/int8": general}).predict(graph).latency_ms > 0
    with pytest.raises(UnmeasuredError):
        replace(known, kernels={"TILE/int8": replace(general, corrected_only=True)}).predict(graph)
