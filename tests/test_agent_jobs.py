"""Jobs on the real runtime, through a real local agent."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from agents import one_operator, quick_jobs

from device_agent import values
from host.devices import open_device
from host.system.errors import UserError
from protocol import ITEM_BYTES, Array, Fill, Job, RuntimeOptions
from protocol.limits import MAX_JOBS

OPTIONS = RuntimeOptions()
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")


@pytest.fixture(scope="module")
def device():
    with open_device() as opened:
        yield opened


def corpus_model(name):
    if "LATHOST_CORPUS" not in os.environ:
        pytest.skip("LATHOST_CORPUS is not set")
    return (Path(os.environ["LATHOST_CORPUS"], "models", name + ".tflite").read_bytes(),)


def output_of(result):
    assert result.error is None
    return np.frombuffer(result.outputs["y"].data, np.float32)


def test_the_device_describes_itself_and_keeps_its_id(device):
    assert device.runtime("tflite").package in ("ai-edge-litert", "tflite-runtime")
    assert set(device.info.big_cores) <= set(device.info.cores) and device.info.memory_bytes > 1 << 26
    with open_device() as again:
        assert again.info == device.info


def test_the_local_agent_runs_under_another_python_or_says_why_not(device):
    other_spelling = os.path.join(os.path.dirname(sys.executable), ".", os.path.basename(sys.executable))
    with open_device(python=other_spelling) as other:
        assert other.runtime("tflite") == device.runtime("tflite")
    with pytest.raises(UserError, match="cannot run no-such-python"):
        open_device(python="no-such-python").__enter__()


def test_given_inputs_and_fills_reach_the_model(device):
    x = np.arange(64, dtype=np.float32)
    job = Job(7, one_operator(weights=Fill(64, "float32", 2, 2)), inputs={"x": Array("float32", (64,), x.tobytes())})
    (result,) = device.run(OPTIONS, [replace(job, want_outputs=True)])
    assert result.id == 7 and (output_of(result) == x + 2).all()
    assert result.total_ns > result.load_ns + result.first_run_ns + sum(result.samples_ns)


def test_default_inputs_are_positive_and_a_given_shape_resizes(device):
    job = Job(0, one_operator(weights=Fill(64, "float32", 0, 0)), want_outputs=True)
    plain, resized = device.run(
        OPTIONS, [job, replace(job, inputs={"x": Array("float32", (3, 64), Fill(192, "float32", 1, 1))})]
    )
    assert 0.05 <= output_of(plain).min() < output_of(plain).max() < 1
    assert resized.outputs["y"].shape == (3, 64)


def test_the_accelerated_path_is_used_and_its_leftovers_are_counted(device):
    results = device.run(OPTIONS, [Job(0, one_operator("ADD")), Job(1, one_operator("FLOOR_MOD"))])
    assert [result.fallback_ops for result in results] == [0, 1]


def test_a_burst_keeps_to_its_bounds(device):
    (job,) = quick_jobs(1)
    least, most, timed = device.run(
        OPTIONS,
        [replace(job, burst_ms=0, min_runs=5), replace(job, burst_ms=9e3, max_runs=9), replace(job, burst_ms=20)],
    )
    assert (len(least.samples_ns), len(most.samples_ns)) == (5, 9) and timed.total_ns >= 20e6


def test_more_jobs_than_one_request_holds_come_back_in_order(device):
    jobs = quick_jobs(MAX_JOBS + 5, burst_ms=0)
    assert [(result.id, result.error) for result in device.run(OPTIONS, jobs)] == [(job.id, None) for job in jobs]


def test_large_literal_weights_and_inputs_arrive_whole(device):
    w, x = np.random.default_rng(0).random((2, 300_000), np.float32)
    inputs = {"x": Array("float32", x.shape, x.tobytes())}
    job = Job(0, one_operator(size=len(w), weights=w.tobytes()), inputs=inputs, want_outputs=True)
    assert (output_of(device.run(OPTIONS, [job])[0]) == x + w).all()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model": (b"not a model at all",)}, "not a TFLite model"),
        ({"model": one_operator("edgetpu-custom-op")}, "Edge TPU"),
        ({"model": one_operator("Mine")}, "custom operator Mine"),
        ({"model": (Fill(1, "object", 0, 1),)}, "impossible"),
        ({"model": (Fill(1 << 40, "int8", 0, 1),)}, "over the limit"),
        ({"signature": "nope"}, "no signature 'nope'"),
        ({"inputs": {"z": Array("float32", (1,), b"1234")}}, "it takes x (float32 [64])"),
        ({"inputs": {"x": Array("int8", (64,), bytes(64))}}, "must be float32, not int8"),
        pytest.param({"activation_bytes": 1 << 50}, "MiB is free", marks=linux_only),
    ],
)
def test_a_bad_job_names_its_cause_and_costs_only_itself(device, change, cause, capfd):
    first, job, last = quick_jobs(3)
    before, bad, after = device.run(OPTIONS, [first, replace(job, **change), last])
    assert cause in bad.error and not bad.samples_ns
    assert before.samples_ns and after.samples_ns
    assert capfd.readouterr() == ("", "")


def test_a_truncated_model_costs_only_itself(device):
    if device.runtime("tflite").package == "tflite-runtime":
        pytest.skip("it verifies no model, and may fill all free memory before it fails")
    cut, after = device.run(OPTIONS, [Job(0, (one_operator()[0][:200],)), *quick_jobs(1)])
    assert "damaged" in cut.error and after.samples_ns


def test_a_hung_job_costs_only_itself(device):
    first, job, last = quick_jobs(3)
    hang = replace(job, model=one_operator(size=1 << 20), min_runs=1_000_000, timeout_s=0.2)
    before, hung, after = device.run(OPTIONS, [first, hang, last])
    assert "did not finish within 0.2 s" in hung.error and before.samples_ns and after.samples_ns


@linux_only
def test_peak_memory_follows_the_model(device):
    jobs = [Job(0, one_operator("TILE", 1024, copies=copies), want_memory=True) for copies in (10_000, 2)]
    large, small = (result.peak_memory_bytes for result in device.run(OPTIONS, jobs))
    assert 38e6 < large < 60e6 and small < 10e6


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("audio_preprocessor_signal_ops", "TFLite Micro"),
        ("keyword_scrambled_8bit_svdf", "crashed (SIG"),
        ("mobilenet_v1_025_128_edgetpu", "Edge TPU"),
        ("person_detect_ethos_u", "Ethos-U"),
        ("person_detect_int8", "invalid quantisation"),
        ("whitespace_tokenizer_flex", "Flex operator"),
    ],
)
def test_an_unrunnable_model_names_its_cause(device, name, cause):
    bad, good = device.run(OPTIONS, [Job(0, corpus_model(f"unrunnable/{name}")), *quick_jobs(1)])
    assert cause in bad.error and good.samples_ns and device.reconnects == 0


def test_a_signature_picks_the_entry_point(device):
    model = corpus_model("hard/lyra_quantizer_multi_signature")
    encode, decode = device.run(OPTIONS, [Job(0, model, signature=s, want_outputs=True) for s in ("encode", "decode")])
    assert "int32" in {array.dtype for array in encode.outputs.values()}
    assert {array.dtype for array in decode.outputs.values()} == {"float32"}


def test_an_unknown_runtime_lists_those_there_are(device):
    with pytest.raises(UserError, match=r"Available there: .*tflite"):
        device.runtime("../nope")


def test_cores_default_to_the_last_big_ones_and_bad_ones_are_refused(device):
    assert device.resolve(OPTIONS).cores == device.info.big_cores[-1:]
    for bad, cause in [
        (RuntimeOptions(threads=len(device.info.cores) + 1), "threads need as many cores"),
        (RuntimeOptions(threads=2, cores=device.info.cores[:1] * 2), "threads need as many cores"),
        (RuntimeOptions(cores=(9999,)), "no usable core 9999"),
        (RuntimeOptions(threads=0), "0 threads"),
    ]:
        with pytest.raises(UserError, match=cause):
            device.resolve(bad)


@pytest.mark.parametrize("dtype", ITEM_BYTES)
def test_a_fill_has_its_length_range_and_seed(dtype):
    high = 1 if dtype == "bool" else 100
    for count in (0, 1, 16380, 16381, 50_000):
        made, same, other = (values.join([Fill(count, dtype, 0, high, seed)], Path()) for seed in (1, 1, 2))
        assert len(made) == count * ITEM_BYTES[dtype] and made == same
    numbers = np.frombuffer(made, dtype).real
    assert made != other and 0 <= numbers.min() <= 0.01 * high and 0.99 * high <= numbers.max() <= high


def test_filled_floats_are_never_denormal():
    numbers = np.frombuffer(values.join([Fill(20_000, "float16", -1e-3, 1e-3)], Path()), np.float16)
    assert np.abs(numbers).min() >= np.finfo(np.float16).tiny
