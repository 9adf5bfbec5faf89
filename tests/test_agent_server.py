"""Strangers get nothing run, and paired hosts get through."""

import socket
import ssl
import sys
import threading
from contextlib import ExitStack, suppress

import pytest
from agents import Relay, RunningAgent, one_operator, quick_jobs
from frames import open_tunnel, pester

from device_agent.server import MAX_STRANGERS
from host.devices import open_device
from host.devices.link import LINK_ERRORS, Address, Link, WrongCode, _fresh_tls
from host.system.errors import UserError
from protocol import FrameReader, Job, RuntimeOptions, frame
from protocol import messages as m
from protocol.limits import VERSION
from protocol.pairing import Transcript, new_code

OPTIONS = RuntimeOptions()
RUN = frame(m.Claim("stranger", b"t")) + frame(m.Run(RuntimeOptions(cores=(0,)), tuple(quick_jobs(1))))


@pytest.fixture(scope="module")
def shared_agent(tmp_path_factory):
    with RunningAgent(tmp_path_factory.mktemp("agent")) as running:
        yield running


@pytest.fixture
def agent(shared_agent, monkeypatch):
    monkeypatch.setenv("LATHOST_PAIRING_CODE", shared_agent.code)
    (shared_agent.state / "scratch-0/journal").unlink(missing_ok=True)
    return shared_agent


def assert_nothing_ran_and_it_still_serves(agent):
    assert not agent.has_run_anything()
    with open_device(agent.spec) as device:
        assert device.run(OPTIONS, quick_jobs(1))[0].samples_ns
    assert agent.has_run_anything()


def drain(end):
    received = b""
    with suppress(ConnectionError, ssl.SSLError):
        while data := end.recv(4096):
            received += data
    return received


def fake_agent(behave):
    """Greets one host like an agent, opens its tunnel and hands that to `behave`."""
    listener = socket.create_server(("127.0.0.1", 0))

    def serve():
        with listener, listener.accept()[0] as end, suppress(*LINK_ERRORS):
            reader = FrameReader(4096)
            reader.pull(end.recv, m.Hello)
            end.sendall(frame(m.Hello(VERSION)) + frame(behave.card))
            reader.pull(end.recv, m.StartTls)
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
            with tls.wrap_socket(end) as tunnel:
                behave(tunnel, reader)

    threading.Thread(target=serve, daemon=True).start()
    return Link(Address(*listener.getsockname()), 30)


def card_of(agent):
    link = Link(Address("127.0.0.1", agent.port), 30)
    link.close()
    return link.card


def test_a_wrong_or_missing_code_runs_nothing(agent, monkeypatch):
    for code, cause in ((new_code(), "does not match"), ("", "not paired")):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=cause):
            patch.setenv("LATHOST_PAIRING_CODE", code)
            open_device(agent.spec).__enter__()
    assert_nothing_ran_and_it_still_serves(agent)


def test_skipping_the_proof_runs_nothing(agent):
    with socket.create_connection(("127.0.0.1", agent.port), 30) as clear:
        clear.sendall(frame(m.Hello(VERSION)) + RUN)
        drain(clear)
    with open_tunnel(agent.port, _fresh_tls()[0]) as tunnel:
        tunnel.sendall(RUN)
        drain(tunnel)
    assert_nothing_ran_and_it_still_serves(agent)


def test_a_replayed_proof_is_refused_even_with_the_same_certificate(agent):
    tls, certificate = _fresh_tls()
    proof, answers = None, []
    for _ in range(2):
        with open_tunnel(agent.port, tls) as tunnel:
            reader = FrameReader(4096)
            transcript = Transcript(card_of(agent).id, certificate, reader.pull(tunnel.recv, m.Challenge).nonce, b"n")
            proof = proof or m.Proof(b"n", transcript.mac(agent.code, "host"))
            tunnel.sendall(frame(proof))
            answers.append(type(reader.pull(tunnel.recv, m.Proof, m.Refusal)))
    assert answers == [m.Proof, m.Refusal]


def test_a_replayed_recording_runs_nothing(agent):
    with Relay(agent.port) as relay, open_device(relay.spec) as device:
        device.run(OPTIONS, quick_jobs(1))
    (agent.state / "scratch-0/journal").unlink()
    with socket.create_connection(("127.0.0.1", agent.port), 30) as end:
        greeting = len(frame(m.Hello(VERSION)) + frame(m.StartTls()))
        end.sendall(relay.captured[True][:greeting])
        while b"\x16\x03" not in end.recv(4096):  # until the agent starts TLS
            pass
        end.sendall(relay.captured[True][greeting:])
        drain(end)
    assert_nothing_ran_and_it_still_serves(agent)


def test_a_fake_agent_cannot_echo_the_hosts_proof(agent):
    def echo(tunnel, reader):
        tunnel.sendall(frame(m.Challenge(b"n" * 16)))
        tunnel.sendall(frame(reader.pull(tunnel.recv, m.Proof)))

    echo.card = card_of(agent)
    with pytest.raises(WrongCode):
        fake_agent(echo).secure(agent.code)


def test_a_relay_that_opens_the_tunnel_is_refused(agent):
    def forward(near, near_reader):
        with open_tunnel(agent.port, _fresh_tls()[0]) as far:
            far_reader = FrameReader(4096)
            near.sendall(frame(far_reader.pull(far.recv, m.Challenge)))
            far.sendall(frame(near_reader.pull(near.recv, m.Proof)))
            near.sendall(frame(far_reader.pull(far.recv, m.Proof, m.Refusal)))

    forward.card = card_of(agent)
    with pytest.raises(WrongCode):
        fake_agent(forward).secure(agent.code)
    assert_nothing_ran_and_it_still_serves(agent)


def test_a_relay_that_alters_a_byte_gets_nothing_run(agent, monkeypatch):
    def attempt(spec):
        link = Link(Address("127.0.0.1", int(spec.partition(":")[2])), 30)
        try:
            link.secure(agent.code)
            link.send_frame(RUN)
            link.receive(m.Welcome)
            link.receive(object)
        finally:
            link.close()

    with Relay(agent.port) as relay:
        attempt(relay.spec)
        length = len(relay.captured[True])
        assert agent.has_run_anything()
        (agent.state / "scratch-0/journal").unlink()
        monkeypatch.setattr("host.devices.link.SILENCE_S", 1.0)  # an altered length leaves both ends waiting
        for target in (6, 30, 200, 500, length - 1100, length - 500, length - 50):

            def flip(data, offset, upstream, target=target):
                at = target - offset
                return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] if upstream and 0 <= at < len(data) else data

            relay.alter = flip
            with pytest.raises(LINK_ERRORS):
                attempt(relay.spec)
    assert_nothing_ran_and_it_still_serves(agent)


def test_a_capture_holds_neither_model_nor_code_and_a_model_goes_up_once(agent):
    secret = b"private weights!" * 20_000
    job = Job(0, one_operator(size=len(secret) // 4, weights=secret))
    with Relay(agent.port) as relay:
        for _ in range(2):
            with open_device(relay.spec) as device:
                assert all(result.samples_ns for result in device.run(OPTIONS, [job, job]))
    assert len(secret) < len(relay.captured[True]) < 1.1 * len(secret)
    for plain in (b"private", b"TFL3", agent.code.encode(), agent.code.replace("-", "").encode()):
        assert plain not in relay.captured[True] + relay.captured[False]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
def test_malformed_frames_run_nothing_in_bounded_memory(agent):
    before = agent.memory_bytes()
    pester(agent.port, 1500, seed=1)
    assert agent.memory_bytes("VmHWM") < before + (16 << 20)
    assert_nothing_ran_and_it_still_serves(agent)


def test_idle_strangers_cannot_lock_a_host_out_and_are_dropped(agent):
    with ExitStack() as stack:
        address = ("127.0.0.1", agent.port)
        idle = [stack.enter_context(socket.create_connection(address, 5)) for _ in range(3 * MAX_STRANGERS)]
        assert_nothing_ran_and_it_still_serves(agent)
        assert drain(idle[0]) == b""


def test_another_protocol_version_is_named(agent, monkeypatch):
    monkeypatch.setattr("host.devices.link.VERSION", VERSION + 1)
    with pytest.raises(UserError, match=f"speaks protocol {VERSION}, and this lathost speaks {VERSION + 1}"):
        card_of(agent)


def test_the_local_agent_is_closed_to_other_users():
    with open_device() as device, pytest.raises(WrongCode):
        assert device._link.address.host == "127.0.0.1"
        assert device._route._code not in " ".join(device._route._process.args)
        Link(device._link.address, 30).secure(new_code())


def test_a_second_host_is_told_who_has_the_device(agent, monkeypatch):
    monkeypatch.setenv("LOGNAME", "first-user")
    with open_device(agent.spec) as device:
        assert card_of(agent).busy
        with pytest.raises(UserError, match="in use by first-user@"):
            open_device(agent.spec).__enter__()
        assert device.run(OPTIONS, quick_jobs(1))[0].samples_ns and device.reconnects == 0
