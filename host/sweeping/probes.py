"""The fusion probes that a sweep times: those of plug-ins, and then its backend's own."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from host.backends.record import Backend
from host.fitting.fusions import pooled_rounds, rule_of
from host.networks.probes import Probe, probe_graphs
from host.system.plugins import plugged_in
from host.workspace import Series
from host.workspace.trials import PROBE, Trial
from predictor.fusion import UNDECIDED
from predictor.operators import precision_in


def probe_trials(backend: Backend, precisions: Collection[str]) -> list[Trial]:
    """A user's own come first, so that even a short sweep reaches them."""

    def trial(probe: Probe, precision: str) -> Trial:
        return Trial(PROBE, *probe_graphs(probe, precision, backend.probe_size))

    probes = [*plugged_in("lathost.probes", Probe, lambda probe: trial(probe, probe.precisions[0])), *backend.probes]
    swept = {precision_in(each.name) for each in backend.families(precisions)}
    trials = [trial(probe, precision) for probe in probes for precision in probe.precisions if precision in swept]
    return trials or [trial(probes[0], probes[0].precisions[0])]  # one is needed, to time an idle call


def undecided(trials: Iterable[Trial], series: Series) -> list[Trial]:
    """Those on which the earlier sweeps have reached no verdict."""
    earlier = pooled_rounds(series.trials(PROBE))
    return [trial for trial in trials if rule_of(trial.source, earlier.get(trial.source, [])).verdict == UNDECIDED]
