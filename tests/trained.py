"""Small .tflite files with weights of their own, and a device that runs them really but times them by formula."""

import dataclasses

import numpy as np

from predictor import Network
from protocol import Fill
from tests.files import write_model
from tests.simulated import SimulatedDevice


def model_file(graph, seed=0):
    random = np.random.default_rng(seed)
    pieces = write_model(graph, "tflite")
    return b"".join(
        random.uniform(piece.low, piece.high, piece.count).astype(piece.dtype).tobytes()
        if isinstance(piece, Fill)
        else bytes(piece)
        for piece in pieces
    )


def small_cnn(widths=(16, 16, 16), side=16, seed=0, precision="float32"):
    net = Network()
    x = net.input(1, side, side, 3)
    for width in widths:
        x = net.conv(x, width, 3, activation="relu")
    return model_file(net.graph(net.dense(net.mean(x), 10), precision=precision), seed)


class TimedByFormula(SimulatedDevice):
    """Outputs come from a real device, and times from `cost_ms`."""

    def __init__(self, real, *args, **options):
        super().__init__(*args, **options)
        self.real = real

    def run(self, options, jobs, wait_for_cool=True):
        if jobs and (jobs[0].want_outputs or jobs[0].ports_only):
            return self.real.run(dataclasses.replace(options, cores=()), jobs)
        return super().run(options, jobs)
