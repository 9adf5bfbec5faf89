"""A kernel whose time depends on the one before it is timed, fitted and priced both ways."""

import pytest
from simulated import SimulatedDevice, bench_of, graph_ms, kernel_ms

from host.sweeping.extension import sweep_for
from host.sweeping.sweep import sweep
from host.workspace import open_database
from predictor import Network
from predictor.operators import family

DEPTHWISE = "DEPTHWISE_CONV_2D/dynamic"


def block(window):
    net = Network()
    wide = net.conv(net.input(1, 28, 28, 32), 96, window)
    return net.graph(net.depthwise(wide, 5), precision="dynamic")


def slower_after_products(graph):
    ops = [node.op for node in graph.nodes]
    slowed = [
        op
        for before, op in zip(ops, ops[1:])
        if (family(before), family(op)) == ("CONV_2D/dynamic", DEPTHWISE) and before.inputs[1].shape[1:3] == (1, 1)
    ]
    return graph_ms(graph) + 2 * sum(map(kernel_ms, slowed))


def test_a_depthwise_layer_is_dearer_after_a_product_where_the_device_shows_that(tmp_path):
    def depthwise_ms(predictor, window):
        return predictor.predict(block(window)).kernels[-1].latency_ms

    with open_database(tmp_path) as connection:
        bench = bench_of(SimulatedDevice(slower_after_products, load_s=0.01), connection)
        swept = sweep(bench, 40, ["dynamic"], seed=0)
        extended = sweep_for(bench, swept, [block(1), block(3)], 20).predictor
    alone_ms = kernel_ms(block(1).nodes[-1].op)
    for predictor in (swept, extended):
        assert depthwise_ms(predictor, 3) == pytest.approx(alone_ms, rel=0.2)
        assert depthwise_ms(predictor, 1) == pytest.approx(3 * alone_ms, rel=0.2)
