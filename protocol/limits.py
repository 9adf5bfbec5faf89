"""Every size and time that the two ends agree on."""

VERSION = 2
DEFAULT_PORT = 7433
SERVICE_TYPE = "_lathost._tcp.local."

# Ten times the largest message before pairing is proved, and too little to cost the agent anything.
MAX_STRANGER_FRAME_BYTES = 4 << 10
# The handshake is five round trips; this allows for bad Wi-Fi and a slow board.
HANDSHAKE_S = 10.0
# A request of typical 2 KB kernels at MAX_JOBS fits; anything larger travels as an upload.
MAX_REQUEST_BYTES = 8 << 20
MAX_JOBS = 2048
# One result with its outputs. A 1024x1024 segmentation with 21 float classes is 88 MB.
MAX_REPLY_BYTES = 256 << 20
# Small enough that a chunk on poor Wi-Fi arrives well within SILENCE_S.
CHUNK_BYTES = 256 << 10
# Flatbuffers and protobufs end at 2 GB; weights placed after them can add as much again.
MAX_MODEL_BYTES = 4 << 30
# Five megabytes of samples in one result.
MAX_RUNS = 1_000_000
# A working agent speaks this often, so a much longer silence means that the link is gone.
HEARTBEAT_S = 1.0
SILENCE_S = 15.0
