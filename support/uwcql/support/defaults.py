"""Defaults that several parts share. This imports nothing, so `uwcql --help` can show them quickly."""

HOST = "127.0.0.1"
PORT = 50051
METRICS_PORT = 9464
ADDRESS = f"{HOST}:{PORT}"
TIMEOUT_SECONDS = 5.0
GRACE_SECONDS = 30.0

POLICY_FILE = "policy.onnx"
ACTOR_FILE = "actor.onnx"
CALIBRATED_SUFFIX = "-calibrated"
RUNS_FOLDER = "runs"
RUN_SETTINGS = "config.toml"
SWEEPS_FOLDER = "sweeps"
SWEEP_MARKER = ".uwcql-sweep"
# The end of the name of a recording in which the alarm was on.
ALARM_RECORDING = "-alarm.npz"
BUILTIN_DATASET = "uwcql/halfcheetah-medium-v0"

DEMO_STEPS = 7000
EVALUATION_EPISODES = 10
COLLECTED_EPISODES = 100
COLLECTED_DATASET = "collected-v0"
ACTION_NOISE = 0.0
SEED = 0
REPORT_FILE = "report.html"
ESTIMATE_DISCOUNT = 1.0
ESTIMATE_STEPS = 4500
# Not training's, so that an estimate is a second opinion, and not the model that chose the policy.
ESTIMATE_SEED = 1
FAULT_STEP = 100
FALSE_ALARM_RATE = 0.01
