"""The benchmarks behind docs/benchmarks.md. `python -m scripts.benchmarks` lists them.

Each is a module of this package with these names:

PARTS          its functions by name. Each returns the Table that the page shows as NAME/part, or None.
configure      adds its options to a parser.
DEFAULT_PARTS  the parts that run when none is named, if not all of them.
set_up         makes what every part is given from the arguments, if the parts do not take the arguments themselves.
"""

from importlib import import_module
from types import ModuleType

BENCHMARKS = {
    "accuracy": "One sweep's error on real models, beside nn-Meter and a FLOPs + bytes line",
    "conditions": "Sweeps that are short, threaded, slow, disturbed or shared between two boards",
    "onnx": "The error of ONNX Runtime and OpenVINO predictors, and the fusions that they found",
    "exports": "The error on what PyTorch and the quantisers write today, for each runtime",
    "operators": "Each operator's shapes and time, judged by the ONNX standard's own tests",
    "attributes": "Which ONNX attributes change a time, and whether lathost prices only the others",
    "readers": "ONNX and nn-Meter IR files against a TFLite predictor, and the cost of reading them",
    "slow-compiler": "Sweeps of simulated accelerators that take seconds to compile a model",
    "boards": "`adapt --from` on MLPerf's published timings of real boards",
    "phones": "`fit --from`, `adapt --from` and the fusion rule on published timings of real phones",
    "commands": "The time and memory of each command",
    "library": "The library's speed and memory, beside nn-Meter's",
    "choices": "Whether a search's ranking and the hints hold on the device",
    "agent": "The agent's overhead and memory, and what strangers can do to it",
    "network": "Sweeps over a slow link, and through cut links, crashes and reboots",
    "arm": "A sweep of the bundled agent on emulated 64-bit ARM",
    "suites": "False alarms and planted faults in a suite of real models",
    "history": "The time of `lathost history` on a year of results",
    "tuning": "The tuner on real models, checked on samples that it never saw",
    "tuning-search": "The tuner's search against trying every mix",
}


def load(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name.replace('-', '_')}")
