"""`lathost predict`"""

from __future__ import annotations

import argparse
import os
from dataclasses import dataclass
from typing import Any

from host.commands import arguments
from host.pages import layers
from host.scoring.latency import over_limit
from host.system.errors import UserError
from host.system.terminal import format_ms, print_json, print_table, printable, say, say_error
from predictor import FormHint, LathostError, Prediction, Predictor
from predictor.forms import is_quantized
from predictor.readers import models_at
from predictor.storage import is_predictor_file

# How each format's own quantiser is asked for a precision.
_RECIPES = {
    "tflite": {"dynamic": "the recipe dynamic_wi8_afp32", "int8": "the recipe static_wi8_ai8"},
    "onnx": {
        "dynamic": "quantize_dynamic",
        "int8": "quantize_static",
        "uint8": "quantize_static(activation_type=QuantType.QUInt8)",
    },
}


@dataclass(frozen=True)
class ModelResult:
    model: str
    predictor: Predictor
    prediction: Prediction | None = None
    error: str = ""
    faster_form: FormHint | None = None

    def refusal(self, max_ms: float | None) -> str | None:
        """Why the gate does not let a predicted model through."""
        excess = self.prediction and over_limit(self.prediction, max_ms)
        return f"{self.model} on {self.predictor.source} {excess}" if excess else None


def _limit_ms(text: str) -> float:
    try:
        limit = float(text.lower().removesuffix("ms"))
    except ValueError:
        limit = 0
    if not 0 < limit < 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds, such as 16.7")
    return limit


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("predictor", metavar="PREDICTOR", help="several give a table of models by devices")
    parser.add_argument("models", nargs="+", metavar="MODEL", help="a .tflite, .onnx or nn-Meter IR file")
    parser.add_argument("--layers", action="store_true", help="show each kernel's time, the memory, and hints")
    parser.add_argument("--partial", action="store_true", help="leave out unmeasured operators, for a lower bound")
    parser.add_argument("--max-ms", type=_limit_ms, metavar="MS", help="exit 1 if an interval reaches above this")
    arguments.add_prediction_options(parser)
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> int:
    more = [path for path in args.models if is_predictor_file(path)]
    models = [model for path in args.models if path not in more for model in models_at(path)]
    if more and os.path.isfile(args.predictor) and not models and not is_predictor_file(args.predictor):
        raise UserError(f"{args.predictor} is not a predictor", f"It comes first: lathost predict {more[0]} MODEL")
    predictors = [Predictor.load(path) for path in (args.predictor, *more)]
    if not models:
        raise UserError("every file given is a predictor", "Name a model after them.")
    args.layers |= args.on_chip is not None
    rows: list[Any] = []
    hints: list[str] = []
    failed = False
    for model in models:
        outcomes = [_predict(predictor, model, args) for predictor in predictors]
        problems = [outcome.error or outcome.refusal(args.max_ms) for outcome in outcomes]
        for problem in dict.fromkeys(filter(None, problems)):
            say_error(problem)
            failed = True
        # Only what is printed is kept, since a prediction holds its model's file open.
        if args.json:
            rows += [_json(outcome, args, named=bool(more)) for outcome in outcomes]
            continue
        hints += [_hint_text(outcome, outcome.faster_form) for outcome in outcomes if outcome.faster_form]
        for outcome in outcomes if args.layers else ():
            if outcome.prediction:
                print(printable(f"{model} on {outcome.predictor.target}"))
                layers.print_layers(outcome.predictor, outcome.prediction, args.on_chip)
                print()
        if more:
            rows.append([model, *(_cell(outcome, args.max_ms) for outcome in outcomes)])
        elif outcomes[0].prediction:
            rows.append(_cells(outcomes[0], outcomes[0].prediction, args.max_ms))
    if args.json:
        print_json(rows)
    elif more:
        print_table(("model", *(f"{each.source} ({_runtime(each)})" for each in predictors)), rows)
    elif rows:
        hot = "when hot" if predictors[0].hot_slowdown else ""
        print_table(("model", "latency", "90% interval", hot, "runtime", ""), rows, right=(1, 2, 3))
    for hint in hints:
        say(hint)
    return int(failed)


def _predict(predictor: Predictor, model: str, args: argparse.Namespace) -> ModelResult:
    asked = {"shapes": dict(args.shape), "signature": args.signature, "precision": args.precision}
    try:
        found = predictor.predict(model, **asked, partial=args.partial)
        faster_form = predictor.form_hint(model, **asked) if is_quantized(found.graph) else None
    except LathostError as error:
        return ModelResult(model, predictor, error=str(error))
    return ModelResult(model, predictor, found, faster_form=faster_form)


def _hint_text(outcome: ModelResult, hint: FormHint) -> str:
    recipe = _RECIPES.get(outcome.predictor.target.model_format, {}).get(hint.precision)
    advice = f"{outcome.model} on {outcome.predictor.source}: {hint}."
    return printable(f"Hint for {advice}" + (f" Write that with {recipe}." if recipe else ""))


def _json(outcome: ModelResult, args: argparse.Namespace, named: bool) -> dict[str, Any]:
    """Beyond the six fixed keys, one appears only where it has something to say."""
    row: dict[str, Any] = {"model": outcome.model, **({"predictor": outcome.predictor.source} if named else {})}
    found = outcome.prediction
    if found is None:
        return {**row, "error": outcome.error}
    row.update(latency_ms=found.latency_ms, low_ms=found.low_ms, high_ms=found.high_ms)
    row["runtime"] = _runtime(outcome.predictor)
    if found.converted_from:
        row["converted_from"] = found.converted_from
    if found.hot_ms is not None:
        row["hot_ms"] = found.hot_ms
    if found.unmeasured:
        row.update(lower_bound=True, unmeasured=found.unmeasured)
    if args.max_ms is not None:
        row["within_limit"] = outcome.refusal(args.max_ms) is None
    if outcome.faster_form:
        row["faster_form"] = outcome.faster_form._asdict()
    row["kernels"] = [layers.kernel_json(kernel) for kernel in found.kernels]
    if args.layers:
        row["memory"] = layers.memory_json(found.memory(args.on_chip), args.on_chip)
        row["hints"] = [{**hint._asdict(), "text": str(hint)} for hint in outcome.predictor.hints(found)]
    return row


def _runtime(predictor: Predictor) -> str:
    """A predictor that was fitted to a table of times knows only the format of its models."""
    return predictor.target.runtime or predictor.target.model_format


def _conversion(found: Prediction) -> str:
    return f", priced as converted from {found.converted_from}" if found.converted_from else ""


def _cells(outcome: ModelResult, found: Prediction, max_ms: float | None) -> list[str]:
    runtime = _runtime(outcome.predictor) + _conversion(found)
    if found.unmeasured:
        left_out = f"lower bound, without {layers.counted(found.unmeasured)}"
        return [outcome.model, f"at least {format_ms(found.latency_ms)}", "-", "", runtime, left_out]
    hot = "" if found.hot_ms is None else format_ms(found.hot_ms)
    verdict = "" if max_ms is None else "over the limit" if outcome.refusal(max_ms) else "within the limit"
    return [
        outcome.model,
        format_ms(found.latency_ms),
        layers.interval_text(found.low_ms, found.high_ms),
        hot,
        runtime,
        verdict,
    ]


def _cell(outcome: ModelResult, max_ms: float | None) -> str:
    found = outcome.prediction
    if found is None:
        return "-"
    if found.unmeasured:
        return f"at least {format_ms(found.latency_ms)}{_conversion(found)}"
    hot = "" if found.hot_ms is None else f", hot {format_ms(found.hot_ms)}"
    over = " over" if outcome.refusal(max_ms) else ""
    interval = layers.interval_text(found.low_ms, found.high_ms)
    return f"{format_ms(found.latency_ms)} ({interval}{hot}){over}{_conversion(found)}"
