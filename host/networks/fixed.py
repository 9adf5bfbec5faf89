"""The two fixed graphs that every sweep times."""

from __future__ import annotations

from predictor import Graph, Network


def reference_graph() -> Graph:
    """Timed throughout a sweep to recognise slow phases. It is all arithmetic, so that it repeats well."""
    net = Network()
    return net.graph(net.conv(net.input(1, 20, 20, 32), 32, 3))


def idle_graph() -> Graph:
    """As good as nothing: its time is that of the call itself."""
    net = Network()
    return net.graph(net.add(net.input(1, 1), net.input(1, 1)))


def views_graph(count: int) -> Graph:
    """Tiny dense layers with a reshape after each. Its time shows whether a reshape starts a kernel."""
    net = Network()
    x = net.input(8, 16)
    for _ in range(count):
        rows, columns = x.shape
        x = net.reshape(net.dense(x, columns), columns, rows)
    return net.graph(x)
