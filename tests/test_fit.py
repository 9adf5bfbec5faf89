import numpy as np
import pytest

from host.catalog import subject
from host.catalog.draw import Draw
from host.fitting.context import fit_context
from host.fitting.corrections import extend
from host.fitting.nonnegative import Normal, solve_sparse
from host.fitting.regions import Sample, fit_families
from host.networks.stacks import random_stack
from host.scoring.latency import score
from host.workspace.trials import KERNEL, Pace, Round, Trial
from predictor import Network, Predictor, Target
from predictor.context import Context
from predictor.latency import KernelModel, Region
from predictor.operators import family, quantities
from tests.files import families

CONV = "CONV_2D/float32"


def conv_samples(cost_ms, count, seed, noise=0.01):
    draw, conv = Draw(seed), families(["float32"])[0]
    kernels = [quantities(subject(conv.sample(draw)[0], CONV)) for _ in range(count)]
    times = [cost_ms(kernel) * (1 + draw.gauss(0, noise)) for kernel in kernels]
    return [Sample(kernel, ms, ms) for kernel, ms in zip(kernels, times)]


def errors(model, samples):
    predicted, _ = model.evaluate([sample.quantities for sample in samples])
    return np.abs(predicted / [sample.ms for sample in samples] - 1)


def tiled_ms(q):
    return 0.001 + -(-q["rows"] // 7) * 7 * -(-q["filters"] // 16) * 16 * q["patch"] * q["groups"] / 4e7


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_recovers_a_sparse_non_negative_truth(seed):
    random = np.random.default_rng(seed)
    design = random.random((300, 40)) * 10.0 ** random.integers(-6, 9, 40)
    truth = np.zeros(40)
    columns = random.choice(40, 4, replace=False)
    truth[columns] = random.uniform(0.3, 1, 4) / design[:, columns].mean(0)
    solution = solve_sparse(Normal.of(design, design @ truth + random.normal(0, 0.002, 300)))
    assert sorted(solution.columns) == sorted(columns)
    assert solution.coefficients == pytest.approx(truth[solution.columns], rel=0.01)


def test_the_fit_finds_the_runtimes_tiles():
    model = fit_families({CONV: conv_samples(tiled_ms, 300, 1)}, {CONV: 1}, 20)[CONV]
    assert "rows:7 filters:16 depth window groups" in model.terms
    assert errors(model, conv_samples(tiled_ms, 300, 2, noise=0)).max() < 0.02


def test_the_fit_learns_which_variants_take_a_slow_path():
    def cost_ms(q):
        return tiled_ms(q) * (25 if q["dilation"] > 1 else 1)

    model = fit_families({CONV: conv_samples(cost_ms, 600, 1)}, {CONV: 1}, 20)[CONV]
    assert np.quantile(errors(model, conv_samples(cost_ms, 400, 2, noise=0)), 0.99) < 0.05


def test_a_few_disturbed_samples_do_not_move_the_fit():
    samples = conv_samples(tiled_ms, 400, 1)
    samples[::20] = [Sample(each.quantities, each.ms * 1.6, each.ms * 1.6) for each in samples[::20]]
    model = fit_families({CONV: samples}, {CONV: 1}, 20)[CONV]
    assert errors(model, conv_samples(tiled_ms, 300, 2, noise=0)).mean() < 0.01


def test_the_spread_is_wider_outside_what_was_swept():
    samples = conv_samples(tiled_ms, 400, 1)
    small = [each for each in samples if each.quantities["bytes"] < 1e5]
    model = fit_families({CONV: small}, {CONV: 1}, 0)[CONV]
    largest = max(samples, key=lambda each: each.quantities["bytes"])
    _, (inside, outside) = model.evaluate([small[0].quantities, largest.quantities])
    assert outside > 3 * inside


def test_whole_networks_reveal_a_cost_that_kernels_alone_do_not_have():
    draw = Draw(1)
    networks = [random_stack(draw, "float32") for _ in range(120)]
    per_byte = KernelModel(("bytes",), Region((0,), (0.1,), 0.02), {})
    models = {family(node.op): per_byte for graph in networks for node in graph.nodes}

    def true_ms(graph):
        return 0.001 + sum(0.002 + quantities(node.op)["bytes"] * 1.2e-7 for node in graph.nodes)

    alone = Predictor(Target(), models, context=Context(0.001))
    fitted = fit_context(alone, networks[:90], [true_ms(graph) for graph in networks[:90]])
    predictions = fitted.predict_many(networks[90:])
    assert score((true_ms(each.graph), each.latency_ms) for each in predictions).mean_error < 0.015
    assert fitted.evidence["networks"]["mean_error"] < 0.03


def test_a_correction_applies_to_its_layer_at_other_sizes_and_to_no_other_layer():
    def layer(side, channels):
        net = Network()
        return net.graph(net.conv(net.input(1, side, side, 8), channels))

    base = Predictor(Target(), {CONV: KernelModel(("out",), Region((0,), (1.0,), 0.02), {})})
    measured = [(quantities(layer(side, 24).nodes[0].op), 2 * side * side * 24e-6) for side in (10, 30)]
    extended = extend(base, {CONV: [Sample(kernel, ms, ms) for kernel, ms in measured]})
    reloaded = Predictor.from_json(extended.to_json())
    assert reloaded.predict(layer(20, 24)).latency_ms == pytest.approx(2 * base.predict(layer(20, 24)).latency_ms)
    assert reloaded.predict(layer(20, 32)).latency_ms == base.predict(layer(20, 32)).latency_ms


def test_a_refused_model_is_a_miss_and_tiny_ones_stay_out_of_the_mean():
    found = score([(1.0, 1.04), (1.0, 1.2), (1.0, None), (0.002, 0.004)])
    assert (found.hits, found.within_5, found.mean_error) == (0.5, 0.5, 0.12)


@pytest.mark.parametrize(
    ("shares", "usual_ns"),
    [({92: 0.05, 100: 0.95}, 100), ({92: 0.4, 100: 0.6}, 100), ({92: 0.7, 100: 0.3}, 92), ({100: 0.3, 130: 0.7}, 100)],
)
def test_the_usual_pace_is_neither_a_passing_boost_nor_a_slow_phase(shares, usual_ns):
    assert Pace.of([ns for ns, share in shares.items() for _ in range(round(share * 200))]).usual_ns == usual_ns


@pytest.mark.parametrize("clock", [0.92, 1.0, 1.08])
def test_a_round_at_another_clock_is_brought_to_the_usual_pace(clock):
    trial = Trial(KERNEL, CONV, (), [Round((round(clock * 2e6),), round(clock * 1e5), False, 0)])
    assert trial.latencies_ms(Pace(1e5, 1.1e5)) == pytest.approx([2.0], rel=0.025)
