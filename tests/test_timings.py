import random

import pytest

from host.fitting.timing_table import MOST_MODELS, read_timings
from host.system.errors import UserError


def read(tmp_path, content):
    path = tmp_path / "times.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [(each.model.relative_to(tmp_path).as_posix(), each.latency_ms) for each in read_timings(path)]


@pytest.mark.parametrize(
    "text",
    [
        "model,latency_ms\nm/a.tflite,1.25\nb.onnx,1300\n",
        "\ufeffmodel,latency_ms\r\nm\\a.tflite,1.25\r\nb.onnx,1300",
        "model,latency_ms\rm/a.tflite,1.25\rb.onnx,1.3E+03\r",
        "model;latency_ms\nm/a.tflite;1,25\nb.onnx;1.300\n",
        "sep=;\nmodel;latency_ms\nm/a.tflite;1.25\nb.onnx;1,300\n",
        'model,latency_ms\nm/a.tflite,"1,25"\nb.onnx,1 300\n',
        "Model\tLatency (ms)\nm/a.tflite\t1.25 ms\nb.onnx\t1300ms\n",
        "Pixel 4, March,\n\nmodel,latency_ms,\n,,\nm/a.tflite,1.25,\n\n# again\nmodel,latency_ms,\nb.onnx,1300,\n",
        'note, LATENCY_MS, model\n"hot, twice", 1.25, m/a.tflite\n, 1300, "b.onnx"\n',
        "model,latency_ms\nm/a.tflite,1.2\nb.onnx,1300\n./m/a.tflite,1.25\nm/a.tflite,9\n",
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text):
    assert read(tmp_path, text) == [("m/a.tflite", 1.25), ("b.onnx", 1300)]


def test_units_totals_and_rows_without_a_time_are_left_out_and_named(tmp_path, capsys):
    text = "model;latency_ms\nfile;[ms]\na.tflite;1,25\nb.tflite;N/A\nc.tflite;\nd.tflite;#N/A\nTotal:;1,25\n;7\n"
    assert read(tmp_path, text) == [("a.tflite", 1.25)]
    named = [line.partition(", line ")[2] for line in capsys.readouterr().err.splitlines()]
    assert named == [
        "2 is left out: it gives units",
        "4 is left out: b.tflite has no time",
        "5 is left out: c.tflite has no time",
        "6 is left out: d.tflite has no time",
        "7 is left out: Total: is not a model",
        "8 is left out: it names no model",
    ]


def test_three_decimals_after_a_point_are_decimals_in_a_comma_separated_table(tmp_path):
    assert read(tmp_path, "model,latency_ms\na,1.234\n") == [("a", 1.234)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("model;latency_ms\na;1.234\n", "line 2: 1.234 could be 1.234 ms or 1234 ms"),
        ('model,latency_ms\na,7\nb,"1,234"\n', "line 3: 1,234 could be 1.234 ms or 1234 ms"),
        ("model;latency_ms\na;1,5\nb;2.5\nc;1,234\n", "line 4: 1,234 could be"),
        ("model,latency_ms\na,12,5\n", "line 2: it has more cells"),
        ("model,latency_ms,\na,12,5\n", "line 2: it has more cells"),
        ("model,latency_ms,note\na,12,5\nb,3,25,hot\n", "line 3: it has more cells"),
        ("model,latency_ms\na,\n,3\n", "no rows with a model and its time"),
        ("model,latency_ms\n,(µs)\na,3\n", "line 2: it gives the times in"),
        *((f"model,latency_ms\na,{bad}\n", "is not a latency") for bad in ("0", "-1", "fast", "1e999", "3 s", "1.2.3")),
        ("model,latency_us\na,3\n", "no header with the columns model and latency_ms"),
        ("model,latency_ms,Latency ms\na,3,4\n", "more than one column named latency_ms"),
        ("model,latency_ms\n", "no rows"),
        ("", "no header"),
        ("model,latency_ms\na,3\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_or_wrong_gets_a_message(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, content)


def test_too_many_models_are_refused(tmp_path):
    with pytest.raises(UserError, match="more than 5,000 models"):
        read(tmp_path, "model,latency_ms\n" + "".join(f"{number},1\n" for number in range(MOST_MODELS + 1)))


def test_a_damaged_table_is_read_or_refused_and_never_crashes(tmp_path):
    draw, path = random.Random(0), tmp_path / "times.csv"
    for _ in range(400):
        text = list("model,latency_ms\na.tflite,1.25\nb.tflite,1300\n")
        for _ in range(draw.randint(1, 4)):
            text.insert(draw.randrange(len(text)), draw.choice(',;."\n\r\0 \te-9\u0663\xb2\\'))
        path.write_bytes("".join(text).encode())
        try:
            assert all(each.latency_ms > 0 for each in read_timings(path))
        except UserError as error:
            assert str(path) in str(error)
