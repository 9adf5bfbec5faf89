"""The predictor file: its specification, its schema, another language's reading of it, and damaged copies."""

import dataclasses
import json
import math
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from caps import capped
from jsonschema import Draft202012Validator
from known import block, known_predictor

from host.catalog.draw import Draw
from host.catalog.planar import call_of
from host.networks.zoo import ARCHITECTURES, architecture
from host.pages.report import report
from predictor import Network, Predictor, PredictorFileError, Target
from predictor.context import Cache, Context
from predictor.fusion import FORMS, FusionRule
from predictor.latency import Correction, KernelModel, Region, Split, TimedLayers
from predictor.operators import quantities
from predictor.storage import MAX_FILE_BYTES
from tests.files import families

ROOT = Path(__file__).parent.parent
SPECIFICATION = (ROOT / "docs" / "format.md").read_text("utf-8")
SCHEMA = json.loads((ROOT / "docs" / "predictor.schema.json").read_text())


def with_every_feature():
    tree = Split("depth", 16, Region((0, 1), (90, 0.5), 0.02), Region((1,), (0.7,), 0.05))
    corrections = {(136, 1): Correction((1000, 90_000), (0.8, 1.3)), (8, 1): Correction((10,), (2.0,))}
    terms = "", "rows:7 filters:16 patch"
    conv = KernelModel(terms, tree, {"depth": (10, 64)}, 9, 0.03, 1.02, ("filters", "window"), corrections)
    conv = dataclasses.replace(conv, layers=TimedLayers(("filters", "window", "bytes"), ((8, 1, 10, 0.25, 0.5),)))
    kernels = {name: model for name, model in known_predictor().kernels.items() if re.match("(DEP|ADD|RELU).*32", name)}
    context = Context(0.001, -0.002, (Cache(65536, 0.02, 0.03), Cache(110_000, 0.1, 0.0)), 0.03, 2.0, launch_ms=0.1)
    context = dataclasses.replace(context, traffic_bytes_per_ms=2e6)
    held_out = {"count": 2, "hits": 0.5, "mean_error": 0.1, "pairs_ms": [[1.0, 1.1], [2, 3]]}
    evidence = {"networks": held_out, "swept_s": 9, "temperature_c": [40, 50], "shares": {"ADD/float32": 0.1}}
    evidence |= {"unsupported": ["POW/int8"], "swept_at": "2027-01-01", "memory_bytes": 2**30}
    kernels["CONV_2D/float32"] = conv
    return known_predictor(kernels=kernels, context=context, hot_slowdown=1.4, evidence=evidence)


# Keys in the same files that are options or attributes.
NOT_QUANTITIES = (
    "antialias",
    "left_window_size",
    "right_window_size",
    "auto_pad",
    "axis",
    "bits",
    "dilations",
    "keep_dims",
    "mode",
    "select_last_index",
    "strides",
)


def test_the_specification_defines_every_quantity():
    draw = Draw(0)
    ops = [node.op for family in families() for node in family.sample(draw)[0].nodes]
    known = {name for op in (*ops, call_of(1, 1)) for name in quantities(op)}
    for path in (ROOT / "predictor" / "operators").glob("*.py"):  # for the operators that only other runtimes have
        known.update(*map(re.compile(r'(?:[{,]\s*|quantities\[)"([a-z_]+)"(?::|\] =)').findall, [path.read_text()]))
    section = SPECIFICATION.partition("## Quantities")[2].partition("## Evidence")[0]
    defined = re.findall(r"`(\w+)`", "".join(re.findall(r"^\| [^|]*", section, re.M)))
    assert len(known) > 70 and known - {*defined, "inner", "runs", *NOT_QUANTITIES} == set()


def test_the_specification_and_the_schema_have_every_field():
    kinds = {"target": Target, "context": Context, "fusion": FusionRule, "family": KernelModel}
    fields = {name: [field.name for field in dataclasses.fields(kind)] for name, kind in kinds.items()}
    fields |= {"cache": Cache._fields, "region": Region._fields, "correction": ("match", *Correction._fields)}
    for name, expected in fields.items():
        assert set(SCHEMA["$defs"][name]["properties"]) == set(expected)
        assert [field for field in expected if not re.search(rf"[`.]{field}`", SPECIFICATION)] == []
    assert SCHEMA["$defs"]["fusion"]["properties"]["form"]["enum"] == list(FORMS)
    assert set(SCHEMA["properties"]) == set(json.loads(known_predictor().to_json()))


def test_a_swept_file_fits_the_schema_and_is_written_back_unchanged(swept):
    Draft202012Validator.check_schema(SCHEMA)
    for text in ((swept / "predictor.json").read_text(), with_every_feature().to_json()):
        Draft202012Validator(SCHEMA).validate(json.loads(text))
        assert Predictor.from_json(text).to_json() == text


def test_the_javascript_example_gives_pythons_answers(swept, tmp_path):
    node = shutil.which("node") or pytest.skip("node is not installed")
    real = Predictor.load(swept / "predictor.json")
    cases = [(real, architecture(name, precision)) for name in ARCHITECTURES for precision in ("float32", "int8")]
    cases += [(with_every_feature(), block(hidden)) for hidden in (2, 136, 300)]
    compared = 0
    for predictor, graph in cases:
        found = predictor.predict(graph, partial=True)
        if found.unmeasured:  # a short sweep on a busy machine may not reach every family
            continue
        kernels = [{"family": each.family, "quantities": quantities(each.node.op)} for each in found.kernels]
        (tmp_path / "model.json").write_text(
            json.dumps({"kernels": kernels}).replace("true", "1").replace("false", "0")
        )
        (tmp_path / "predictor.json").write_text(predictor.to_json())
        command = [node, ROOT / "docs" / "examples" / "evaluate.mjs", "predictor.json", "model.json"]
        answer = json.loads(subprocess.check_output(command, cwd=tmp_path))
        assert answer.pop("kernel_ms") == pytest.approx([each.latency_ms for each in found.kernels], rel=1e-9)
        assert answer == pytest.approx(
            {key: getattr(found, key) for key in ("latency_ms", "low_ms", "high_ms")}, rel=1e-9
        )
        compared += 1
    assert compared > 4


@pytest.mark.parametrize(("filters", "side", "is_priced"), [(136, 10, True), (136, 40, False), (128, 10, False)])
def test_a_family_that_was_never_swept_prices_only_its_timed_layers_in_both_languages(
    tmp_path, filters, side, is_priced
):
    node = shutil.which("node") or pytest.skip("node is not installed")
    predictor, net = with_every_feature(), Network()
    name = "CONV_2D/float32"
    predictor.kernels[name] = dataclasses.replace(predictor.kernels[name], corrected_only=True)
    graph = net.graph(net.conv(net.input(1, side, side, 8), filters))
    assert bool(Predictor.from_json(predictor.to_json()).predict(graph, partial=True).unmeasured) != is_priced
    numbers = {key: float(value) for key, value in quantities(graph.nodes[0].op).items()}
    (tmp_path / "model.json").write_text(json.dumps({"kernels": [{"family": name, "quantities": numbers}]}))
    (tmp_path / "predictor.json").write_text(predictor.to_json())
    command = [node, ROOT / "docs" / "examples" / "evaluate.mjs", "predictor.json", "model.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode == 0, "was not measured" in done.stderr) == (is_priced, not is_priced)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"ns":[0.7]', '"ns":[NaN]', r"kernels.CONV_2D/float32.tree\[3\].ns\[0\] must be a finite number"),
        ('"scale":1.02', '"scale":-1', "kernels.CONV_2D/float32.scale must not be negative"),
        ('"swept_s":9', '"swept_s":1e999', "evidence.swept_s must be a finite number"),
        ('"terms":[1]', '"terms":[2]', "names a term that is not listed"),
        ("rows:7", "__import__('os')", r"terms\[1\] must be quantities"),
        ('"version":1', '"version":2', "Upgrade lathost"),
        ('"invoke_ms"', '"other"', "context.invoke_ms is missing"),
        ('"swept_s":9', '"deep":' + "[" * 500 + "]" * 500, "nested too deeply"),
        ('"swept":{"depth"', '"swept":{' + "".join(f'"q{n}":[0,1],' for n in range(999)) + '"depth"', "more than 64"),
        ("\n}\n}", "", "not complete JSON"),
        ('"version":1', '"version":1' + " " * MAX_FILE_BYTES, "too large"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_refused_by_name(old, new, message):
    text = with_every_feature().to_json()
    assert text.count(old) == 1
    with pytest.raises(PredictorFileError, match=message):
        Predictor.from_json(text.replace(old, new))


ODD = [
    0,
    1,
    -1,
    2,
    0.5,
    5e-324,
    1e-300,
    1e18,
    -1e18,
    1e19,
    10**400,
    math.nan,
    math.inf,
    None,
    True,
    "",
    "rows",
    "\ud800",
]
ODD += ["bytes " * 8, "in:999999999", "fused", "shared", "ADD/float32", [], {}, [[]], [0, 0], [1e18, 1e18], ["a", "b"]]


def slots(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from slots(value[key])


def damaged(document, rng):
    for _ in range(rng.choice((1, 1, 2, 4))):
        every = list(slots(document))
        (container, key), (other, other_key) = rng.choice(every), rng.choice(every)
        if rng.random() < 0.1:
            del container[key]
        else:
            like = [each for each in ODD if isinstance(each, str) == isinstance(container[key], str)]
            container[key] = json.loads(
                json.dumps(rng.choice([other[other_key], rng.choice(ODD), *rng.sample(like, 3)]))
            )
    return document


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_a_damaged_file_is_refused_or_gives_finite_predictions(seed):
    rng, text, loaded = random.Random(seed), with_every_feature().to_json(), 0
    schema = Draft202012Validator(SCHEMA)
    with capped():
        for attempt in range(1200):
            data = bytearray(json.dumps(damaged(json.loads(text), rng)).encode())
            if attempt % 8 == 0:
                data[rng.randrange(len(data))] = rng.randrange(256)
            try:
                predictor = Predictor.from_json(bytes(data))
                found = predictor.predict(block(), partial=True)
            except PredictorFileError as error:
                assert len(str(error)) < 1000
                continue
            loaded += 1
            assert 0 < found.low_ms <= found.latency_ms <= found.high_ms < math.inf
            assert all(kernel.latency_ms is not None or found.unmeasured for kernel in found.kernels)
            assert all(0 < hint.saving < 1.001 for hint in predictor.hints(found))
            assert Predictor.from_json(predictor.to_json()).predict(block(), partial=True) == found
            if loaded % 6 == 0:
                schema.validate(json.loads(data))
                report(predictor, [("model", found)], {}).encode()
    assert loaded > 100
