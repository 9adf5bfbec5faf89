"""One connection to an agent: the greeting, the TLS tunnel, the proofs, then messages."""

from __future__ import annotations

import datetime
import secrets
import socket
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from host.system.errors import UserError
from protocol import FrameReader, ProtocolError, frame
from protocol.limits import CHUNK_BYTES, MAX_REPLY_BYTES, MAX_STRANGER_FRAME_BYTES, SILENCE_S, VERSION
from protocol.messages import Card, Challenge, Hello, Proof, Refusal, StartTls, Working
from protocol.pairing import NONCE_BYTES, Transcript

# Everything that means "this connection is no good", as opposed to an answer from the agent.
LINK_ERRORS = (OSError, EOFError, ProtocolError)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class WrongCode(Exception):
    """The two ends do not hold the same pairing code, or someone sits between them."""


class Link:
    """Opens in the clear, far enough to have the agent's `card`."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self.address = address
        self._socket = socket.create_connection(address, timeout_s)
        self._reader = FrameReader(MAX_STRANGER_FRAME_BYTES)
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.send(Hello(VERSION))
            version = self._pull(Hello).version
            if version != VERSION:
                raise UserError(
                    f"the agent at {address} speaks protocol {version}, and this lathost speaks {VERSION}",
                    "Copy a new agent to the device (lathost bundle), or install the same version on both.",
                )
            self.card: Card = self._pull(Card)
        except BaseException:
            self.close()
            raise

    def secure(self, code: str) -> None:
        """Opens the tunnel, in which each end proves that it knows `code`. A link that fails here is closed."""
        try:
            self._prove(code)
        except BaseException:
            self.close()
            raise

    def _prove(self, code: str) -> None:
        context, certificate = _fresh_tls()
        self._socket.settimeout(SILENCE_S)
        self.send(StartTls())
        self._socket = context.wrap_socket(self._socket, server_side=True)
        self._reader = FrameReader(MAX_STRANGER_FRAME_BYTES)  # nothing sent in the clear may count as sent inside
        challenge, nonce = self._pull(Challenge), secrets.token_bytes(NONCE_BYTES)
        transcript = Transcript(self.card.id, certificate, challenge.nonce, nonce)
        self.send(Proof(nonce, transcript.mac(code, "host")))
        answer = self._pull(Proof, Refusal)
        if isinstance(answer, Refusal) or not transcript.proves(answer.mac, code, "agent"):
            raise WrongCode
        self._reader.limit_bytes = MAX_REPLY_BYTES

    def send(self, message: object) -> None:
        self.send_frame(frame(message))

    def send_frame(self, data: bytes) -> None:
        # In parts, because the timeout covers a whole call.
        for start in range(0, len(data), CHUNK_BYTES):
            self._socket.sendall(memoryview(data)[start : start + CHUNK_BYTES])

    def receive(self, *expected: type) -> Any:
        """The next message that is not a heartbeat."""
        while isinstance(message := self._pull(Working, *expected), Working):
            pass
        return message

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is waiting for results
        self._socket.close()

    def _pull(self, *expected: type) -> Any:
        return self._reader.pull(self._socket.recv, *expected)


def _fresh_tls() -> tuple[ssl.SSLContext, bytes]:
    """The host takes TLS's server role, because only it has a library that can make a certificate."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError as error:  # left out on machines that are usually boards
        raise UserError("a host needs the cryptography package", "Run: pip install cryptography") from error

    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.timezone.utc)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "lathost")])
    builder = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now, now)
    certificate = builder.sign(key, hashes.SHA256())
    # The ssl module reads keys from files only, so this one touches the disk encrypted.
    password, pem = secrets.token_hex(16).encode(), serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "tunnel.pem")
        path.write_bytes(secret + certificate.public_bytes(pem))
        context.load_cert_chain(path, password=password)
    return context, certificate.public_bytes(serialization.Encoding.DER)
