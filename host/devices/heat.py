"""Waiting for a throttled device to recover."""

from __future__ import annotations

from collections.abc import Callable

from host.system.terminal import say
from protocol import Condition

_POLL_S = 1.0
# A passively cooled board sheds its throttling within three minutes, or never.
_MAX_POLLS = 180
# Still throttled and no cooler for this long: a weak supply or a fixed cap, which waiting does not mend.
_HOPELESS_POLLS = 20
# Resuming at the first unthrottled reading would throttle again within one batch, so wait for either of these.
_MARGIN_C, _CLEAR_POLLS = 5.0, 10


def wait_until_cool(name: str, hot: Condition, read: Callable[[], Condition], sleep: Callable[[float], object]) -> bool:
    """Whether the throttling has ended."""
    if hot.under_voltage:
        say(f"{name} is throttled for lack of power; waiting. A stronger supply or a shorter cable would help.")
    else:
        at = "" if hot.temperature_c is None else f" at {hot.temperature_c:.0f} C"
        say(f"{name} is throttled{at}; waiting for it to cool. A heat sink or a fan would help.")
    clear_polls, stalled_polls, best_fall_c = 0, 0, 0.0
    for _ in range(_MAX_POLLS):
        sleep(_POLL_S)
        now = read()
        fall_c = hot.temperature_c - now.temperature_c if hot.temperature_c and now.temperature_c else 0.0
        clear_polls = 0 if now.throttled else clear_polls + 1
        stalled_polls = stalled_polls + 1 if now.throttled and fall_c <= best_fall_c else 0
        best_fall_c = max(best_fall_c, fall_c)
        if clear_polls >= _CLEAR_POLLS or (clear_polls and fall_c >= _MARGIN_C) or stalled_polls >= _HOPELESS_POLLS:
            break
    if not clear_polls:
        say(f"{name} stays throttled even when idle, so these timings are of the throttled device.")
    return bool(clear_polls)
