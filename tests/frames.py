"""One example of every message, and seeded ways to spoil them."""

import random
import socket
from contextlib import suppress

import msgpack

from host.devices.link import LINK_ERRORS, Address, Link, _fresh_tls
from protocol import Array, Condition, DeviceInfo, Fill, Job, Result, RuntimeInfo, RuntimeOptions, Upload, frame
from protocol import messages as m
from protocol.limits import VERSION

_RUNTIME = RuntimeInfo("tflite", "ai-edge-litert", "2.0", "tflite", ("cpu",))
_ARRAY = Array("int8", (2, 2), b"abcd")
_PIECES = (b"head", Fill(9, "float32", -1.0, 1.0, 3), Upload(b"h" * 32, 5))
EXAMPLES = [
    m.Hello(VERSION),
    m.Card("id", "pi", "Raspberry Pi 4", 4, ("tflite 2.0",), None, False),
    m.StartTls(),
    m.Challenge(b"n" * 16),
    m.Proof(b"n" * 16, b"m" * 32),
    m.Claim("user@host", b"token"),
    m.Welcome(DeviceInfo("id", "pi", "Pi", "A72", "aarch64", (0, 1), (1,), 1 << 32, runtimes=(_RUNTIME,)), Condition()),
    m.Busy("user@host", 1.5),
    m.Refusal("no"),
    m.Probe("tflite"),
    _RUNTIME,
    m.Run(RuntimeOptions(cores=(0,), settings={"a": "b"}), (Job(1, _PIECES, inputs={"x": _ARRAY}, signature="s"),)),
    m.Missing((b"h" * 32,)),
    m.Chunk(b"h" * 32, b"data", True),
    m.Working(),
    Result(1, (5, 1 << 40), outputs={"y": _ARRAY}, fallback_ops=0),
    Condition(51.5, True, 1_500_000, 0.5, 1 << 30, False),
    m.Runtimes((_RUNTIME,)),
]
_ODD = [None, True, -1, (1 << 64) - 1, float("nan"), "", "x" * 300, b"", [], {}, {"a": []}, msgpack.ExtType(1, b"")]
_BOMBS = [
    b"\x91" * 3000,
    b"\xdd\xff\xff\xff\xff",
    b"\xdf\x7f\xff\xff\xff",
    b"\xc6\xff\xff\xff\xff",
    b"\xdc\x0f\0" * 900,
]


def malformed_frames(count, seed):
    rng, payloads = random.Random(seed), [frame(message)[4:] for message in EXAMPLES]
    for _ in range(count):
        payload, way = bytearray(rng.choice(payloads)), rng.randrange(7)
        if way == 0:
            payload = rng.randbytes(rng.randrange(64))
        elif way == 1:
            payload = payload[: rng.randrange(len(payload))]
        elif way == 2:
            payload[rng.randrange(len(payload)) :] = rng.choice(_BOMBS)
        elif way == 3:
            for _ in range(rng.randint(1, 3)):
                payload[rng.randrange(len(payload))] ^= rng.randint(1, 255)
        elif way < 6:
            tree = node = msgpack.unpackb(payload)
            place = 1
            while isinstance(node[place], list) and node[place] and rng.random() < 0.9:
                node, place = node[place], rng.randrange(len(node[place]))
            node[place] = rng.choice(_ODD)
            payload = msgpack.packb(tree)
        yield (rng.getrandbits(rng.choice((8, 14, 32))) if way == 6 else len(payload)).to_bytes(4, "big") + payload


def pester(port, count, seed):
    """Sends an agent malformed frames as a stranger: first thing, after the greeting, in place of TLS, inside TLS."""
    tls, openings = _fresh_tls()[0], [b"", frame(m.Hello(VERSION)), frame(m.Hello(VERSION)) + frame(m.StartTls())]
    for number, data in enumerate(malformed_frames(count, seed)):
        if number % 10:
            end = socket.create_connection(("127.0.0.1", port), 30)
            data = openings[number % 3] + data
        else:
            end = open_tunnel(port, tls)
        with end, suppress(ConnectionError, *(() if number % 10 else LINK_ERRORS)):
            end.sendall(data)
            with suppress(OSError):  # it may have hung up already
                end.shutdown(socket.SHUT_WR)
            while end.recv(4096):
                pass


def open_tunnel(port, tls):
    """A stranger's TLS connection, with the agent's challenge waiting in it."""
    link = Link(Address("127.0.0.1", port), 30)
    link.send(m.StartTls())
    return tls.wrap_socket(link._socket, server_side=True)
