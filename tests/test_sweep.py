"""The sweep's statistics and bookkeeping, on simulated devices."""

import dataclasses
import sqlite3

import pytest
from simulated import SimulatedDevice, bench_of, graph_ms

from host.devices import Condition
from host.fitting.fit import fit
from host.networks.zoo import architecture
from host.scoring.latency import score
from host.sweeping.groups import group_devices
from host.sweeping.sweep import check_reference, sweep
from host.system.errors import UserError
from host.workspace import find_series, open_database
from host.workspace.database import FILE_NAME
from host.workspace.trials import KERNEL, NETWORK
from protocol import RuntimeOptions

FLOAT = ("float32",)


@pytest.fixture
def connection(tmp_path):
    with open_database(tmp_path) as opened:
        yield opened


def stored(bench):
    return sum(bench.series.counts(KERNEL).values())


def test_a_sweep_keeps_its_budget_and_sees_through_slow_phases(connection):
    device = SimulatedDevice(load_s=0.015, slow_share=0.3)
    predictor = sweep(bench_of(device, connection), 90, FLOAT)
    assert 70 < device.seconds <= 90 - 10  # the fit gets the rest
    graphs = [architecture(name) for name in ("mobilenet-v2", "mobilenet-v3", "efficientnet-b0", "resnet-18")]
    assert score((graph_ms(graph), predictor.predict(graph).latency_ms) for graph in graphs).mean_error < 0.03
    assert not any(name.endswith("int8") for name in predictor.kernels)


def test_the_default_budget_stretches_on_a_slow_board_and_says_so(connection, capsys):
    class Stopped(SimulatedDevice):
        def run(self, options, jobs, wait_for_cool=True):
            if self.seconds > 3:
                raise UserError("enough")
            return super().run(options, jobs)

    bench = bench_of(Stopped(load_s=0.03), connection)
    with pytest.raises(UserError, match="enough"):
        sweep(bench, None, FLOAT)
    assert "for 20 min, longer than usual because the device is slow" in capsys.readouterr().err
    assert bench.series.interrupted().budget_s == 1200


class Unplugged(SimulatedDevice):
    def run(self, options, jobs, wait_for_cool=True):
        if self.seconds > 12:
            raise UserError("lost it")
        return super().run(options, jobs)


def test_one_cold_load_does_not_make_a_device_look_slow(connection):
    class Cold(SimulatedDevice):
        def run(self, *arguments, **options):
            first, *others = super().run(*arguments, **options)
            return [dataclasses.replace(first, samples_ns=(1,), total_ns=50_000_000), *others]

    assert check_reference(bench_of(Cold(load_s=0.002), connection), float("inf")) < 0.004


def test_an_interrupted_sweep_resumes_a_finished_one_grows_and_fresh_starts_anew(connection):
    first = bench_of(Unplugged(load_s=0.04), connection)
    with pytest.raises(UserError, match="lost it"):
        sweep(first, 20, FLOAT)
    before = stored(first)
    assert before > 50

    device = SimulatedDevice(load_s=0.04)
    sweep(bench_of(device, connection), None, FLOAT)
    resumed = stored(first)
    assert device.seconds < 9 and resumed > before

    sweep(bench_of(SimulatedDevice(load_s=0.04), connection), 10, FLOAT)
    grown = stored(first)
    assert grown > resumed

    fresh = bench_of(SimulatedDevice(load_s=0.04), connection, fresh=True)
    sweep(fresh, 10, FLOAT)
    assert stored(first) == grown > stored(fresh) > 0


def test_a_seed_repeats_a_sweeps_kernels_but_never_within_one_workspace(tmp_path):
    def drawn(folder, seed):
        with open_database(tmp_path / folder) as connection:
            (before,) = connection.execute("SELECT count(*) FROM trials").fetchone()
            sweep(bench_of(SimulatedDevice(load_s=0.015), connection), 15, FLOAT, seed=seed)
            return set(connection.execute("SELECT graphs FROM trials WHERE role = ? AND id > ?", (KERNEL, before)))

    first = drawn("first", 7)
    assert len(drawn("again", 7) & first) > 0.9 * len(first)
    assert all(len(drawn(*other) & first) < 0.1 * len(first) for other in (("other", 8), ("first", 7)))


def test_a_device_that_has_changed_speed_is_not_mixed_with_its_earlier_samples(connection):
    sweep(bench_of(SimulatedDevice(load_s=0.04), connection), 5, FLOAT)
    slower = SimulatedDevice(lambda graph: 1.5 * graph_ms(graph), load_s=0.04)
    with pytest.raises(UserError, match=r"now takes 1[45]\d% of its earlier time"):
        sweep(bench_of(slower, connection), 5, FLOAT)


def test_samples_of_different_targets_are_never_mixed(connection):
    quick, slow = SimulatedDevice(load_s=0.04), SimulatedDevice(lambda g: 5 * graph_ms(g), load_s=0.04, spec="slow")
    slow.info = dataclasses.replace(slow.info, power_mode="5W")
    swept = [sweep(bench_of(device, connection), 10, FLOAT) for device in (quick, slow)]
    assert [fit(find_series(connection, name)) for name in ("simulated", "slow")] == swept
    with pytest.raises(UserError, match=r"several targets(.|\n)*--target 2  slow \(Simulated, 5W"):
        find_series(connection, None)


def test_identical_boards_share_a_sweep_only_if_the_reference_kernel_agrees():
    a, b, other = (SimulatedDevice(spec=name) for name in "abc")
    other.info = dataclasses.replace(other.info, cpu="another")
    assert [group for _, group in group_devices([a, other, b], RuntimeOptions())] == [[a, b], [other]]
    with pytest.raises(UserError, match=r"hot is [23]\d% slower on the reference kernel"):
        group_devices([a, SimulatedDevice(lambda graph: 1.25 * graph_ms(graph), spec="hot")], RuntimeOptions())


class Throttling(SimulatedDevice):
    """Hot, and half as slow again, from its 10th to its 16th second."""

    def run(self, options, jobs, wait_for_cool=True):
        self.hot = 10 < self.seconds < 16
        self.last_condition = Condition(82.0 if self.hot else 50.0, self.hot)
        return [dataclasses.replace(result, disturbed=self.hot) for result in super().run(options, jobs)]

    def slowdown(self):
        return 1.5 if self.hot else 1.0


def test_throttled_samples_are_retaken_and_the_hot_slowdown_is_recorded(connection):
    bench = bench_of(Throttling(load_s=0.02), connection)
    predictor = sweep(bench, 40, FLOAT)
    trials = [*bench.series.trials(KERNEL), *bench.series.trials(NETWORK)]
    throttled = [trial for trial in trials if trial.rounds[0].disturbed]
    assert sum(not trial.rounds[-1].disturbed for trial in throttled) > 0.9 * len(throttled) > 0
    prediction = predictor.predict(architecture("mobilenet-v2"))
    assert prediction.hot_ms / prediction.latency_ms == pytest.approx(1.5, abs=0.04)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(tmp_path):
    with pytest.raises(UserError, match="disk is full"), open_database(tmp_path) as connection:
        connection.execute("PRAGMA max_page_count = 40")
        sweep(bench_of(SimulatedDevice(load_s=0.02), connection), 30, FLOAT)
    with open_database(tmp_path) as connection:
        series = find_series(connection, None)
        assert connection.execute("PRAGMA integrity_check").fetchone() == ("ok",)
        assert series.interrupted().spent_s > 0 and series.batches()


def test_a_workspace_of_a_newer_format_or_a_damaged_one_is_refused(tmp_path):
    with sqlite3.connect(tmp_path / FILE_NAME) as connection:
        connection.execute("PRAGMA user_version = 99")
    connection.close()
    with pytest.raises(UserError, match="format version 99"), open_database(tmp_path):
        pass
    (tmp_path / FILE_NAME).write_bytes(b"not a database, but long enough to be read as one" * 9)
    with pytest.raises(UserError, match="not a database"), open_database(tmp_path):
        pass
