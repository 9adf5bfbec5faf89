import csv
import json
import random
import shutil
from dataclasses import replace
from statistics import mean

import numpy as np
import pytest
from simulated import graph_ms

from host import cli
from host.fitting.adapting import adapt_to_models, adapt_to_sweep
from host.fitting.context import fit_context
from host.fitting.priors import fit_from_priors
from host.fitting.whole_models import Guesses, WholeModelFit
from host.scoring.latency import score
from host.workspace import find_series, open_database
from host.workspace.trials import KERNEL
from predictor import Network, Predictor, Target, UnmeasuredError
from predictor.context import Cache, Context
from predictor.latency import KernelModel, Region
from protocol import piece_bytes
from tests.files import write_model


def stack(seed, precision="float32"):
    draw, net = random.Random(seed), Network()
    side = draw.choice((24, 32, 48, 64))
    x = net.input(1, side, side, 8)
    for _ in range(draw.randint(2, 5)):
        x = net.conv(x, draw.randrange(8, 72, 4), draw.choice((1, 1, 3)))
        x = net.depthwise(x, draw.choice((3, 5)), draw.choice((1, 1, 2)))
    return net.graph(x, precision=precision)


def scored(predictor, graphs, cost_ms):
    return score(zip(map(cost_ms, graphs), (each.latency_ms for each in predictor.predict_many(graphs))))


def save_model(graph, path):
    pieces = write_model(graph, "tflite")
    path.write_bytes(b"".join(each if isinstance(each, bytes) else bytes(piece_bytes(each)) for each in pieces))


@pytest.fixture
def table(tmp_path):
    (tmp_path / "models").mkdir()
    for seed in range(12):
        save_model(stack(seed), tmp_path / "models" / f"{seed}.tflite")
    rows = "".join(f"models/{seed}.tflite,{graph_ms(stack(seed)):.5f}\n" for seed in range(12))
    (tmp_path / "phone.csv").write_text("model,latency_ms\n" + rows)
    return tmp_path / "phone.csv"


def run(*arguments):
    return cli.run([str(each) for each in arguments])


@pytest.mark.parametrize("speed", [1e-2, 1, 1e3])
def test_whole_models_predict_others_at_any_speed_and_despite_a_wrong_row(speed):
    graphs = [stack(seed) for seed in range(130)]
    errors = []
    for wrong_by in (1, 3):
        times = [graph_ms(graph) * speed * (wrong_by if index == 7 else 1) for index, graph in enumerate(graphs[:30])]
        found = Predictor.from_json(fit_from_priors(graphs[:30], times, Target()).to_json()).predict_many(graphs[30:])
        errors.append(mean(abs(each.latency_ms / graph_ms(each.graph) / speed - 1) for each in found))
    assert errors[0] < 0.05 and errors[1] < errors[0] + 0.005


@pytest.mark.parametrize("seed", range(5))
def test_the_fitter_finds_each_parts_factor_from_sums_and_leaves_an_unseen_part_with_its_kin(seed):
    draw = np.random.default_rng(seed)
    guessed, factors = draw.lognormal(0, 1.5, (60, 4)), 10 ** draw.uniform(-2, 2) * draw.lognormal(0, 0.5, 4)
    guessed[:, 3] = 0
    effects = [{("own", 0): 1.0}, {("own", 1): 1.0}, {("kin",): 1.0}, {("kin",): 1.0, ("own", 3): 0.3}]
    fit = WholeModelFit({"all": Guesses(guessed, effects)}, guessed @ factors)
    assert fit.factors("all") == pytest.approx(factors[[0, 1, 2, 2]], rel=0.005)
    seen, unseen = (fit.doubt("all", np.eye(4)[part]) for part in (2, 3))
    assert seen < 0.01 and unseen == pytest.approx(0.3, rel=0.05)


def test_the_stated_error_and_interval_hold_for_noisy_times():
    draw, graphs = random.Random(1), [stack(seed) for seed in range(240)]
    held, stated, real = [], [], []
    for _ in range(6):
        rows = [(graph, graph_ms(graph) * draw.lognormvariate(0, 0.1)) for graph in draw.sample(graphs, 240)]
        predictor = fit_from_priors(*zip(*rows[:40]), Target())
        found = predictor.predict_many([graph for graph, _ in rows[40:]])
        held += [each.low_ms <= ms <= each.high_ms for (_, ms), each in zip(rows[40:], found)]
        real += [abs(each.latency_ms / ms - 1) for (_, ms), each in zip(rows[40:], found)]
        stated.append(predictor.evidence["networks"]["mean_error"])
    assert 0.85 < mean(held) < 0.97
    assert mean(stated) == pytest.approx(mean(real), rel=0.2)


def test_an_operator_that_the_rows_barely_show_gets_a_wide_interval():
    def with_pool(graph):
        net = Network()
        net.nodes, net.ports, net.last_id = list(graph.nodes), list(graph.inputs), 999
        return net.graph(net.max_pool(net.input(1, 4, 4, 8)))

    graphs = [with_pool(stack(seed)) for seed in range(30)]
    predictor, net = fit_from_priors(graphs, [*map(graph_ms, graphs)], Target()), Network()
    familiar, pool = predictor.predict(graphs[0]), predictor.predict(net.graph(net.max_pool(net.input(1, 64, 64, 64))))
    assert pool.high_ms / pool.latency_ms - 1 > 4 * (familiar.high_ms / familiar.latency_ms - 1)


def test_fit_from_a_table_writes_an_ordinary_predictor(table, tmp_path, capsys):
    assert run("fit", "--from", table, "-o", tmp_path / "p.json", "--json") == 0
    assert json.loads(capsys.readouterr().out)["held_out"]["networks"]["count"] == 12
    predictor = Predictor.load(tmp_path / "p.json")
    assert scored(predictor, [stack(seed) for seed in range(50, 80)], graph_ms).mean_error < 0.08
    with pytest.raises(UnmeasuredError, match=r"(?s)CONV_2D in int8.*add it to the table"):
        predictor.predict(stack(0, "int8"))


def test_a_bad_row_is_named_and_nothing_is_written(table, tmp_path, capsys):
    table.write_text(table.read_text() + "models/gone.tflite,3\n")
    assert run("fit", "--from", table, "-o", tmp_path / "p.json") == 1
    assert "phone.csv, line 14" in capsys.readouterr().err
    assert not (tmp_path / "p.json").exists()


def test_a_shape_column_sets_each_rows_input(tmp_path):
    net = Network()
    save_model(net.graph(net.conv(net.input(1, 8, 8, 16), 16, 3)), tmp_path / "a.tflite")
    rows = "".join(f"a.tflite,{side * side / 100},1x{side}x{side}x16\n" for side in (16, 24, 32, 40, 56, 64))
    (tmp_path / "t.csv").write_text("model,latency_ms,shape\n" + rows)
    assert run("fit", "--from", tmp_path / "t.csv", "-o", tmp_path / "p.json") == 0
    found = Predictor.load(tmp_path / "p.json").predict(tmp_path / "a.tflite", shapes={"": (1, 48, 48, 16)})
    assert found.latency_ms == pytest.approx(23.04, rel=0.05)


def test_too_few_rows_point_to_adapt(table, tmp_path, capsys):
    table.write_text("\n".join(table.read_text().splitlines()[:4]))
    assert run("fit", "--from", table, "-o", tmp_path / "p.json") == 1
    assert "lathost adapt" in capsys.readouterr().err


def test_no_command_overwrites_another_targets_predictor_or_the_table(table, tmp_path, swept):
    own = shutil.copy(swept / "predictor.json", tmp_path / "own.json")
    before = own.read_bytes(), table.read_bytes()
    for output in (own, table):
        assert run("fit", "--from", table, "-o", output) == 1
        assert run("adapt", own, "--from", table, "-o", output) == 1
        assert run("adapt", swept / "predictor.json", "--from", table, "-o", output) == 1
        assert run("export", "--workspace", swept / "lathost-workspace", "-o", output) == 1
    assert (own.read_bytes(), table.read_bytes()) == before


def test_one_row_rescales_a_swept_predictor_and_keeps_every_family(table, tmp_path, swept):
    base = Predictor.load(swept / "predictor.json")
    table.write_text(f"model,latency_ms\nmodels/0.tflite,{7 * base.predict(stack(0)).latency_ms:.5f}\n")
    assert run("adapt", swept / "predictor.json", "--from", table, "-o", tmp_path / "p.json") == 0
    adapted = Predictor.load(tmp_path / "p.json")
    assert adapted.kernels.keys() == base.kernels.keys() and adapted.target != base.target
    for graph in (stack(1), stack(2, "int8")):
        assert adapted.predict(graph).latency_ms == pytest.approx(7 * base.predict(graph).latency_ms, rel=0.02)


def other_ms(graph):
    return 3 * graph_ms(graph, speedups={"float32": 1.0, "int8": 0.8})


@pytest.fixture(scope="module")
def both_precisions():
    graphs = [stack(seed, precision) for seed in range(40) for precision in ("float32", "int8")]
    return fit_from_priors(graphs, [*map(graph_ms, graphs)], Target())


def test_adapting_learns_each_precisions_own_speed(both_precisions):
    graphs = [stack(seed, precision) for seed in range(100, 130) for precision in ("float32", "int8")]
    adapted = adapt_to_models(both_precisions, graphs[:6], [*map(other_ms, graphs[:6])], Target())
    assert scored(adapted, graphs[6:], other_ms).mean_error < 0.1  # one factor for both would be 30% off


def test_a_precision_that_no_row_has_is_less_sure_after_adapting(both_precisions):
    graphs = [stack(seed) for seed in range(100, 108)]
    adapted = adapt_to_models(both_precisions, graphs, [*map(other_ms, graphs)], Target())
    timed, untimed = (adapted.predict(stack(120, precision)) for precision in ("float32", "int8"))
    assert untimed.high_ms / untimed.latency_ms - 1 > 2 * (timed.high_ms / timed.latency_ms - 1)


def test_a_slow_path_is_carried_to_a_like_device_and_not_to_an_unlike_one(both_precisions):
    net, graphs = Network(), [stack(seed) for seed in range(100, 112)]
    pooling = net.graph(net.max_pool(net.input(1, 64, 64, 64)))
    slow_pools = fit_from_priors([pooling], [100 * graph_ms(graphs[0])], Target()).kernels
    base = replace(both_precisions, kernels={**both_precisions.kernels, **slow_pools})
    slow_ms, draw = base.predict(pooling).latency_ms, random.Random(0)

    def adapted_ms(scatter):
        times = [graph_ms(graph) * draw.lognormvariate(0, scatter) for graph in graphs]
        return adapt_to_models(base, graphs, times, Target()).predict(pooling).latency_ms

    assert adapted_ms(0) == pytest.approx(slow_ms, rel=0.1)
    assert adapted_ms(0.4) < slow_ms / 5


def test_adapting_to_a_sweep_undoes_a_wrong_speed_and_keeps_what_the_sweep_lacks(swept):
    own = Predictor.load(swept / "predictor.json")
    slowed = adapt_to_models(own, [stack(0)], [5 * own.predict(stack(0)).latency_ms], Target())
    base = replace(slowed, kernels={**slowed.kernels, "Custom/float32": slowed.kernels["ADD/float32"]})
    with open_database(swept / "lathost-workspace") as connection:
        adapted = Predictor.from_json(adapt_to_sweep(base, own, find_series(connection, None)).to_json())
    assert adapted.target == own.target and adapted.kernels.keys() == base.kernels.keys()
    graphs = [stack(seed) for seed in range(20)]
    assert scored(adapted, graphs, lambda graph: own.predict(graph).latency_ms).mean_error < 0.3


def test_adapt_measures_a_real_device(swept, tmp_path, capsys):
    arguments = "--device", "local", "--budget", "10s", "--workspace", tmp_path / "w", "-o", tmp_path / "p.json"
    assert run("adapt", swept / "predictor.json", *arguments) == 0
    base, adapted = Predictor.load(swept / "predictor.json"), Predictor.load(tmp_path / "p.json")
    assert adapted.target == base.target and adapted.evidence["adapted_from"] == str(base.target)
    assert len(adapted.kernels) > 0.9 * len(base.kernels)


def test_export_holds_every_kernel_and_no_formula(swept, tmp_path):
    workspace = shutil.copytree(swept / "lathost-workspace", tmp_path / "w")
    with open_database(workspace) as connection, connection:
        connection.execute("""UPDATE targets SET description = json_set(description, '$.device', '=1+1;=2,"é')""")
        series = find_series(connection, None)
        connection.execute("UPDATE rounds SET disturbed = 1 WHERE trial = ?", [next(series.trials(KERNEL)).id])
        pace = series.pace()
        expected = {str(trial.id): next(iter(trial.latencies_ms(pace)), "") for trial in series.trials(KERNEL)}
    for _ in range(2):
        assert run("export", "--workspace", workspace, "-o", tmp_path / "all.csv") == 0
    with (tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    kernels = (row for row in rows if (row["role"], row["graph"]) == (KERNEL, "0"))
    found = {row["trial"]: row["latency_ms"] and float(row["latency_ms"]) for row in kernels}
    assert found == pytest.approx(expected, abs=1e-6) and "" in found.values()
    assert rows[0]["target"].startswith("'=1+1,=2,\"é")
    assert not any(cell.startswith(("=", "+", "-", "@")) or ";" in cell for row in rows for cell in row.values())


def test_phone_blocks_and_networks_are_predicted_from_a_few(corpus):
    from scripts.benchmarks import phones
    from scripts.benchmarks.helpers import phone_data

    hits, *_ = phones.over_splits("test", phone_data.blocks("pixel6"), 50, 1)[0]
    _, error, *_ = phones.over_splits("test", phone_data.networks()["Pixel_3a_0"], 20, 1)[0]
    assert hits > 0.95 and error < 0.1


@pytest.mark.parametrize("traffic", [0, 4e6])
def test_the_networks_tell_whether_weights_are_lost_from_a_cache_with_time(traffic):
    def perceptron(draw):
        net, width = Network(), draw.choice((200, 400, 800))
        x = net.input(draw.choice((1, 4, 16, 64)), width)
        for _ in range(draw.randint(2, 12)):
            x = net.dense(x, width)
        return net.graph(x)

    dense = KernelModel(("rows channels depth",), Region((0,), (0.02,), 0.02), {})
    alone = Predictor(Target(), {"FULLY_CONNECTED/float32": dense}, context=Context(0.001))
    shared = Context(0.001, caches=(Cache(16 << 20, 0.04, 0),), by_kind=True, traffic_bytes_per_ms=traffic)
    device, draw = replace(alone, context=shared), random.Random(0)
    graphs = [perceptron(draw) for _ in range(150)]
    fitted = fit_context(alone, graphs[:100], [each.latency_ms for each in device.predict_many(graphs[:100])])
    assert fitted.context.traffic_bytes_per_ms == traffic
    assert scored(fitted, graphs[100:], lambda graph: device.predict(graph).latency_ms).mean_error < 0.02
