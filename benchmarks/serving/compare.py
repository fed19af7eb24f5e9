"""uwcql's server beside MLServer, Triton's Python backend and a bare echo, on one policy file.

make benchmark-serving POLICY=policy.onnx

All servers run at once and are timed in turns, so that the machine's drift falls on all alike. The peers only run the
graph: they keep no memory of an episode, raise no alarm and check nothing.
"""

import argparse
import asyncio
import copy
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import numpy as np
import uvloop
from contenders import Bare, Echo, MLServer, Triton, Uwcql

from uwcql.client import PolicyClient
from uwcql.client.policy import OUTPUTS
from uwcql.client.protocol import CHANNEL_OPTIONS
from uwcql.evaluator import evaluate
from uwcql.evaluator.rollout import roll_out
from uwcql.protos.memory import MemoryLayout
from uwcql.serving import LocalPolicy
from uwcql.serving.runtime.graph import onnxruntime, open_session

ROUNDS = 15
# Streams, and the steps of each.
LOADS = ((16, 250), (256, 20))


def in_turns(ways, inputs):
    """`ways` open a function to time, by name. Returns each one's microseconds on `inputs`, over all rounds."""
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, opened in ways.items():
            with opened() as act:
                for index, rows in enumerate(inputs):
                    started = time.perf_counter()
                    act(rows)
                    if index >= len(inputs) // 10:
                        times[name].append(1e6 * (time.perf_counter() - started))
    return {name: np.percentile(values, [50, 99]) for name, values in times.items()}


def plainly(function):
    @contextmanager
    def opened():
        yield function

    return opened


def decisions_per_cpu_second(server, observations, streams, steps):
    requests = [server.encode(row) for row in observations[:steps]]

    async def episode(call):
        for request in requests:
            await call.write(request)
            assert len(await call.read()) > 20
        call.cancel()

    async def run():
        async with grpc.aio.insecure_channel(server.address, CHANNEL_OPTIONS) as channel:
            await asyncio.gather(*(episode(channel.stream_stream(server.stream_method)()) for _ in range(streams)))

    before = server.cpu_seconds()
    try:
        uvloop.run(run())
    except grpc.RpcError as error:
        print(f"{server.name} failed under {streams} streams: {error.details()}")
        return np.nan
    return streams * len(requests) / (server.cpu_seconds() - before)


def in_process(policy_file, policy, observations):
    """The model's own microseconds, with no server."""
    content, card = policy_file.read_bytes(), policy.card
    alone = open_session(content)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would hold a core in the others' turns
    default = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    memory = np.zeros((1, MemoryLayout(card).size), np.float32)
    remembered = "next_memory" if any(each.name == "next_memory" for each in alone.get_outputs()) else "evidence"
    episode_outputs = [*OUTPUTS[:-1], "episode_uncertainty", "level", remembered]

    @contextmanager
    def episode():
        yield policy.episode().act

    one_row = {
        "onnxruntime": plainly(lambda row: alone.run(OUTPUTS, {"observation": row[None]})),
        "onnxruntime with memory": plainly(
            lambda row: alone.run(episode_outputs, {"observation": row[None], "memory": memory})
        ),
        "LocalPolicy call": plainly(policy.act),
        "LocalPolicy episode": episode,
    }
    batch = {
        "onnxruntime, one thread": plainly(lambda rows: alone.run(OUTPUTS, {"observation": rows})),
        "onnxruntime, all cores": plainly(lambda rows: default.run(OUTPUTS, {"observation": rows})),
        "LocalPolicy": plainly(policy.act),
    }
    return in_turns(one_row, observations[:400]), batch


def ten_episodes(server, policy):
    def seconds(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    def in_turn():
        for seed in range(10):
            list(roll_out(policy.card.environment, [seed], lambda rows, _: client.act(rows).action))

    with PolicyClient(server.address) as client:
        locksteps = max(evaluate(policy).lengths)
        ways = [lambda: evaluate(policy), lambda: evaluate(client)]
        local, remote = np.median([[seconds(way) for way in ways] for _ in range(3)], axis=0)
        print(
            f"\nTen episodes: {local:.2f} s local, {remote:.2f} s remote, {seconds(in_turn):.2f} s in turn with calls;"
        )
    print(f"remote costs {1000 * (remote - local) / locksteps:.2f} ms a lockstep more.")


def memory_over_a_million(server, observations):
    sizes = []
    with PolicyClient(server.address) as client:
        for _ in range(1_000_000 // (100 * len(observations)) + 1):
            with client.episode() as episode:
                for row in observations:
                    episode.act(np.tile(row, (100, 1)))
            sizes.append(server.megabytes())
    print(f"Memory over a million decisions: from {sizes[0]:.1f} to {sizes[-1]:.1f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", type=Path)
    parser.add_argument("--mlserver", type=Path, required=True, help="a virtual environment with MLServer")
    parser.add_argument("--triton", type=Path, required=True, help="one with nvidia-pytriton")
    options = parser.parse_args()
    policy = LocalPolicy(options.policy)
    [episode] = roll_out(policy.card.environment, [0], lambda rows, _: policy.act(rows).action)
    observations = np.float32(episode.observations[:-1])
    batches = [np.resize(observations, (256, observations.shape[1]))] * 10
    model, batch_ways = in_process(options.policy, policy, observations)
    print("In process, one row, p50 µs:", {name: round(p50) for name, (p50, _) in model.items()})

    with ExitStack() as stack:
        contenders = [
            Echo(),
            Bare(),
            Uwcql(),
            MLServer(options.mlserver),
            *(Triton(options.triton, each) for each in (False, True)),
        ]
        servers = {each.name: stack.enter_context(each.running(options.policy, observations[0])) for each in contenders}
        streamed = in_turns({name: server.stream for name, server in servers.items()}, observations[:400])
        called = in_turns({name: server.calls for name, server in servers.items()}, observations[:100])
        megabytes = {name: server.megabytes() for name, server in servers.items()}
        batched = in_turns({name: server.calls for name, server in servers.items()} | batch_ways, batches)
        rates, starts = defaultdict(list), defaultdict(list)
        for _ in range(3):
            for name, server in servers.items():
                with copy.copy(server).running(options.policy, observations[0]) as fresh:  # a peer may not survive it
                    rates[name].append([decisions_per_cpu_second(fresh, observations, *load) for load in LOADS])
                starts[name].append(fresh.start_seconds)

        print(
            "\n| server | stream, p50 / p99 µs | above the floor | call, p50 | 256 rows, ms "
            "| decisions a CPU second, 16 / 256 streams | start, s | MB |"
        )
        print("|---" * 8 + "|")
        for name in servers:
            own_work = model["onnxruntime with memory" if name == Uwcql.name else "onnxruntime"][0]
            above = "" if name == Echo.name else f"{streamed[name][0] - streamed[Echo.name][0] - own_work:.0f}"
            cells = [
                name,
                "{:.0f} / {:.0f}".format(*streamed[name]),
                above,
                f"{called[name][0]:.0f}",
                f"{batched[name][0] / 1000:.1f}",
            ]
            cells += [
                "{:,.0f} / {:,.0f}".format(*np.nanmedian(rates[name], axis=0)),
                f"{np.median(starts[name]):.2f}",
                f"{megabytes[name]:.0f}",
            ]
            print(f"| {' | '.join(cells)} |")
        print("\nIn process, 256 rows, ms:", {name: round(float(batched[name][0]) / 1000, 1) for name in batch_ways})
        ten_episodes(servers[Uwcql.name], policy)
        memory_over_a_million(servers[Uwcql.name], observations)


if __name__ == "__main__":
    main()
