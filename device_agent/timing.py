"""Runs one job in the worker: load, first run, warm-up, timed burst."""

from __future__ import annotations

import ctypes
from contextlib import suppress
from pathlib import Path
from time import perf_counter_ns
from typing import Any, Callable

from device_agent import contention, hardware, values
from device_agent.runtimes import Config, Model, Reported, Runtime
from protocol import ITEM_BYTES, Fill, Job, Ports, Result, RuntimeOptions, piece_bytes
from protocol.limits import MAX_MODEL_BYTES, MAX_REPLY_BYTES, MAX_RUNS

# A model is in memory as its file and as the runtime's repacked weights; an input, as our array and its tensor.
_COPIES = 2
# Less than this is not worth a look at /proc/meminfo, which costs as much as a small kernel.
_SURELY_FITS_BYTES = 16 << 20
_MAX_ERROR_CHARS = 600


def run_job(job: Job, runtime: Runtime, options: RuntimeOptions, config: Config, uploads: Path) -> Result:
    started = perf_counter_ns()
    try:
        _admit(job)
        found = _measure(job, runtime, options, config, uploads)
    except MemoryError:
        found = {"error": "skipped: it needs more memory than the device has free"}
    except Exception as error:  # a runtime may raise anything, and it must cost only this job
        found = {"error": describe_error(runtime, error)}
    return Result(job.id, total_ns=perf_counter_ns() - started, **found)


def describe_error(runtime: Runtime, error: Exception) -> str:
    message = str(error) or f"silent {type(error).__name__} in the runtime"
    return " ".join(runtime.explain(message).split())[:_MAX_ERROR_CHARS]


def _admit(job: Job) -> None:
    size = 0
    for piece in job.pieces():
        if isinstance(piece, Fill) and (piece.dtype not in ITEM_BYTES or piece.count < 0 or piece.low > piece.high):
            raise ValueError(f"the job has an impossible {piece}")
        size += piece_bytes(piece)
    if size > MAX_MODEL_BYTES:
        raise ValueError(f"the model and its inputs are over the limit of {MAX_MODEL_BYTES >> 30} GiB")
    if job.min_runs > MAX_RUNS:
        raise ValueError(f"a job is limited to {MAX_RUNS} runs")
    needed_bytes = _COPIES * size + job.activation_bytes
    if needed_bytes < _SURELY_FITS_BYTES:
        return
    free = hardware.available_memory_bytes()
    if free is not None and needed_bytes > free:
        _return_free_heap()
        free = hardware.available_memory_bytes() or 0
        if needed_bytes > free:
            raise ValueError(f"skipped: it needs about {needed_bytes >> 20} MiB of memory and {free >> 20} MiB is free")


def _measure(job: Job, runtime: Runtime, options: RuntimeOptions, config: Config, uploads: Path) -> dict[str, Any]:
    baseline_bytes = _reset_peak_memory() if job.want_memory else None
    content = values.join(job.model, uploads)
    started = perf_counter_ns()
    model = (runtime.load_once if job.comes_again else runtime.load)(content, job.signature, options, config)
    load_ns = perf_counter_ns() - started
    if job.ports_only:
        return {"ports": None if isinstance(model, Reported) else _ports(model)}
    if isinstance(model, Reported):
        if job.inputs or job.want_outputs:
            raise ValueError(f"the runtime {options.runtime} chooses its own inputs and returns no outputs")
        samples_ns = model.samples_ns
        return {"samples_ns": samples_ns, "first_run_ns": samples_ns[0], "load_ns": max(load_ns - sum(samples_ns), 0)}
    inputs = values.input_values(model.inputs, job.inputs, uploads)
    started = perf_counter_ns()
    model.set_inputs(inputs)
    loaded = perf_counter_ns()
    own_ns = model.invoke()
    first_run_ns = perf_counter_ns() - loaded
    self_timed = type(own_ns) is int
    found: dict[str, Any] = {
        "load_ns": load_ns + loaded - started,
        "first_run_ns": own_ns if self_timed else first_run_ns,
    }
    if job.want_outputs:
        # Those of the first run: a model with state gives others after it, depending on how many runs fit.
        outputs = model.outputs()
        if sum(output.nbytes for output in outputs.values()) > MAX_REPLY_BYTES - (8 << 20):
            raise ValueError(f"the outputs do not fit a reply of {MAX_REPLY_BYTES >> 20} MiB")
        found["outputs"] = {name: values.to_array(output) for name, output in outputs.items()}
    if job.warmup_runs or job.warmup_ms:
        _burst(model.invoke, self_timed, job.warmup_runs, MAX_RUNS, job.warmup_ms)
    if baseline_bytes is not None:  # before the burst, whose samples would count too
        found["peak_memory_bytes"] = max(0, (_own_memory("VmHWM") or 0) - baseline_bytes)
    before = contention.read_clocks(options.threads)
    found["samples_ns"] = _burst(model.invoke, self_timed, job.min_runs, min(job.max_runs, MAX_RUNS), job.burst_ms)
    lost_core = contention.lost_core(before, contention.read_clocks(options.threads), found["samples_ns"], self_timed)
    found["disturbed"] = lost_core or not hardware.is_pinned(options.cores)
    found["fallback_ops"] = model.fallback_ops()
    return found


def _ports(model: Model) -> Ports:
    outputs = model.output_ports() if hasattr(model, "output_ports") else ()
    return Ports(tuple(model.inputs), tuple(outputs))


def _burst(invoke: Callable[[], Any], self_timed: bool, min_runs: int, max_runs: int, ms: float) -> tuple[int, ...]:
    samples: list[int] = []
    clock = perf_counter_ns
    deadline = clock() + int(ms * 1e6)
    for done in range(1, max_runs + 1):
        start = clock()
        own_ns = invoke()
        end = clock()
        samples.append(own_ns if self_timed else end - start)
        if end >= deadline and done >= min_runs:
            break
    return tuple(samples)


def _return_free_heap() -> None:
    with suppress(AttributeError, OSError, TypeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


def _reset_peak_memory() -> int | None:
    _return_free_heap()
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _own_memory("VmRSS")


def _own_memory(key: str) -> int | None:
    return hardware.kilobyte_field("proc/self/status", key)
