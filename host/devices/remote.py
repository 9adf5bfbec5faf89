"""From what the user typed to a proved link: `host:port`, or the name of a paired or advertising agent."""

from __future__ import annotations

import ipaddress
from contextlib import suppress
from dataclasses import replace

from host.devices import pairings
from host.devices.discovery import answers_to, discover, label
from host.devices.link import LINK_ERRORS, Address, Link, WrongCode
from host.devices.pairings import Pairing
from host.system.errors import UserError
from host.system.terminal import printable
from protocol.limits import DEFAULT_PORT, HANDSHAKE_S
from protocol.messages import Card
from protocol.pairing import tidy_code

# For a remembered address, which may be stale: discovery is the better use of any more time.
_QUICK_S = 1.0


class RemoteAgent:
    def __init__(self, spec: str) -> None:
        self._spec = spec
        self._proved: Pairing | None = None

    def connect(self) -> Link:
        """The first call finds out which device is meant; later ones reach that same device, wherever it is now."""
        if self._proved is None:
            link, self._proved = self._first_link()
            return link
        link = self._find_again(self._proved)
        try:
            link.secure(self._proved.code)
        except WrongCode:
            raise _code_refused(self._spec) from None
        self._proved = replace(self._proved, address=link.address)
        return link

    def close(self) -> None:
        """The agent is its owner's to stop."""

    def _first_link(self) -> tuple[Link, Pairing]:
        known, given = pairings.load(), pairings.codes_from_environment()
        link = _reach(self._spec, known)
        stored = known.get(link.card.id)
        codes = [*([stored.code] if stored else []), *given]
        if not codes:
            link.close()
            raise UserError(
                f"{self._spec} is not paired with this host",
                f"With the code that its agent prints: lathost pair {self._spec} CODE",
            )
        for attempt, code in enumerate(codes):
            link = Link(link.address, HANDSHAKE_S) if attempt else link
            with suppress(WrongCode):
                link.secure(code)
                proved = Pairing(link.card.id, link.card.name, link.address, code)
                if stored and stored.code == code and stored != proved:
                    with suppress(UserError):  # only a shortcut for next time
                        pairings.save(proved)
                return link, proved
        raise _code_refused(self._spec)

    def _find_again(self, device: Pairing) -> Link:
        by_name = _explicit_address(self._spec) is None
        if link := _link_to(device, 2 * _QUICK_S if by_name else HANDSHAKE_S):
            return link
        for sighting in discover([], until_id=device.id) if by_name else ():
            if sighting.card.id == device.id and (link := _link_to(replace(device, address=sighting.address))):
                return link
        raise ConnectionError(f"it no longer answers at {device.address}")


def pair(spec: str, typed_code: str) -> Card:
    """Stores the code once both ends have proved it."""
    if spec == "local":
        raise UserError("local needs no pairing", "Use it as it is: lathost sweep")
    try:
        code = tidy_code(typed_code)
    except ValueError as error:
        raise UserError(str(error), "On the device, `python -m device_agent --show-code` prints it.") from None
    # Not by a stored name: the device meant may be a new one that has taken it.
    link = _reach(spec, pairings.load(), trust_stored_name=False)
    try:
        link.secure(code)
    except WrongCode:
        raise _code_refused(spec) from None
    except LINK_ERRORS as error:
        raise UserError(f"the link to {spec} failed: {error}", "Check the network and try again.") from error
    link.close()
    pairings.save(Pairing(link.card.id, link.card.name, link.address, code))
    return link.card


def _reach(spec: str, known: dict[str, Pairing], trust_stored_name: bool = True) -> Link:
    address = _explicit_address(spec)
    if address is None:
        named = [pairing for pairing in known.values() if answers_to(spec, pairing.name, pairing.id)]
        meant = named[0] if trust_stored_name and len(named) == 1 else None
        if meant and (link := _link_to(meant, _QUICK_S)):
            return link
        address = _search(spec, named, meant)
    try:
        return Link(address, HANDSHAKE_S)
    except (UnicodeError, *LINK_ERRORS) as error:
        raise UserError(
            f"no lathost agent answers at {address}: {getattr(error, 'strerror', None) or error}",
            "Check the address, and that `python -m device_agent` is running there.",
        ) from error


def _search(spec: str, named: list[Pairing], meant: Pairing | None) -> Address:
    live = discover([pairing.address for pairing in named], until_id=meant.id if meant else None)
    matches = [sighting for sighting in live if answers_to(spec, sighting.card.name, sighting.card.id)]
    matches = [sighting for sighting in matches if meant and sighting.card.id == meant.id] or matches
    if len(matches) == 1:
        return matches[0].address
    if matches:
        choices = ", ".join(f"{label(match.card.name, match.card.id)} ({match.address})" for match in matches)
        raise UserError(f"{len(matches)} devices are called {spec}", f"Say which: {printable(choices)}")
    if "." in spec:
        return Address(spec, DEFAULT_PORT)
    others = f"; found: {printable(', '.join(sighting.card.name for sighting in live))}" if live else ""
    raise UserError(
        f"no device called {spec} answers{others}",
        f"Start `python -m device_agent` on it. If this network blocks mDNS, give its address: HOST:{DEFAULT_PORT}",
    )


def _link_to(device: Pairing, timeout_s: float = HANDSHAKE_S) -> Link | None:
    with suppress(*LINK_ERRORS):
        link = Link(device.address, timeout_s)
        if link.card.id == device.id:
            return link
        link.close()
    return None


def _explicit_address(spec: str) -> Address | None:
    with suppress(ValueError):
        return Address(str(ipaddress.ip_address(spec.strip("[]"))), DEFAULT_PORT)
    host, colon, port = spec.rpartition(":")
    if not colon:
        return None
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise UserError(f"{spec} is not a device", f"Give a name from `lathost devices`, or HOST:{DEFAULT_PORT}")
    return Address(host.strip("[]"), int(port))


def _code_refused(spec: str) -> UserError:
    return UserError(
        f"the pairing code does not match that of {spec}: it is mistyped, was reset, or this is another device",
        f"Show it there with `python -m device_agent --show-code`, then: lathost pair {spec} CODE",
    )
