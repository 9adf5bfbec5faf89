"""Real agents, relays and tiny models, for the tests and benchmarks of the wire."""

import json
import queue
import re
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import flatbuffers
import tflite

from protocol import Fill, Job

ROOT = Path(__file__).parent.parent


def one_operator(operator="ADD", size=64, weights=None, copies=None):
    """The pieces of a model y = operator(x, w) on `size` floats. With `copies`, w is TILE's multiplier."""
    b = flatbuffers.Builder()

    def table(kind, **fields):
        getattr(tflite, f"{kind}Start")(b)
        for name, value in fields.items():
            getattr(tflite, f"{kind}Add{name}")(b, value)
        return b.EndObject()

    def vector(items, put=b.PrependUOffsetTRelative):
        b.StartVector(4, len(items), 4)
        for item in reversed(items):
            put(item)
        return b.EndVector()

    def ints(*items):
        return vector(items, b.PrependInt32)

    def tensor(name, length, buffer=0, kind=tflite.TensorType.FLOAT32):
        return table("Tensor", Name=b.CreateString(name), Shape=ints(length), Buffer=buffer, Type=kind)

    start = 1024
    w = tensor("w", 1, 1, tflite.TensorType.INT32) if copies else tensor("w", size, 1)
    weights = struct.pack("<i", copies) if copies else weights or Fill(size, "float32", 1.0, 2.0)
    graph = table(
        "SubGraph",
        Tensors=vector([tensor("x", size), w, tensor("y", size * (copies or 1))]),
        Inputs=ints(0),
        Outputs=ints(2),
        Operators=vector([table("Operator", Inputs=ints(0, 1), Outputs=ints(2))]),
    )
    code = getattr(tflite.BuiltinOperator, operator, tflite.BuiltinOperator.CUSTOM)
    custom = {"CustomCode": b.CreateString(operator)} if code == tflite.BuiltinOperator.CUSTOM else {}
    codes = vector([table("OperatorCode", DeprecatedBuiltinCode=code, BuiltinCode=code, **custom)])
    buffers = vector([table("Buffer"), table("Buffer", Offset=start, Size=4 if copies else 4 * size)])
    b.Finish(table("Model", Version=3, OperatorCodes=codes, Subgraphs=vector([graph]), Buffers=buffers), b"TFL3")
    return bytes(b.Output()).ljust(start, b"\0"), weights


def quick_jobs(count, burst_ms=0.1, **fields):
    model = one_operator()
    return [Job(n, model, **{"burst_ms": burst_ms, "max_runs": 1_000_000, **fields}) for n in range(count)]


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def lathost(*args, prefix=(), **options):
    command = [*prefix, sys.executable, "-m", "host", *map(str, args)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def listed_devices(prefix=()):
    return json.loads(lathost("devices", "--json", prefix=prefix, check=True).stdout)


class RunningAgent:
    """`python -m device_agent`, as its owner starts it."""

    def __init__(self, state, *args, launcher=(sys.executable, "-m", "device_agent"), bind="127.0.0.1", cwd=ROOT):
        self.state, self.port, self._cwd = Path(state), 0, cwd
        self._command = [*map(str, launcher), "--state", str(state), "--bind", bind, *args]
        self.start()

    def start(self):
        command = [*self._command, "--port", str(self.port)]
        self.process = subprocess.Popen(command, cwd=self._cwd, stdout=subprocess.PIPE, text=True)
        self.port = int(self.process.stdout.readline().rpartition(":")[2])
        self.code = json.loads((self.state / "agent.json").read_text())["code"]
        self.spec = f"127.0.0.1:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def worker(self):
        """Its worker's process ID, or None."""
        for task in Path(f"/proc/{self.process.pid}/task").iterdir():
            with suppress(OSError, IndexError):
                return int((task / "children").read_text().split()[0])
        return None

    def memory_bytes(self, field="VmRSS"):
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) << 10

    def has_run_anything(self):
        return any(self.state.glob("scratch-*/journal"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


class Relay:
    """A bad network in front of a loopback port. `alter(data, offset, upstream)` may change what passes."""

    def __init__(self, port, delay_s=0.0, alter=None):
        self.port, self._delay_s, self.alter = port, delay_s, alter
        self.captured = {True: bytearray(), False: bytearray()}  # by whether it went to the agent
        self._sockets, self._muted = [], set()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.spec = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        for end in list(self._sockets):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mute(self):
        """Open connections go silent without closing, as when Wi-Fi drops."""
        self._muted.update(self._sockets)

    def _accept(self):
        with suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", self.port))
                except OSError:
                    near.close()
                    continue
                self._sockets += [near, far]
                for source, sink in ((near, far), (far, near)):
                    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    flight = queue.SimpleQueue()
                    threading.Thread(target=self._take, args=(source, flight, source is near), daemon=True).start()
                    threading.Thread(target=self._deliver, args=(sink, flight), daemon=True).start()

    def _take(self, source, flight, upstream):
        offset = 0
        with suppress(OSError):
            while data := source.recv(1 << 18):
                self.captured[upstream] += data
                flight.put((time.monotonic(), self.alter(data, offset, upstream) if self.alter else data))
                offset += len(data)
        flight.put((time.monotonic(), None))

    def _deliver(self, sink, flight):
        with suppress(OSError):
            while True:
                sent, data = flight.get()
                time.sleep(max(0, sent + self._delay_s / 2 - time.monotonic()))
                if sink in self._muted:
                    return
                if data is None:
                    return sink.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._sockets.append(self._listener)
        self.cut()
        for end in self._sockets:
            end.close()
