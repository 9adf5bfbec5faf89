"""Which external TFLite delegate a host may ask for: only what the agent's owner has allowed, to the letter."""

from __future__ import annotations

import os
import shlex
from typing import Mapping, NamedTuple

from device_agent.runtimes import Config


class Delegate(NamedTuple):
    library: str
    options: dict[str, str]


def allowed_delegate(settings: Mapping[str, str], config: Config) -> Delegate | None:
    """Every other setting is the delegate's option. Those need allowing too, since some name a further library."""
    options = dict(settings)
    asked = options.pop("delegate", None)
    if asked is None:
        if options:
            raise ValueError(
                f"tflite has no setting named {', '.join(options)}; without a delegate it has only xnnpack"
            )
        return None
    owned = [path for path in config.get("allow-delegate", ()) if os.path.abspath(path) == os.path.abspath(asked)]
    pairs = [f"{key}={value}" for key, value in options.items()]
    wanting = [] if owned else ["--allow-delegate", asked]
    for key, pair in zip(options, pairs):
        if "=" in key or pair not in config.get("allow-option", ()):
            wanting += ["--allow-option", pair]
    if wanting:
        raise ValueError(f"the agent's owner has not allowed that delegate; start the agent with {shlex.join(wanting)}")
    # The owner's own spelling is what gets loaded. A bare name is a file here, or else one for the system to find.
    return Delegate(os.path.abspath(owned[0]) if os.path.exists(owned[0]) else owned[0], options)
