"""What a latency limit means for a prediction, in `predict --max-ms` and in suites alike."""

from __future__ import annotations

from host.terminal import format_ms
from predictor import Prediction


def over_limit(prediction: Prediction, max_ms: float | None) -> str | None:
    """Why it does not keep the limit, as the rest of a sentence. The whole 90% interval has to."""
    if max_ms is None:
        return None
    if prediction.unmeasured:
        return f"has only a lower bound, so it cannot be held under {max_ms:g} ms"
    if prediction.high_ms > max_ms:
        return f"may take {format_ms(prediction.high_ms)}, over the limit of {max_ms:g} ms"
    return None
