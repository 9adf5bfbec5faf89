"""Finds live agents. An advertisement can outlive its agent, so each is confirmed by asking for its card."""

from __future__ import annotations

import os
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from host.devices.link import LINK_ERRORS, Address, Link
from host.system.errors import UserError
from protocol.limits import SERVICE_TYPE
from protocol.messages import Card

INTERFACE_VARIABLE = "LATHOST_INTERFACE"
# Two queries a second apart, so that one lost packet hides nobody, and time for the answers to the second.
SEARCH_S = 2.0
# Each address costs a thread. Far more than a lab has; a flood of false records ends here.
_MAX_ADDRESSES = 512
_LABEL_ID_CHARS = 6


@dataclass(frozen=True)
class Sighting:
    address: Address
    card: Card


def label(name: str, device_id: str) -> str:
    """Names one device even among others of the same name."""
    return f"{name}-{device_id[:_LABEL_ID_CHARS]}"


def answers_to(spec: str, name: str, device_id: str) -> bool:
    return spec.casefold() in (name.casefold(), label(name, device_id).casefold(), device_id)


def discover(known: Iterable[Address], until_id: str | None = None) -> list[Sighting]:
    """Those that advertise or are at a `known` address, once each. Stops early on seeing `until_id`."""
    deadline = time.monotonic() + SEARCH_S
    arrivals: queue.SimpleQueue[Sighting] = queue.SimpleQueue()
    asked: set[Address] = set()

    def ask(address: Address) -> None:
        if address not in asked and len(asked) < _MAX_ADDRESSES:
            asked.add(address)
            threading.Thread(target=_confirm, args=(address, arrivals), daemon=True).start()

    for address in known:
        ask(address)
    found: dict[str, Sighting] = {}
    with _browsing(ask), suppress(queue.Empty):
        while until_id not in found:
            sighting = arrivals.get(timeout=max(0, deadline - time.monotonic()))
            found.setdefault(sighting.card.id, sighting)
    return sorted(found.values(), key=lambda sighting: (sighting.card.name, sighting.card.id))


def _confirm(address: Address, arrivals: queue.SimpleQueue[Sighting]) -> None:
    with suppress(UserError, *LINK_ERRORS):
        link = Link(address, SEARCH_S)
        link.close()
        arrivals.put(Sighting(address, link.card))


@contextmanager
def _browsing(ask: Callable[[Address], None]) -> Iterator[None]:
    try:
        import zeroconf as mdns

        interface = os.environ.get(INTERFACE_VARIABLE)
        listener = mdns.Zeroconf([interface] if interface else mdns.InterfaceChoice.All)
    except ValueError as error:
        raise UserError(f"{INTERFACE_VARIABLE} is wrong: {error}", "Set it to an address of this machine.") from None
    except (ImportError, OSError, RuntimeError):  # no zeroconf or no multicast: known addresses still work
        yield
        return

    def resolve(name: str) -> None:
        with suppress(mdns.Error, RuntimeError):  # the search may be over by now
            service = listener.get_service_info(SERVICE_TYPE, name, int(SEARCH_S * 1000))
            if service and service.port:
                for host in service.parsed_addresses():
                    ask(Address(host, service.port))

    names: set[str] = set()

    def on_change(name: str, **_: Any) -> None:
        if len(names) < _MAX_ADDRESSES:
            names.add(name)
            threading.Thread(target=resolve, args=(name,), daemon=True).start()

    try:
        mdns.ServiceBrowser(listener, SERVICE_TYPE, handlers=[on_change])
        yield
    finally:
        listener.close()
