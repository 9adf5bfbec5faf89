"""Measuring at the pace of an earlier sweep, on a simulated device whose clock has changed since."""

import pytest

from host.measuring.bench import measure
from host.measuring.targets import backend_on
from host.networks.fixed import reference_graph
from host.networks.zoo import architecture
from protocol import RuntimeOptions
from tests.simulated import SimulatedDevice, graph_ms

BOOST = 0.92
MODEL, SWEPT_MS = architecture("mobilenet-v2", "float32"), graph_ms(reference_graph())


class BoostedDevice(SimulatedDevice):
    """Its clock is boosted until `until_s`. In every third second of that, a neighbour slows it."""

    def __init__(self, until_s):
        super().__init__(noise=0.002)
        self.until_s = until_s
        self.reference = backend_on(self, self.resolve(RuntimeOptions())).job(reference_graph())

    def run_job(self, job):
        self.runs_the_model = job.model != self.reference.model
        return super().run_job(job)

    def slowdown(self):
        if self.seconds >= self.until_s:
            return 1.0
        if self.seconds % 3 > 1:
            return BOOST
        # The neighbour takes memory bandwidth, which a whole model minds far more than the reference kernel does.
        return 1.25 if self.runs_the_model else 1.0


def measured_on(device):
    options = device.resolve(RuntimeOptions())
    return measure(device, options, [backend_on(device, options).job(MODEL)], SWEPT_MS)[0]


def test_disturbed_rounds_on_a_boosted_clock_do_not_pass_for_the_pace_of_the_sweep():
    found = measured_on(BoostedDevice(until_s=1000))
    assert found.latency_ms == pytest.approx(BOOST * graph_ms(MODEL), rel=0.02)
    assert found.reference_ms == pytest.approx(BOOST * SWEPT_MS, rel=0.02)


def test_a_boost_that_passes_is_waited_out():
    found = measured_on(BoostedDevice(until_s=8))
    assert found.latency_ms == pytest.approx(graph_ms(MODEL), rel=0.02)
    assert found.reference_ms == pytest.approx(SWEPT_MS, rel=0.02)
