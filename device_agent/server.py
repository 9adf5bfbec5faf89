"""Accepts connections and lets in only those that prove the pairing code. All that a stranger can reach is here."""

from __future__ import annotations

import secrets
import socket
import ssl
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from device_agent.agent import Agent, hang_up
from protocol import FrameReader, ProtocolError, frame
from protocol.limits import HANDSHAKE_S, MAX_STRANGER_FRAME_BYTES, VERSION
from protocol.messages import Challenge, Hello, Proof, Refusal, StartTls
from protocol.pairing import NONCE_BYTES, Transcript

# Each costs a thread and a TLS state: together a few megabytes.
MAX_STRANGERS = 64


def listen(bind: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in bind else socket.AF_INET
    return socket.create_server((bind, port), family=family, backlog=256, dualstack_ipv6=bind == "::")


@dataclass(eq=False)
class _Stranger:
    handle: socket.socket  # a second handle on the connection, which survives its wrapping in TLS
    address: str
    deadline: float
    steps: int = 0


class Server:
    def __init__(self, listener: socket.socket, agent: Agent) -> None:
        self._listener, self._agent = listener, agent
        self._strangers: list[_Stranger] = []
        self._lock = threading.Lock()
        # The host shows a fresh self-signed certificate; the proofs vouch for it.
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._tls.check_hostname = False
        self._tls.verify_mode = ssl.CERT_NONE
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3

    def serve_forever(self) -> None:
        while True:
            self._listener.settimeout(1.0 if self._strangers else None)
            try:
                connection, peer = self._listener.accept()
                stranger = _Stranger(connection.dup(), peer[0], time.monotonic() + HANDSHAKE_S)
            except OSError:  # the timeout, or a peer that has already left
                self._evict()
                continue
            with self._lock:
                self._strangers.append(stranger)
            self._evict()
            self._agent.yield_to_clock()
            threading.Thread(target=self._attend, args=(connection, stranger), daemon=True).start()

    def _evict(self) -> None:
        """A full house never turns a newcomer away, or idle connections could lock a paired host out."""
        with self._lock:
            leaving = [stranger for stranger in self._strangers if stranger.deadline < time.monotonic()]
            if not leaving and len(self._strangers) > MAX_STRANGERS:
                crowd = Counter(stranger.address for stranger in self._strangers)
                busiest = crowd.most_common(1)[0][0]
                theirs = [stranger for stranger in self._strangers if stranger.address == busiest]
                # Of that address's older half, the one that has got least far.
                leaving = [min(theirs[: len(theirs) // 2 + 1], key=lambda stranger: stranger.steps)]
            for stranger in leaving:
                self._strangers.remove(stranger)
                hang_up(stranger.handle)

    def _attend(self, connection: socket.socket, stranger: _Stranger) -> None:
        with stranger.handle, suppress(OSError, EOFError, ProtocolError):
            try:
                with connection:
                    tunnel, reader = self._handshake(connection, stranger)
            finally:
                with self._lock, suppress(ValueError):
                    self._strangers.remove(stranger)
            with tunnel:
                self._agent.serve(tunnel, reader, stranger.handle)

    def _handshake(self, connection: socket.socket, stranger: _Stranger) -> tuple[ssl.SSLSocket, FrameReader]:
        connection.settimeout(HANDSHAKE_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        clear = FrameReader(MAX_STRANGER_FRAME_BYTES)

        def read_clear(size: int) -> bytes:
            data = connection.recv(size)
            self._agent.yield_to_clock()
            return data

        if clear.pull(read_clear, Hello).version != VERSION:
            connection.sendall(frame(Hello(VERSION)))
            raise ProtocolError("another version")
        stranger.steps += 1
        connection.sendall(frame(Hello(VERSION)) + frame(self._agent.card()))
        clear.pull(read_clear, StartTls)
        stranger.steps += 1
        tunnel = self._tls.wrap_socket(connection)
        try:
            stranger.steps += 1
            reader, nonce = FrameReader(MAX_STRANGER_FRAME_BYTES), secrets.token_bytes(NONCE_BYTES)
            tunnel.sendall(frame(Challenge(nonce)))
            proof = reader.pull(tunnel.recv, Proof)
            identity = self._agent.identity()
            transcript = Transcript(identity.id, tunnel.getpeercert(binary_form=True) or b"", nonce, proof.nonce)
            if not transcript.proves(proof.mac, identity.code, "host"):
                tunnel.sendall(frame(Refusal("wrong pairing code")))
                raise ProtocolError("wrong pairing code")
            tunnel.sendall(frame(Proof(nonce, transcript.mac(identity.code, "agent"))))
        except BaseException:
            tunnel.close()
            raise
        return tunnel, reader
