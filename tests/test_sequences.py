"""Named dimensions, and a decoder's cache at any length."""

import json
from pathlib import Path

import numpy as np
import pytest
from known import lathost
from onnx_models import onnx, onnx_of

from predictor import ModelError, read_model

pytest.importorskip("onnxruntime")


def decoder():
    """One step of attention over a cache, with the names that Optimum gives its dimensions."""
    text = """
    step (float[batch, sequence_length, 64] x, float[batch, past_length, 64] past, float[batch, total] mask)
        => (float[batch, sequence_length, 64] y, float[batch, total, 64] present) {
        fresh = MatMul (x, w)
        present = Concat <axis = 1> (past, fresh)
        keys = Transpose <perm = [0, 2, 1]> (present)
        scores = MatMul (x, keys)
        masked = Add (scores, mask)
        shares = Softmax (masked)
        y = MatMul (shares, present)
    }"""
    model = onnx.load_from_string(onnx_of(text, w=(64, 64)))
    model.graph.input[2].type.tensor_type.shape.dim[1].dim_param = "past_length + sequence_length"
    return model.SerializeToString()


def shapes_of(graph):
    return {port.name: port.tensor.shape for port in graph.inputs}


@pytest.mark.parametrize("past", [0, 1, 300])
def test_a_named_dimension_is_set_in_every_input_that_has_it_and_in_sums(past):
    graph = read_model(decoder(), {"sequence_length": (2,), "past_length": (past,)})
    assert shapes_of(graph) == {"x": (1, 2, 64), "past": (1, past, 64), "mask": (1, past + 2)}
    assert dict(graph.tensors())[graph.outputs[1]].shape == (1, past + 2, 64)


def test_one_inputs_whole_shape_settles_the_names_in_it():
    graph = read_model(decoder(), {"x": (3, 1, 64), "past_length": (7,)})
    assert shapes_of(graph) == {"x": (3, 1, 64), "past": (3, 7, 64), "mask": (3, 8)}


def test_the_error_lists_all_missing_dimensions_with_options_that_work():
    with pytest.raises(ModelError, match="dimensions: sequence_length, past_length\n") as caught:
        read_model(decoder())
    given = (word.split("=") for word in str(caught.value).split() if "=" in word)
    assert read_model(decoder(), {name: (int(size),) for name, size in given}).nodes


def test_the_error_lists_every_input_whose_dimensions_have_no_names():
    model = onnx_of("m (float[1, ?] a, float[1, ?] b) => (float[1, ?] y) { y = Add (a, b) }")
    with pytest.raises(ModelError, match="--shape a=1x224 --shape b=1x224"):
        read_model(model)


def test_a_named_dimension_takes_one_number():
    with pytest.raises(ModelError, match="past_length is one dimension, not 1x8"):
        read_model(decoder(), {"sequence_length": (1,), "past_length": (1, 8)})


@pytest.mark.parametrize("flag", [0, 1])
def test_a_flag_given_as_a_shape_decides_a_branch(flag):
    text = """m (float[8, 8] x, bool[1] use_cache) => (float[8, 8] y) {
        y = If (use_cache) <then_branch = a () => (float[8, 8] t) { t = Exp (x) },
                            else_branch = b () => (float[8, 8] e) { e = Neg (x) }> }"""
    assert [node.op.type for node in read_model(onnx_of(text), {"use_cache": (flag,)}).nodes] == [["NEG", "EXP"][flag]]


def test_a_decoder_is_predicted_and_measured_with_an_empty_and_a_long_cache(swept_onnx, at_any_pace, tmp_path, capsys):
    model = Path(tmp_path, "decoder.onnx")
    model.write_bytes(decoder())
    times = []
    for past in (0, 4000):
        shapes = "--shape", "sequence_length=1", "--shape", f"past_length={past}"
        status, out, _ = lathost(capsys, "validate", swept_onnx / "predictor.json", model, *shapes, "--json")
        (row,) = json.loads(out)["models"]
        times.append((row["predicted_ms"], row["measured_ms"]))
        assert status == 0
    assert np.all(np.greater(times[1], 3 * np.array(times[0])))
