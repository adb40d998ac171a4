"""What the client costs a job: `log` and the import beside Trackio's, a step beside no client, and the monitor.

    python -m benchmarks.client [--only log,import,step,monitor] [--steps 300] [--seconds 40] [--json]

Trackio is installed into .tools/trackio on first use, and runs offline with telemetry off. For the step, the server
is a real one when it is up, a closed port when it is down, and a port that accepts and never answers when it is hung.
Each step prints a line and redraws a progress bar, into a pipe. The same job with the client switched off is the
baseline, so the printing itself does not count.
The exit code is 1 if a target is missed.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from benchmarks.trackers import NO_TELEMETRY, peer_python
from tests.support.server import Server
from tests.support.services import wait_for

IMPORT = "import time; began = time.perf_counter(); import {0}; print('result', time.perf_counter() - began)"
# In bursts with rests between, so that each library's own thread keeps up, as it would in a job.
LOG = """
import statistics, time, {0}
run = {0}.init({1})
rows = [{{f"metric_{{n}}": step + n / 7 for n in range(20)}} for step in range(100)]
means = []
for burst in range(40):
    began = time.perf_counter()
    for offset, row in enumerate(rows):
        run.log(row, step=100 * burst + offset)
    means.append((time.perf_counter() - began) / len(rows))
    time.sleep(0.05)
run.finish()
print("result", statistics.median(means))
"""
# A step of pure Python is the worst case: it holds the GIL, so the sender's thread works at its expense. A shared
# machine's speed drifts by more than 1%, so two runs cannot be compared. Instead each step does a fixed amount of
# work by its own CPU clock, and the rest of the time that passed is the client's, less what the system took away.
STEP = """
import os, sys, time, trainbeat
def work(seconds):
    began = time.thread_time()
    while (spent := time.thread_time() - began) < seconds:
        for _ in range(200): pass
    return spent
def queued():
    try:
        return int(open(f"/proc/self/task/{os.getpid()}/schedstat").read().split()[1]) / 1e9
    except (OSError, IndexError):
        return 0
run = trainbeat.init()
time.sleep(1)
row, worked = {f"metric_{n}": n / 7 for n in range(20)}, 0
wall, cpu, waited = time.perf_counter(), time.process_time(), queued()
for step in range(int(sys.argv[1])):
    with run.stage("fwd"):
        worked += work(0.02)
    with run.stage("bwd"):
        worked += work(0.03)
    run.log(row, step=step)
    run.should_stop()
    print(f"step={step} loss=2.3456 lr=3e-4 grad_norm=1.23 tokens_per_second=123456 memory=40.1GB", flush=True)
    print(f"\\r 50%|#####     | {step}/{sys.argv[1]} [00:10<00:10, 20.00it/s]", end="", file=sys.stderr, flush=True)
wall, cpu, waited = time.perf_counter() - wall, time.process_time() - cpu, queued() - waited
print("result", cpu / worked - 1, (wall - waited) / worked - 1, run.dropped)
"""
# One of a host's ranks, which says how long `init` took, and takes 20 steps a second until its input closes.
RANK = """
import select, sys, time, trainbeat
began = time.perf_counter()
run = trainbeat.init("host")
print("result", time.perf_counter() - began, flush=True)
row = {f"metric_{n}": n / 7 for n in range(20)}
while not select.select([sys.stdin], [], [], 0.05)[0]:
    with run.stage("fwd"):
        if sys.argv[1] == "0":
            print("a line of output, with a loss of", row["metric_3"], file=sys.stderr)
    run.log(row)
"""
RANKS = 8


def python(interpreter: str | Path, source: str, env: dict[str, str], *args: str) -> list[float]:
    done = subprocess.run([interpreter, "-c", source, *args], env=env, cwd=env["HOME"], capture_output=True, text=True)
    if done.returncode or "internal error" in done.stderr:
        sys.exit(done.stderr)
    return [float(word) for word in done.stdout.rpartition("result ")[2].splitlines()[0].split()]


@contextlib.contextmanager
def port(listening: bool) -> Iterator[str]:
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen(64)
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def versus(what: str, ours: float, theirs: float, unit: str, target: int) -> dict[str, Any]:
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    text = f"{ours * scale:.1f} {unit}; Trackio {theirs * scale:.1f} {unit}; {theirs / ours:.1f}x (target {target}x)"
    return {"what": what, "seconds": ours, "trackio_seconds": theirs, "met": theirs / ours >= target, "text": text}


def measure(parts: list[str], steps: int, seconds: float, env: dict[str, str]) -> Iterator[dict[str, Any]]:
    if "import" in parts:
        # The first round writes the bytecode, and the median leaves it out.
        pair = ((sys.executable, "trainbeat"), (peer_python("trackio"), "trackio"))
        rounds = [[python(interpreter, IMPORT.format(name), env)[0] for interpreter, name in pair] for _ in range(7)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        yield versus("import", ours, theirs, "ms", 5)
    off = python(sys.executable, STEP, {**env, "TRAINBEAT_URL": ""}, str(steps)) if "step" in parts else []
    if {"log", "step", "monitor"} & set(parts):
        with Server(f"{env['HOME']}/stack") as server:
            url = server.up().url
            if "log" in parts:
                [ours] = python(sys.executable, LOG.format("trainbeat", ""), {**env, "TRAINBEAT_URL": url})
                [theirs] = python(peer_python("trackio"), LOG.format("trackio", "'bench', embed=False"), env)
                yield versus("log of 20 floats", ours, theirs, "µs", 8)
            if "step" in parts:
                yield slowdown("server up", url, steps, env, off)
            if "monitor" in parts:
                yield from monitor(server, seconds, {**env, "TRAINBEAT_URL": url})
    if "step" in parts:
        for state, listening in (("down", False), ("hung", True)):
            with port(listening) as url:
                yield slowdown(f"server {state}", url, steps, env, off)


def slowdown(state: str, url: str, steps: int, env: dict[str, str], off: list[float]) -> dict[str, Any]:
    cpu, wall, dropped = python(sys.executable, STEP, {**env, "TRAINBEAT_URL": url}, str(steps))
    cpu, wall = (1 + cpu) / (1 + off[0]) - 1, (1 + wall) / (1 + off[1]) - 1
    text = f"{wall:.2%} slower, {cpu:.2%} more CPU, {dropped:.0f} dropped (target under 1%)"
    text += f"; the baseline's printing takes {off[1]:.2%}"
    return {"what": f"50 ms step, {state}", "slowdown": wall, "cpu": cpu, "met": wall < 0.01, "text": text}


def monitor(server: Server, seconds: float, env: dict[str, str]) -> Iterator[dict[str, Any]]:
    """The CPU and memory of the monitor and the output's relay during training, then the time to report a kill."""

    def is_relay(info: dict[str, Any]) -> bool:
        return "relay.process" in str(info["cmdline"]) and (info["environ"] or {}).get("HOME") == env["HOME"]

    def cpu_seconds(processes: list[psutil.Process]) -> float:
        """By each process's own clock, since `cpu_times` counts in hundredths of a second."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in processes)  # as clock_getcpuclockid has it

    def own_bytes(relay: psutil.Process) -> int:
        """Pages that it shares with its standby count once. Python's own are already in the monitor's figure."""
        return 1024 * int(Path(f"/proc/{relay.pid}/smaps_rollup").read_text().partition("Pss_Anon:")[2].split()[0])

    with contextlib.ExitStack() as cleanup:
        folder = os.path.realpath(cleanup.enter_context(tempfile.TemporaryDirectory()))
        ranks = []
        for rank in map(str, range(RANKS)):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": str(RANKS)}
            pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([sys.executable, "-c", RANK, rank], env=env | place, cwd=folder, **pipes)
            ranks.append(cleanup.enter_context(process))
        init = statistics.median(float(rank.stdout.readline().split()[1]) for rank in ranks if rank.stdout)
        run = wait_for(lambda: server.find_run("host"))
        time.sleep(5)  # past the monitor's start
        in_folder = (each for each in psutil.process_iter(["cwd", "cmdline"]) if each.info["cwd"] == folder)
        [watcher] = [each for each in in_folder if "monitor.server" in str(each.info["cmdline"])]
        relays = [each for each in psutil.process_iter(["cmdline", "environ"]) if is_relay(each.info)]
        before = cpu_seconds([watcher, *relays]), cpu_seconds(relays)
        time.sleep(seconds)
        share = (cpu_seconds([watcher, *relays]) - before[0]) / seconds
        relay_share = (cpu_seconds(relays) - before[1]) / seconds
        memory = (watcher.memory_info().rss + sum(map(own_bytes, relays))) / 1e6
        ranks[-1].kill()
        killed_at = time.monotonic()
        wait_for(lambda: server.alerts(run["id"]), what="the crash alert")
        delay = time.monotonic() - killed_at
    text = f"{share:.2%} of a core, of which the relay {relay_share:.2%}; {memory:.0f} MB (targets 1%, 50 MB)"
    text += f"; {RANKS} inits at once took {init * 1000:.0f} ms"
    figures = {"cpu": share, "relay_cpu": relay_share, "megabytes": memory, "init_seconds": init}
    yield {"what": f"monitor of {RANKS} ranks", **figures, "met": share < 0.01 and memory < 50, "text": text}
    yield {"what": "a killed rank's alert", "seconds": delay, "met": delay < 5, "text": f"{delay:.1f} s (target 5 s)"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="import,log,step,monitor")
    parser.add_argument("--steps", type=int, default=300, help="of 50 ms each, for each state of the server")
    parser.add_argument("--seconds", type=float, default=40, help="for which to measure the monitor")
    parser.add_argument("--json", action="store_true", help="print a JSON object a line")
    args = parser.parse_args()
    met = True
    with tempfile.TemporaryDirectory(prefix="trainbeat-bench-") as home:
        # Nothing else of the caller's environment, so that neither library finds a real server or account.
        env = {"PATH": os.environ["PATH"], "HOME": home, "TRACKIO_DIR": f"{home}/trackio"}
        env |= NO_TELEMETRY | {"TRAINBEAT_TOKEN": Server.token}
        for result in measure(args.only.split(","), args.steps, args.seconds, env):
            met = met and result["met"]
            line = f"{result['what']:26}{result['text']}{'' if result['met'] else '  MISSED'}"
            print(json.dumps(result) if args.json else line, flush=True)
    sys.exit(0 if met else 1)


if __name__ == "__main__":
    main()
