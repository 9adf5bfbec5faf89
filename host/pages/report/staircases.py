"""How one layer's time climbs with its width, and the samples that bear it out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from host.fitting.regions import Sample
from host.pages.charts import Axis, Point, Series, chart
from host.pages.markup import Html, grid, note, section
from host.system.terminal import format_ms
from predictor import Network, Predictor, Value
from predictor.latency import KernelModel
from predictor.operators import precision_in, quantities
from predictor.operators.row import Quantities

_WIDEST = 80
_MOST_SAMPLES = 120
_PRECISIONS_SHOWN = 2


class _Layer(NamedTuple):
    operator: str
    title: str
    axis: str
    build: Callable[[Network, int], Value]  # from its number of output channels


_LAYERS = (
    _Layer("CONV_2D", "1x1 convolution of 28x28x64", "output channels", lambda n, c: n.conv(n.input(1, 28, 28, 64), c)),
    _Layer("DEPTHWISE_CONV_2D", "3x3 depthwise on 28x28", "channels", lambda n, c: n.depthwise(n.input(1, 28, 28, c))),
    _Layer("FULLY_CONNECTED", "Dense layer on 64 rows of 128", "units", lambda n, c: n.dense(n.input(64, 128), c)),
)
# A sample is of the same kind as the layer if it agrees in these, and the more alike the closer it is in the others.
_KIND = ("groups", "multiplier", "dilation")
_SIZES = ("rows", "depth", "window", "stride")


def staircase_families(predictor: Predictor) -> dict[str, _Layer]:
    precisions = [
        precision
        for precision in ("float32", "int8", "uint8", "int16", "dynamic")
        if any(f"{layer.operator}/{precision}" in predictor.kernels for layer in _LAYERS)
    ]
    every = {f"{layer.operator}/{name}": layer for layer in _LAYERS for name in precisions[:_PRECISIONS_SHOWN]}
    return {name: layer for name, layer in every.items() if name in predictor.kernels}


def staircases(predictor: Predictor, samples: Mapping[str, Sequence[Sample]]) -> Html | None:
    charts = [
        plot
        for name, layer in staircase_families(predictor).items()
        if (plot := _staircase(name, layer, replace(predictor.kernels[name], corrections={}), samples.get(name, ())))
    ]
    about_samples = (
        "Each dot is a measured kernel of that width, from those nearest in size. The fit scales its time to this "
        "layer's other dimensions, so its distance from the line is the fit's error on it."
        if any(samples.values())
        else "To see the samples too, name the workspace of this target's sweep with --workspace."
    )
    lead = "A runtime works on channels in tiles, so a layer's time rises in steps. "
    return section("Latency staircases", note(lead, about_samples), grid(charts)) if charts else None


def _staircase(family: str, layer: _Layer, model: KernelModel, samples: Sequence[Sample]) -> Html | None:
    precision = precision_in(family)
    steps = []
    for width in range(1, _WIDEST + 1):
        net = Network()
        steps.append(quantities(net.graph(layer.build(net, width), precision=precision).nodes[0].op))
    if not steps[0].keys() >= set(model.names):
        return None  # the file is from a lathost that knows more quantities
    step_ms = model.evaluate(steps)[0].tolist()
    line = [Point(width + side, ms) for width, ms in enumerate(step_ms, 1) for side in (-0.5, 0.5)]
    series = [Series("fitted", line, "line")]
    similar = _most_alike(samples, steps)
    if similar:
        dots = []
        for sample, fitted_ms in zip(similar, model.evaluate([each.quantities for each in similar])[0].tolist()):
            width = int(sample.quantities["channels"])
            tip = f"{width} wide: measured {format_ms(sample.ms)}, fitted {format_ms(fitted_ms)}"
            dots.append(Point(width, step_ms[width - 1] * sample.ms / max(fitted_ms, 1e-9), tip))
        series.append(Series("samples", dots))
    across = Axis(layer.axis, zero=True, ticks=[(width, str(width)) for width in range(0, _WIDEST + 1, 16)])
    return chart(f"{layer.title}, {precision}", series, across, Axis("time (ms)", zero=True))


def _most_alike(samples: Sequence[Sample], steps: Sequence[Quantities]) -> list[Sample]:
    def distance(sample: Sample) -> float:
        own, step = sample.quantities, steps[int(sample.quantities["channels"]) - 1]
        return sum(abs(np.log(own[name] / step[name])) for name in _SIZES if name in step)

    alike = [
        sample
        for sample in samples
        if sample.quantities["channels"] <= len(steps)
        and sample.ms > sample.measured_ms / 2  # otherwise it is mostly the call that was timed
        and all(sample.quantities.get(name) == steps[0].get(name) for name in _KIND)
    ]
    return sorted(alike, key=distance)[:_MOST_SAMPLES]
