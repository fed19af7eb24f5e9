"""Starting each server on loopback, and the leanest client that each can have."""

import json
import os
import queue
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import psutil

from uwcql.client import PolicyClient
from uwcql.client.policy import OUTPUTS
from uwcql.client.protocol import CHANNEL_OPTIONS, SERVICE
from uwcql.protos.open_inference_pb2 import InferenceRequest, InferenceResponse
from uwcql.protos.packed_pb2 import PackedRequest, PackedTensor
from uwcql.protos.tensors import write_tensor

HERE = Path(__file__).resolve().parent


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Echo:
    """What the others change: how the server starts, and how requests and replies are coded."""

    name, stream_method, call_method = "grpcio echo", "/Echo/Stream", "/Echo/Call"

    def command(self, folder, port):
        return [sys.executable, HERE / "echo_server.py", port], {}

    def encode(self, rows):
        return rows.tobytes()

    def decode(self, reply):
        return reply

    @contextmanager
    def running(self, policy, row):
        self.policy, self.row_size, port = policy.resolve(), len(row), free_port()
        self.address = f"127.0.0.1:{port}"
        with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
            command, variables = self.command(Path(folder), port)
            variables = (
                os.environ
                | {"POLICY": str(self.policy), "PYTHONPATH": str(HERE), "ORT_DISABLE_TELEMETRY": "1"}
                | variables
            )
            started = time.perf_counter()
            with subprocess.Popen(
                list(map(str, command)), env=variables, cwd=folder, stdout=log, stderr=log
            ) as process:
                self._process = psutil.Process(process.pid)
                try:
                    while not self._answers(port, row):
                        is_starting = process.poll() is None and time.perf_counter() < started + 30
                        assert is_starting, f"{self.name} did not start: {Path(log.name).read_text()}"
                        time.sleep(0.005)
                    self.start_seconds = time.perf_counter() - started
                    yield self
                finally:
                    process.terminate()

    def cpu_seconds(self):
        return sum(sum(each.cpu_times()[:2]) for each in self._family())

    def megabytes(self):
        return sum(each.memory_info().rss for each in self._family()) / 1e6

    @contextmanager
    def stream(self):
        with grpc.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            requests = queue.SimpleQueue()
            replies = channel.stream_stream(self.stream_method)(iter(requests.get, None))

            def act(rows):
                requests.put(self.encode(rows))
                return self.decode(self.unwrap(next(replies)))

            yield act
            requests.put(None)

    @contextmanager
    def calls(self):
        with grpc.insecure_channel(self.address, CHANNEL_OPTIONS) as channel:
            call = channel.unary_unary(self.call_method)
            yield lambda rows: self.decode(call(self.encode(rows), timeout=5))

    def unwrap(self, streamed_reply):
        return streamed_reply

    def _answers(self, port, row):
        try:
            socket.create_connection(("127.0.0.1", port)).close()
            with self.calls() as act:
                return act(row) is not None
        except (OSError, grpc.RpcError):
            return False

    def _family(self):
        return [*self._process.children(recursive=True), self._process]


class Bare(Echo):
    name = "grpcio echo that runs the model"

    def command(self, folder, port):
        return [sys.executable, HERE / "echo_server.py", port, self.row_size], {}


class Uwcql(Echo):
    name, stream_method = "uwcql", f"/{SERVICE}/Episode"

    def command(self, folder, port):
        return [sys.executable, "-m", "uwcql.cli", "serve", self.policy, "--port", port, "--metrics-port", 0], {}

    def encode(self, rows):
        request = PackedRequest(resumption={})  # as our clients ask, so that the server does all its usual work
        write_tensor(request.observation, rows)
        return request.SerializeToString()

    @contextmanager
    def stream(self):
        with PolicyClient(self.address) as client, client.episode() as episode:
            yield episode.act

    @contextmanager
    def calls(self):
        with PolicyClient(self.address) as client:
            yield client.act


class Peer(Echo):
    stream_method, call_method = (f"/inference.GRPCInferenceService/Model{name}" for name in ("StreamInfer", "Infer"))

    def __init__(self, environment):
        self.environment = environment.resolve()

    def encode(self, rows):
        request = InferenceRequest(model_name="policy", raw_input_contents=[rows.tobytes()])
        request.inputs.add(name="observation", datatype="FP32", shape=rows.shape if rows.ndim == 2 else (1, len(rows)))
        return request.SerializeToString()

    def decode(self, reply):
        outputs = [np.frombuffer(raw, np.float32) for raw in InferenceResponse.FromString(reply).raw_output_contents]
        assert len(outputs) == len(OUTPUTS)
        return outputs


class MLServer(Peer):
    name = "MLServer"

    def command(self, folder, port):
        settings = {"host": "127.0.0.1", "grpc_port": port, "http_port": free_port(), "metrics_endpoint": None}
        settings |= {"parallel_workers": 0, "debug": False, "gzip_enabled": False}
        (folder / "settings.json").write_text(json.dumps(settings))
        (folder / "model-settings.json").write_text(
            json.dumps({"name": "policy", "implementation": "mlserver_model.Policy"})
        )
        return [self.environment / "bin/mlserver", "start", folder], {}


class Triton(Peer):
    def __init__(self, environment, batches):
        super().__init__(environment)
        self.name, self._batches = "Triton, Python backend" + ", dynamic batching" * batches, batches

    def command(self, folder, port):
        [packages] = self.environment.glob("lib/python*/site-packages")
        server, model = packages / "pytriton/tritonserver", folder / "models/policy"
        (model / "1").mkdir(parents=True)
        shutil.copy(HERE / "triton_model.py", model / "1/model.py")
        shutil.copy(HERE / "peer_session.py", model / "1")
        backend = shutil.copytree(server / "backends", folder / "backends") / "python"
        shutil.copy(
            server / f"python_backend_stubs/{sysconfig.get_python_version()}/triton_python_backend_stub", backend
        )
        scores = "".join(
            f'output {{name: "{name}" data_type: TYPE_FP32 dims: 1 reshape {{}}}}\n' for name in OUTPUTS[1:]
        )
        (model / "config.pbtxt").write_text(
            'backend: "python"\nmax_batch_size: 256\ninstance_group {kind: KIND_CPU}\n'
            'input {name: "observation" data_type: TYPE_FP32 dims: -1}\n'
            f'output {{name: "action" data_type: TYPE_FP32 dims: -1}}\n{scores}{"dynamic_batching {}" * self._batches}'
        )
        options = [f"--model-repository={model.parent}", f"--backend-directory={backend.parent}", f"--grpc-port={port}"]
        options += ["--grpc-address=127.0.0.1", "--allow-http=false", "--allow-metrics=false"]
        libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages}/nvidia_pytriton.libs"
        return [server / "bin/tritonserver", *options], {
            "LD_LIBRARY_PATH": libraries,
            "PATH": f"{self.environment}/bin:{os.environ['PATH']}",
        }

    def unwrap(self, streamed_reply):
        """Its streamed replies hold the usual one as field 2, where a PackedTensor has its bytes."""
        return PackedTensor.FromString(streamed_reply).values
