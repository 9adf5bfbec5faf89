import dataclasses
import io
import random

import msgpack
import numpy as np
import pytest
from frames import EXAMPLES, malformed_frames

from protocol import Fill, FrameReader, Job, ProtocolError, Result, RuntimeOptions, frame
from protocol.codec import unpack
from protocol.messages import MESSAGES, Hello, Run
from protocol.pairing import Transcript, new_code, tidy_code


def test_every_message_survives_arriving_one_byte_at_a_time():
    assert [type(message) for message in EXAMPLES] == list(MESSAGES)
    stream, reader = io.BytesIO(b"".join(map(frame, EXAMPLES))), FrameReader(1000)
    assert [reader.pull(lambda _: stream.read(1), *MESSAGES) for _ in EXAMPLES] == EXAMPLES
    with pytest.raises(EOFError):
        reader.pull(stream.read, *MESSAGES)


def test_random_results_survive_any_cutting_of_the_stream():
    rng = random.Random(1)
    results = [Result(n, tuple(rng.getrandbits(rng.randint(1, 63)) for _ in range(n))) for n in range(200)]
    stream, reader = io.BytesIO(b"".join(map(frame, results))), FrameReader(1 << 20)
    assert [reader.pull(lambda _: stream.read(rng.randint(1, 5000)), Result) for _ in results] == results


def test_the_greeting_has_the_layout_that_every_version_must_keep():
    assert frame(Hello(1)) == b"\0\0\0\x04\x92\x00\x91\x01"


def test_numpy_scalars_travel_as_numbers():
    sent = Run(RuntimeOptions(), (Job(np.int64(3), (Fill(np.int32(4), "int8", np.float32(-1), np.float64(1)),)),))
    assert unpack(frame(sent)[4:]).jobs[0] == Job(3, (Fill(4, "int8", -1, 1),))


def test_an_oversized_frame_is_refused_by_its_header():
    reader = FrameReader(100)
    reader.feed((101).to_bytes(4, "big"))
    with pytest.raises(ProtocolError, match="over the limit"):
        reader.next_frame()


def test_a_message_out_of_turn_is_refused():
    with pytest.raises(ProtocolError, match="Hello came out of turn"):
        FrameReader(100).pull(io.BytesIO(frame(Hello(1))).read, Run)


@pytest.mark.parametrize(
    "tree",
    [[0, ["1"]], [0, [True]], [0, []], [0, [1, 2]], [-18, [1]], [99, []], [False, [1]], [7, ["u", float("inf")]], 5],
)
def test_values_of_the_wrong_type_are_refused(tree):
    with pytest.raises(ProtocolError):
        unpack(msgpack.packb(tree))


def test_a_malformed_frame_is_refused_or_is_a_wholly_valid_message():
    refused = 0
    for data in malformed_frames(20_000, seed=0):
        try:
            message = FrameReader(4096).pull(io.BytesIO(data).read, *MESSAGES)
        except (ProtocolError, EOFError):
            refused += 1
        else:
            assert unpack(frame(message)[4:]) == message
    assert refused > 15_000


def test_a_code_is_the_same_however_it_is_typed():
    assert tidy_code(" o123l 4567b\N{EN DASH}abcde_fghIk\n") == "01231-4567B-ABCDE-FGH1K"
    codes = {new_code() for _ in range(100)}
    assert len(codes) == 100 and all(tidy_code(code.lower()) == code for code in codes)
    assert len(set("".join(codes)) - {"-"}) == 32


@pytest.mark.parametrize("typed", ["", "ABCDE-ABCDE-ABCDE-ABCD", "ABCDE-ABCDE-ABCDE-ABCDU", "é" * 20])
def test_what_cannot_be_a_code_is_refused(typed):
    with pytest.raises(ValueError, match="20 letters"):
        tidy_code(typed)


def test_a_proof_depends_on_code_role_and_every_part_of_the_transcript():
    transcript, code = Transcript("id", b"certificate", b"agent", b"host"), new_code()
    mac = transcript.mac(code, "host")
    assert transcript.proves(mac, code, "host")
    assert not transcript.proves(mac, code, "agent") and not transcript.proves(mac, new_code(), "host")
    for name, value in vars(transcript).items():
        assert not dataclasses.replace(transcript, **{name: value * 2}).proves(mac, code, "host")
