"""Every operator in the formats' schemas is priced by a default sweep, or is on the manual's list with its reason."""

import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
from onnx_models import onnx

from predictor import Target
from predictor.operators import ONCE_ONLY, OPERATORS, is_onnx_only
from predictor.readers.onnx_rules import CONTRIB_DOMAIN, DEFINED_BY_OTHERS, RULES
from predictor.readers.tflite_options import OPERATOR_NAMES
from predictor.stand_ins import stand_ins
from tests.files import families

onnxruntime = pytest.importorskip("onnxruntime")

PAGE = (Path(__file__).parent.parent / "docs/operators.md").read_text()
ROWS = [
    line.split("|")[2:4] for line in PAGE.partition("## What a sweep does not price")[2].splitlines() if "|" in line
]
TFLITE_LIST, ONNX_LIST = (re.findall("`(.+?)`", " ".join(column)) for column in zip(*ROWS))
# The reader follows these, or works them out, so that none of them is ever a kernel.
NO_KERNELS = {"IF", "STABLEHLO_COMPOSITE", "DENSIFY", "SHAPE", "RANK", "BROADCAST_ARGS", *ONCE_ONLY}
ORT = Target(runtime="onnxruntime", model_format="onnx", channel_block=8)


def unlisted(names, listed):
    return sorted(name for name in names if not any(fnmatchcase(name, pattern) for pattern in listed))


def test_every_tflite_builtin_is_swept_or_listed():
    newest = pytest.importorskip("ai_edge_litert.schema_py_generated").BuiltinOperator
    builtins = {*OPERATOR_NAMES.values(), *(name for name in vars(newest) if name.isupper())}
    swept = {each.entry.operator for each in families()}
    assert unlisted(builtins - swept - NO_KERNELS, TFLITE_LIST) == []
    assert unlisted(swept, TFLITE_LIST) == sorted(swept)


def test_every_operator_of_the_onnx_standard_has_a_rule_or_is_listed():
    names = {f"{schema.domain}.{schema.name}".lstrip(".") for schema in onnx.defs.get_all_schemas()}
    followed = {*RULES, *DEFINED_BY_OTHERS, "If", "Loop", "Scan"}
    assert unlisted(names - followed, ONNX_LIST) == []
    assert unlisted(followed, ONNX_LIST) == sorted(followed)


def test_every_operator_that_onnx_runtimes_own_tools_write_has_a_rule_or_is_listed():
    from onnxruntime.capi import _pybind_state

    contributed = {each.name for each in _pybind_state.get_all_operator_schema() if each.domain == CONTRIB_DOMAIN}
    package = Path(onnxruntime.__file__).parent
    sources = [*package.glob("quantization/**/*.py"), *package.glob("transformers/fusion_*.py")]
    made = {name for path in sources for name in re.findall(r'make_node\(\s*"(\w+)"', path.read_text())}
    written = contributed & made | {name for name in contributed if name.startswith("QLinear")} - {"QLinearReduceMean"}
    assert {"MatMulNBits", "MultiHeadAttention", "QLinearAdd"} <= written
    assert unlisted((f"{CONTRIB_DOMAIN}.{name}" for name in written - RULES.keys()), ONNX_LIST) == []


def test_every_operator_that_keeps_its_onnx_name_is_swept():
    swept = {each.name for each in families(target=ORT)}
    for operator in filter(is_onnx_only, OPERATORS):
        names = [f"{operator}/{dtype}" for dtype in ("float32", "int32", "uint32", "uint8", "bool")]
        assert swept & {*names, *(other for name in names for other in stand_ins(name))}, operator
