"""Predicts a neural network's latency on a device from one JSON file. This is the library's whole public face.

Predictor.load("pi4.json").predict("model.tflite").latency_ms
"""

from .builder import Network
from .building import Value
from .errors import LathostError, ModelError, PredictorFileError, UnmeasuredError
from .forms import FormHint
from .graph import Graph
from .hints import Hint
from .kernel import Kernel
from .memory import Activation, Memory
from .prediction import Prediction
from .predictor import Predictor
from .readers import read_model
from .target import Target

__all__ = [
    "Activation",
    "FormHint",
    "Graph",
    "Hint",
    "Kernel",
    "LathostError",
    "Memory",
    "ModelError",
    "Network",
    "Prediction",
    "Predictor",
    "PredictorFileError",
    "Target",
    "UnmeasuredError",
    "Value",
    "read_model",
]
