"""Each package imports only what its place in the design allows."""

import ast
import re
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from graphlib import TopologicalSorter

ROOT = Path(__file__).parent.parent
PACKAGES = ("protocol", "device_agent", "predictor", "host")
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
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*.py"):
            assert not set(imports(path)) & (banned | ({"device_agent"} if package == "host" else set())), path


def modules():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in paths}


def imported_modules(path, known):
    """Those of lathost's own that the file imports anywhere: in a function, or only for its type annotations, too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in known)
        elif isinstance(node, ast.ImportFrom):
            start = path.relative_to(ROOT).parts[: -node.level] if node.level else ()
            module = ".".join([*start, *filter(None, [node.module])])
            named = (f"{module}.{alias.name}" for alias in node.names)
            yield from (name if name in known else module for name in named if module in known)


def import_graph(group_of):
    """Between the groups that `group_of` puts the modules in."""
    known, graph = modules(), defaultdict(set)
    for name, path in known.items():
        graph[group_of(name)] |= set(map(group_of, imported_modules(path, known))) - {group_of(name)}
    return graph


def folder_of(module):
    return ".".join(module.split(".")[:2])


@pytest.mark.parametrize("group_of", [str, folder_of], ids=["files", "folders"])
def test_no_imports_run_in_a_circle(group_of):
    TopologicalSorter(import_graph(group_of)).prepare()  # its error names the circle


def test_each_folder_of_the_host_imports_only_from_the_rows_below_it_in_the_manual():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Folder in `host/`")[2].partition("\n\n")[0]
    rows = [re.findall(r"`(\w+)/`", line.split("|")[1]) for line in table.splitlines()[2:]]
    depth = {f"host.{folder}": index for index, row in enumerate(rows) for folder in row}
    assert {f"host.{path.parent.name}" for path in (ROOT / "host").glob("*/__init__.py")} == depth.keys()
    assert {path.stem for path in (ROOT / "host").glob("*.py")} == {"__init__", "__main__", "launch", "cli"}
    graph = import_graph(folder_of)
    upwards = [
        (folder, other)
        for folder in depth
        for other in graph[folder]
        if other.startswith("host.") and depth.get(other, -1) <= depth[folder]
    ]
    assert upwards == []


def test_no_code_compares_a_name_with_a_runtimes_or_a_formats():
    names = {"tflite", "onnx", "ort", "nnmeter-ir", "onnxruntime", "openvino", "tensorrt", "cuda"}
    own = ("device_agent.runtimes.", "predictor.lowering.onnx_runtimes")
    found = [
        f"{module}:{node.lineno}"
        for module, path in modules().items()
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Compare) and not module.startswith(own)
        if any(isinstance(each, ast.Constant) and each.value in names for each in ast.walk(node))
    ]
    assert found == []
