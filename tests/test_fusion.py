import random
from dataclasses import replace
from functools import partial

import pytest
from simulated import SimulatedDevice, bench_of, graph_ms

from host.backends.tflite import PROBES
from host.devices import open_device
from host.fitting.fusions import fusion_rules, judge
from host.measuring.targets import target_of
from host.sweeping.probes import probe_trials
from host.sweeping.runner import Clock, Runner
from host.sweeping.schedule import Schedule
from host.workspace import Series, open_database
from host.workspace.trials import PROBE
from predictor import Network
from predictor.fusion import FUSED, NOT_FUSED, UNDECIDED, FusionRule, Splitter
from protocol import RuntimeOptions
from tests.files import backend_for


def splitter(*rules):
    return Splitter(
        FusionRule(tuple(f"{name}/float32" for name in names.split()), keeps, form, FUSED)
        for names, keeps, form in rules
    )


def padded_conv_relu(second_reader=False, margins=((0, 0), (1, 1), (1, 1), (0, 0))):
    net = Network()
    x = net.conv(net.pad(net.input(1, 8, 8, 4), *margins), 4, 3, padding="valid")
    return net.graph(net.activate(x, "relu"), *([net.activate(x, "tanh")] if second_reader else []))


BOTH = ("PAD CONV_2D", 1, "chain"), ("CONV_2D RELU", 0, "chain")


def test_rules_compose_around_one_kernel():
    assert splitter(*BOTH).absorbed(padded_conv_relu()) == {0: 1, 2: 1}


def test_a_second_reader_stops_a_fusion_unless_that_was_seen_to_fuse():
    assert splitter(*BOTH).absorbed(padded_conv_relu(second_reader=True)) == {0: 1}
    assert splitter(("CONV_2D RELU", 0, "shared")).absorbed(padded_conv_relu(second_reader=True)) == {2: 1}


def test_a_models_output_counts_as_a_reader():
    graph = padded_conv_relu()
    assert splitter(*BOTH).absorbed(graph._replace(outputs=(*graph.outputs, *graph.nodes[1].outputs))) == {0: 1}


def test_padding_of_channels_is_not_taken_for_padding_of_the_image():
    assert splitter(*BOTH).absorbed(padded_conv_relu(margins=((0, 0), (0, 0), (0, 0), (0, 4)))) == {2: 1}


def test_the_longest_pattern_wins_even_if_its_start_is_not_fused():
    assert splitter(("PAD CONV_2D RELU", 1, "chain")).absorbed(padded_conv_relu()) == {0: 1, 2: 1}
    assert splitter(("PAD CONV_2D TANH", 1, "chain")).absorbed(padded_conv_relu()) == {}


def test_noise_larger_than_the_saving_gives_undecided_and_never_a_wrong_verdict():
    chance, verdicts = random.Random(0), []
    for truth, wrong in ((0, FUSED), (1, NOT_FUSED)) * 150:
        noise = chance.choice((0.1, 0.5, 1, 3))
        savings = [chance.gauss(truth, noise) for _ in range(32)]
        verdict = next((v for n in range(8, 33) if (v := judge(savings[:n])[0]) != UNDECIDED), UNDECIDED)
        assert verdict != wrong
        assert noise > 0.1 or verdict != UNDECIDED
        verdicts.append(verdict)
    assert UNDECIDED in verdicts


@pytest.mark.parametrize("seed", range(2))
def test_no_verdict_is_wrong_on_a_noisy_device_with_planted_rules(tmp_path, seed):
    chance = random.Random(seed)
    pairs = [probe for probe in PROBES if len(probe.steps) == 2 and probe.keeps == 0 and probe.form != "option"]
    trials = list(probe_trials(replace(backend_for(), probes=pairs), ["float32"]))
    planted = {tuple(node.op.type for node in trial.graphs[0].nodes[:2]) for trial in trials if chance.random() < 0.4}
    device = SimulatedDevice(partial(graph_ms, fused=planted), noise=0.03, slow_share=0.3, seed=seed)
    with open_database(tmp_path) as connection:
        bench = bench_of(device, connection)
        schedule = Schedule(lambda: None, lambda *_: None, trials, backend_for(), 600, 0.002)
        stored = bench.series.begin(600, device.info)
        Runner([device], bench.options, bench.series, stored, schedule, device.clock).run(600, lambda: None)
        rules = fusion_rules(bench.series.trials(PROBE))
    decided = [rule for rule in rules if rule.verdict != UNDECIDED]
    assert len(decided) > 0.8 * len(trials)
    for rule in decided:
        pair = tuple(name.split("/")[0].split(":")[0] for name in rule.pattern)
        assert (rule.verdict == FUSED) == (pair in planted and rule.form == "chain"), rule


def test_detected_rules_never_contradict_what_xnnpack_is_known_to_do(tmp_path):
    chosen = [
        probe for probe in PROBES if probe.steps[0] == "pad" or probe.steps in (("conv", "relu"), ("conv", "relu6"))
    ]
    with open_device() as device, open_database(tmp_path) as connection:
        options = device.resolve(RuntimeOptions())
        series = Series(connection, target_of(device, options))
        schedule = Schedule(
            lambda: None,
            lambda *_: None,
            probe_trials(replace(backend_for(), probes=chosen), ["float32", "int8"]),
            backend_for(),
            60,
            0.001,
        )
        Runner([device], options, series, series.begin(60, device.info), schedule, Clock()).run(60, lambda: None)
        verdicts = {(*rule.pattern, rule.form): rule.verdict for rule in fusion_rules(series.trials(PROBE))}
    known = {
        ("CONV_2D/float32", "RELU/float32", "chain"): FUSED,
        ("CONV_2D/float32", "RELU6/float32", "chain"): FUSED,
        ("PAD/float32", "CONV_2D/float32", "chain"): FUSED,
        ("PAD/int8", "DEPTHWISE_CONV_2D/int8", "chain"): FUSED,
        ("CONV_2D/float32", "RELU/float32", "shared"): NOT_FUSED,
        ("PAD/float32", "CONV_2D/float32", "shared"): NOT_FUSED,
        ("PAD/float32", "MAX_POOL_2D/float32", "chain"): NOT_FUSED,
    }
    decided = {key: verdicts[key] for key in known if verdicts.get(key, UNDECIDED) != UNDECIDED}
    assert decided
    assert decided == {key: known[key] for key in decided}
