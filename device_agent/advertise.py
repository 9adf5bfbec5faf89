"""Announces the agent by mDNS, and again whenever the device's addresses change."""

from __future__ import annotations

import importlib.util
import ipaddress
import re
import threading
from contextlib import suppress
from typing import Any

from protocol.limits import SERVICE_TYPE

# An agent started at boot is often up before its Wi-Fi.
_POLL_S = 3.0


def available() -> bool:
    return importlib.util.find_spec("zeroconf") is not None


def advertise(name: str, device_id: str, bind: str, port: int, stop: threading.Event) -> None:
    """Runs until `stop`. The record only says where to ask: hosts take every fact from the agent itself."""
    import zeroconf

    # A label holds 63 bytes and no dots. The ID keeps two boards of one name apart.
    label = f"{re.sub(r'[^A-Za-z0-9_-]', '-', name)[:40]}-{device_id}"
    responder: Any = None
    announced: list[str] = []
    while not stop.is_set():
        addresses = _addresses(bind)
        if addresses != announced:
            if responder:
                responder.close()
            responder, announced = None, []
            # Where multicast is denied, as on many phones, host:port still works.
            with suppress(OSError, RuntimeError, zeroconf.Error):
                if addresses:
                    responder = zeroconf.Zeroconf(addresses)
                    service = zeroconf.ServiceInfo(
                        SERVICE_TYPE,
                        f"{label}.{SERVICE_TYPE}",
                        port,
                        server=f"lathost-{device_id}.local.",
                        parsed_addresses=addresses,
                    )
                    # The name is unique already, and probing for a clash would only find our own past life.
                    responder.register_service(service, cooperating_responders=True)
                announced = addresses
        stop.wait(_POLL_S)
    if responder:
        responder.close()


def _addresses(bind: str) -> list[str]:
    import ifaddr

    bound = ipaddress.ip_address(bind)
    if not bound.is_unspecified:
        return [bind] if bound.version == 4 else []
    with suppress(OSError):
        found = {entry.ip for adapter in ifaddr.get_adapters() for entry in adapter.ips}
        return sorted(ip for ip in found if isinstance(ip, str) and not ip.startswith("127."))
    return []
