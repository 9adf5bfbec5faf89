"""Each package imports only what its place in the design allows."""

import ast
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
RUNTIMES = {"ai_edge_litert", "tflite_runtime", "onnxruntime", "openvino"}
ALLOWED = {
    "protocol": {"protocol", "msgpack"},
    "device_agent": {"device_agent", "protocol", "numpy", "zeroconf", "ifaddr"},
    "device_agent/runtimes": {"device_agent", "protocol", "numpy", *RUNTIMES},
    "predictor": {"numpy"},
    "predictor/readers": {"numpy", "tflite", "flatbuffers", "onnx", "google"},
}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.split(".")[0]


@pytest.mark.parametrize("package", ["protocol", "device_agent", "predictor"])
def test_the_packages_for_boards_and_apps_import_little_and_parse_on_python_3_8(package):
    for path in (ROOT / package).rglob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))
        allowed = ALLOWED.get("/".join(path.relative_to(ROOT).parts[:2]), ALLOWED[package])
        assert set(imports(path)) - sys.stdlib_module_names - allowed == set(), path


def test_the_protocol_does_no_input_or_output():
    assert not {"socket", "ssl", "os", "pathlib"} & {
        name for p in (ROOT / "protocol").glob("*.py") for name in imports(p)
    }


def test_the_host_reaches_the_agent_only_as_a_process_and_nothing_uses_pickle_or_a_framework():
    banned = {"pickle", "tensorflow", "torch", "sklearn", "scipy"}
    for package in ("protocol", "device_agent", "predictor", "host"):
        for path in (ROOT / package).rglob("*.py"):
            assert not set(imports(path)) & (banned | ({"device_agent"} if package == "host" else set())), path
