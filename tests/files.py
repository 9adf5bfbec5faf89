"""Graphs as model files and as jobs, in a format given by name."""

from host.backends import backend_of
from predictor import Target
from predictor.lowering import lowering_for
from predictor.precision import PRECISIONS


def backend_for(model_format="tflite"):
    return backend_of(Target(model_format=model_format))


def write_model(graph, model_format):
    return backend_for(model_format).write(graph)


def graph_job(graph, model_format, *burst, **named):
    return backend_for(model_format).job(graph, *burst, **named)


def lower(graph, target, rules=()):
    return lowering_for(target, rules)(graph)


def families(precisions=PRECISIONS, target=None):
    return backend_of(target or Target()).families(precisions)
