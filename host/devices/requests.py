"""Cuts a list of jobs into requests within the wire's limits, with large literal bytes replaced by their hash."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from protocol import Job, Piece, RuntimeOptions, Upload, frame
from protocol.limits import CHUNK_BYTES, MAX_JOBS, MAX_MODEL_BYTES, MAX_REQUEST_BYTES
from protocol.messages import Chunk, Run

# A job with less literal data than this goes inline: on Wi-Fi that takes as long as an upload's extra round trip.
_INLINE_JOB_BYTES = 64 << 10
# In a larger job, shorter pieces than this still do.
_INLINE_PIECE_BYTES = 4 << 10
# What one request may ask a small board to keep on disk, unless a single job needs more.
_REQUEST_UPLOAD_BYTES = 256 << 20


class RequestBuilder:
    def __init__(self) -> None:
        self._uploads: dict[bytes, Upload] = {}
        self._earlier: dict[bytes, Upload] = {}

    def shrink(self, jobs: Sequence[Job]) -> list[Job]:
        # Rounds of one benchmark send the same models, so the last call's hashes are worth keeping.
        self._earlier, self._uploads = self._uploads, {}
        shrunk = [self._shrink(job) for job in jobs]
        self._earlier = {}
        return shrunk

    def next_request(self, options: RuntimeOptions, jobs: Sequence[Job]) -> tuple[bytes | None, int]:
        """The frame for as many of the first `jobs` as fit, and how many that is. None if one alone is too large."""
        count = min(len(jobs), MAX_JOBS)
        while True:
            chosen = tuple(jobs[:count])
            data = frame(Run(options, chosen))
            uploads = {p for job in chosen for p in job.pieces() if isinstance(p, Upload)} if self._uploads else ()
            room = MAX_MODEL_BYTES if count == 1 else _REQUEST_UPLOAD_BYTES
            if len(data) <= MAX_REQUEST_BYTES and sum(upload.size_bytes for upload in uploads) <= room:
                return data, count
            if count == 1:
                return None, 1
            count //= 2

    def chunks(self, sha256s: Sequence[bytes]) -> Iterator[Chunk]:
        wanted = set(sha256s)
        for data, upload in self._uploads.items():
            if upload.sha256 in wanted:
                for start in range(0, len(data), CHUNK_BYTES):
                    yield Chunk(upload.sha256, data[start : start + CHUNK_BYTES], start + CHUNK_BYTES >= len(data))

    def _shrink(self, job: Job) -> Job:
        if sum(len(piece) for piece in job.pieces() if isinstance(piece, bytes)) < _INLINE_JOB_BYTES:
            return job
        model: list[Piece] = []
        # Neighbouring small literals become one upload. Joining a large one would copy it.
        for small, group in itertools.groupby(job.model, lambda p: isinstance(p, bytes) and len(p) < CHUNK_BYTES):
            run: list[Any] = list(group)
            model += map(self._by_hash, [b"".join(run)] if small else run)
        inputs = {name: replace(array, data=self._by_hash(array.data)) for name, array in job.inputs.items()}
        return replace(job, model=tuple(model), inputs=inputs)

    def _by_hash(self, piece: Piece) -> Piece:
        if not isinstance(piece, bytes) or len(piece) < _INLINE_PIECE_BYTES:
            return piece
        if piece not in self._uploads:
            self._uploads[piece] = self._earlier.get(piece) or Upload(hashlib.sha256(piece).digest(), len(piece))
        return self._uploads[piece]
