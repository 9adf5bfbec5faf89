"""The fit's accuracy on real timings, with no clock involved.

Each fixture is a part of one default sweep of an x86 CPU: 5,000 of its float32 kernels, 150 of its float32 networks and
its probes. A third of the networks are kept from the fit, and then predicted.
"""

import lzma
from pathlib import Path
from statistics import mean, median

import pytest

from host.fitting.fit import fit
from host.fitting.samples import timed_graphs
from host.workspace import find_series, open_database
from host.workspace.database import FILE_NAME
from host.workspace.trials import NETWORK
from predictor import Predictor

FIXTURES = Path(__file__).parent / "fixtures"
# The median and the mean error that the fit reaches, rounded up by a tenth.
BOUNDS = {"tflite": (0.048, 0.073), "onnxruntime": (0.059, 0.084)}


@pytest.mark.parametrize("runtime", BOUNDS)
def test_a_recorded_sweep_predicts_the_networks_that_its_fit_did_not_see(tmp_path, runtime):
    (tmp_path / FILE_NAME).write_bytes(lzma.decompress((FIXTURES / f"recorded-{runtime}.sqlite.xz").read_bytes()))
    with open_database(tmp_path) as connection:
        series = find_series(connection, None)
        unseen = list(series.trials(NETWORK))[::3]
        connection.executemany("DELETE FROM trials WHERE id = ?", [(trial.id,) for trial in unseen])
        predictor = Predictor.from_json(fit(series).to_json())
        graphs, measured_ms = timed_graphs(unseen, series.pace(), predictor)

    pairs = list(zip(predictor.predict_many(graphs), measured_ms))
    errors = [abs(prediction.latency_ms / ms - 1) for prediction, ms in pairs]
    most_median, most_mean = BOUNDS[runtime]
    assert len(errors) == 50 and median(errors) < most_median and mean(errors) < most_mean
    assert mean(each.low_ms <= ms <= each.high_ms for each, ms in pairs) >= 0.9
    assert median(each.high_ms / each.latency_ms - 1 for each, _ in pairs) < 4 * most_mean
