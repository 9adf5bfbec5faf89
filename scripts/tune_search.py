"""The tuner's search against trying every mix, and on a simulated device where int8 is three times as fast.

python scripts/tune_search.py [enumerated] [simulated]    (it needs the `tune` extra)
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from mixes import QUICK_INT8, convolutions, gaps_to_the_best, inputs, quick_int8_predictor, split_of
from trained import TimedByFormula

from host.devices import Device, open_device
from host.tuning.search import Budget
from host.tuning.tune import tune
from predictor import Predictor


def enumerated(predictor: Predictor, host: Device) -> bool:
    gaps = []
    for seed, (widths, goal) in enumerate(
        (((32, 16, 64, 24, 16), "latency"), ((16, 48, 24, 32), "latency"), ((24, 64, 16, 40), "size"))
    ):
        shares = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9)
        found = list(
            gaps_to_the_best(convolutions(widths, seed), split_of(inputs(36, seed)), predictor, host, shares, goal)
        )
        gaps += [gap for gap, _, _ in found]
        listed = ", ".join(f"{gap:.1%}" for gap, _, _ in found)
        print(
            f"{goal}, {found[0][2]} mixes, of which at most {max(each[1] for each in found)} tried: worse by {listed}"
        )
    return max(gaps) <= 0.02


def simulated(predictor: Predictor, host: Device) -> bool:
    model, split, passed = convolutions((32,) * 8), split_of(inputs(120, outlier=20)), True
    for most in (0.05, 0.022):
        tuned = tune(model, split, predictor, Budget(most), host, TimedByFormula(host, QUICK_INT8))
        all_int8, best = next(trial for trial in tuned.tried if set(trial.mix) == {3}).error.value, tuned.variants[0]
        speed, mix = tuned.original.measured_ms / best.measured_ms, " ".join(each.precision for each in best.layers)
        print(f"budget {most:.1%}, all-int8 {all_int8:.1%}: {speed:.2f}x with {best.error:.2%} error ({mix})")
        passed &= all_int8 > most and speed >= 1.5
    return passed


def main() -> int:
    predictor, benchmarks = quick_int8_predictor(), {"enumerated": enumerated, "simulated": simulated}
    with open_device() as host:
        passed = [benchmarks[name](predictor, host) for name in sys.argv[1:] or benchmarks]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
