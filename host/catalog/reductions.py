"""Reductions, softmax and detection."""

from __future__ import annotations

from functools import partial

from host.catalog.draw import Draw
from host.catalog.entry import FLOAT, USUAL, Entry, with_types
from predictor import Value
from predictor.builder import Network
from predictor.graph import Constant, Quantization, Shape, Tensor, constant


def reduced(draw: Draw, spatial: float) -> tuple[Shape, list[int]]:
    """A shape and some of its axes, which with the chance `spatial` are an image's height and width."""
    if draw.chance(spatial):
        shape, axes = draw.image(), [1, 2]
    elif draw.chance(0.12):  # a few branches or frames, stacked in order to be combined
        batch, *rest = draw.shape(ranks=(2, 3, 4))
        shape, axes = (batch, draw.size(2, 8), *rest), [1]
    else:
        shape = draw.shape(ranks=(2, 3, 3, 3, 4, 4))
        last, any_one = len(shape) - 1, draw.randrange(len(shape))
        axes = list(
            draw.pick({(last,): 5, (any_one,): 3, tuple(range(min(any_one, 1), len(shape))): 1, (last - 1,): 2})
        )
    return shape, axes


def _reduce(spatial: float, operator: str, net: Network, draw: Draw) -> None:
    shape, axes = reduced(draw, spatial)
    net.apply(operator, draw.feed(net, shape), constant(axes), keep_dims=draw.chance(0.6))


def _classes(net: Network, draw: Draw) -> Value:
    """Scores for one item, for each anchor or pixel, or for each pair of tokens."""
    if draw.chance(0.3):
        tokens = draw.tokens()
        return draw.feed(net, (1, draw.size(1, 12), tokens, tokens))
    classes = draw.choice((draw.size(2, 100), draw.size(2, 2000)))
    rows = 1 if draw.chance(0.3) else draw.size(2, 4e6 / classes)
    side = max(int(rows**0.5), 1)
    return draw.feed(net, draw.choice(((rows, classes), (1, rows, classes), (1, side, side, classes))))


def _along_last(operator: str, net: Network, draw: Draw) -> None:
    net.activate(_classes(net, draw), operator)


def _position(operator: str, net: Network, draw: Draw) -> None:
    x, wide = _classes(net, draw), draw.chance(0.5)
    axis = len(x.shape) - 1 if draw.chance(0.7) or x.shape[1] == 1 else 1
    net.apply(
        operator, x, constant(axis), dtype="int64" if wide else "int32", output_type=4 if wide else 2, **draw.modes()
    )


def _top(net: Network, draw: Draw) -> None:
    x = draw.feed(net, (draw.choice((1, draw.size(1, 1000))), draw.size(10, 50_000)))
    net.apply("TOPK_V2", x, constant(draw.size(1, min(x.channels, 300))))
    with_types(net, x.tensor.dtype, "int32")


def _cumulative(net: Network, draw: Draw) -> None:
    x = draw.feed(net, draw.shape(1e6))
    net.apply("CUMSUM", x, constant(draw.randrange(len(x.shape))))


def _response(net: Network, draw: Draw) -> None:
    x = draw.feed(net, draw.image(high=1e6))
    net.apply("LOCAL_RESPONSE_NORMALIZATION", x, radius=draw.choice((2, 2, 5)), bias=1.0, alpha=1e-4, beta=0.75)


def _detection(net: Network, draw: Draw) -> None:
    anchors, classes = draw.typical(300, 2500, 40_000), draw.choice((draw.size(1, 20), draw.size(10, 100)))
    per_class = draw.chance(0.15)
    options = {
        "max_detections": draw.choice((10, 10, 20, 25, 100)),
        "max_classes_per_detection": 1,
        "detections_per_class": 100,
        "use_regular_nms": per_class,
        "nms_score_threshold": draw.choice((1e-8, 1e-8, 0.3)),
        "nms_iou_threshold": 0.6,
        "num_classes": classes,
        **{"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0},
    }
    if draw.precision == "uint8":
        scales = Quantization(0.02, 128), Quantization(1 / 256)
        priors = Tensor((anchors, 4), "uint8", Constant(low=5, high=255), scales[1])
        boxes = net.input(1, anchors, 4, dtype="uint8", quantization=scales[0])
        scores = net.input(1, anchors, classes + 1, dtype="uint8", quantization=scales[1])
    else:
        priors = Tensor((anchors, 4), "float32", Constant(low=0.02, high=1))
        boxes, scores = net.input(1, anchors, 4), net.input(1, anchors, classes + 1)
    net.apply("TFLite_Detection_PostProcess", boxes, scores, priors, **options)


REDUCTION_TERMS = (
    "in",
    "runs inner:C",
    "runs leftover",
    "runs",
    "out:C",
    "in rank",
    "in along_first",
    "out along_first",
)
_ROW_TERMS = ("runs inner:C", "runs")
_DETECTION_TERMS = (
    "anchors classes",
    "anchors",
    "anchors detections",
    "anchors classes detections",
    "classes detections",
)

ENTRIES = [
    Entry("MEAN", partial(_reduce, 0.45, "MEAN"), REDUCTION_TERMS, (*USUAL, "int32"), 0.02),
    Entry("SUM", partial(_reduce, 0.2, "SUM"), REDUCTION_TERMS, (*USUAL, "int32"), 0.003),
    Entry("REDUCE_MAX", partial(_reduce, 0.2, "REDUCE_MAX"), REDUCTION_TERMS, (*USUAL, "int32")),
    Entry("REDUCE_MIN", partial(_reduce, 0.2, "REDUCE_MIN"), REDUCTION_TERMS, ("float32", "int8")),
    Entry("REDUCE_PROD", partial(_reduce, 0, "REDUCE_PROD"), REDUCTION_TERMS, ("float32", "int32"), 0.0001),
    *(
        Entry(name, partial(_reduce, 0, name), REDUCTION_TERMS, ("bool",), 0.0001)
        for name in ("REDUCE_ANY", "REDUCE_ALL")
    ),
    Entry("ARG_MAX", partial(_position, "ARG_MAX"), REDUCTION_TERMS, ("float32", "int8", "uint8", "int32"), 0.003),
    Entry("ARG_MIN", partial(_position, "ARG_MIN"), REDUCTION_TERMS, ("float32", "int8"), 0.0002),
    Entry("SOFTMAX", partial(_along_last, "SOFTMAX"), _ROW_TERMS, USUAL, 0.03),
    Entry("LOG_SOFTMAX", partial(_along_last, "LOG_SOFTMAX"), _ROW_TERMS, ("float32", "int8")),
    Entry(
        "L2_NORMALIZATION", partial(_along_last, "L2_NORMALIZATION"), _ROW_TERMS, ("float32", "int8", "uint8"), 0.0002
    ),
    Entry("TOPK_V2", _top, ("in", "runs", "out channels", "out"), ("float32", "int8", "uint8", "int32"), 0.0005),
    Entry("CUMSUM", _cumulative, REDUCTION_TERMS, ("float32", "int32"), 0.0001),
    Entry("LOCAL_RESPONSE_NORMALIZATION", _response, ("out", "out radius", "runs"), FLOAT, 0.0002),
    Entry("TFLite_Detection_PostProcess", _detection, _DETECTION_TERMS, ("float32", "uint8"), 0.006),
]
