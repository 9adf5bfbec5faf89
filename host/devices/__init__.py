"""Finding, pairing with and using devices."""

from host.devices.device import Device, open_device
from protocol import Condition, DeviceInfo, RuntimeInfo

__all__ = ["Condition", "Device", "DeviceInfo", "RuntimeInfo", "open_device"]
