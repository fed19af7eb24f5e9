"""Defaults and limits that several parts share. This imports nothing, so `uwcql --help` can show them quickly."""

HOST = "127.0.0.1"
PORT = 50051
METRICS_PORT = 9464
ADDRESS = f"{HOST}:{PORT}"
TIMEOUT_SECONDS = 5.0

POLICY_FILE = "policy.onnx"
CALIBRATED_SUFFIX = "-calibrated"
RUNS_FOLDER = "runs"
SWEEPS_FOLDER = "sweeps"
BUILTIN_DATASET = "uwcql/halfcheetah-medium-v0"

DEMO_STEPS = 8000
EVALUATION_EPISODES = 10
COLLECTED_EPISODES = 100
COLLECTED_DATASET = "collected-v0"
ACTION_NOISE = 0.0
SEED = 0
FAULT_STEP = 100
FALSE_ALARM_RATE = 0.01

MAX_ROWS = 16_384
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_OPEN_EPISODES = 4096
MAX_LANES = 16_384
