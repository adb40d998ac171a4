"""The monitor, with real processes. test_torchrun.py and test_slurm.py have it under launchers."""

import json
import os
import shutil
import signal
import socket
import sys
import textwrap
import time

import psutil
import pytest

from tests.client.recorder import eventually, unmerge
from trainbeat import _sockets
from trainbeat._schedule import Schedule
from trainbeat.monitor.batching import Batcher, Entry, encode, is_routine, merge
from trainbeat.monitor.rank import Death, PeerEnding, ending_of_death
from trainbeat.monitor.stacks import parse_dump

pytestmark = pytest.mark.once

# The job goes on from here once its monitor is at work.
START = """
import ctypes, os, signal, sys, time, trainbeat
run = trainbeat.init("test")
while run._sender.link._page.number(run._sender.link._page.MONITOR_AT) is None:
    time.sleep(0.05)
run.log({"loss": 1}, step=1), run.flush(None)
"""
PEERS = {"WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1"}


def job(source):
    return START + textwrap.dedent(source)


def monitors(folder):
    """The monitors of the jobs that were started in this test's folder."""
    found = psutil.process_iter(["cmdline", "cwd"])
    return [p for p in found if p.info["cwd"] == str(folder) and "monitor.server" in str(p.info["cmdline"])]


def ready(jobs, source, **options):
    process = jobs.python(job(source), **options)
    assert process.stdout.readline() == "ready\n", process.stderr.read()
    return process


def stacks(recorder, **envelope):
    return [ping for ping in recorder.beats("ping", **envelope) if "stack" in ping]


def test_ranks_that_start_together_share_one_monitor_and_its_requests(recorder, jobs):
    source = "print('ready')\nwhile True:\n    run.log({'loss': 1}), time.sleep(0.1)"
    env = {**PEERS, "TRAINBEAT_PING_INTERVAL": "1.5"}
    ranks = [jobs.python(job(source), env=env | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(8)]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 8
    [monitor] = monitors(jobs.folder)
    assert monitor.ppid() not in [rank.pid for rank in ranks]

    def has_everything(request):
        batches = unmerge(request)
        pinged = {batch["rank"] for batch in batches if "'ping'" in str(batch["heartbeats"])}
        return len(pinged) == 8 and "device_stats" in str([batch for batch in batches if batch.get("by_monitor")])

    request = eventually(lambda: next(filter(has_everything, recorder.host_requests), None))
    assert request["shared"]["run"] == "test"
    for rank in ranks:
        rank.terminate()
    assert [jobs.wait(rank).returncode for rank in ranks] == [-signal.SIGTERM] * 8
    eventually(lambda: not monitors(jobs.folder))
    assert recorder.statuses() == ["terminated"] * 8


@pytest.mark.parametrize(
    ("source", "code", "status", "message"),
    [
        ("os.kill(os.getpid(), 9)", -9, "failed", "Killed by "),
        ("def load(): ctypes.string_at(0)\nload()", -11, "failed", ", at job0.py:7 in load"),
        ("os._exit(0)", 0, "finished", ""),
        ("os._exit(3)", 3, "failed", "Exited with code 3"),
        ("if not os.fork(): os.closerange(0, 3), time.sleep(600)\nos.kill(os.getpid(), 9)", -9, "failed", "Killed by "),
    ],
    ids=["killed", "segfault", "exit 0", "exit 3", "killed with a worker left"],
)
def test_a_rank_that_dies_without_a_word_is_reported(recorder, jobs, source, code, status, message):
    assert jobs.run(job(f"run.log({{'loss': 1}}, step=7)\n{source}")).returncode == code
    [end] = eventually(lambda: recorder.beats("end", by_monitor=True))
    assert (end["status"], end["step"]) == (status, 7) and message in end.get("message", "")
    eventually(lambda: not monitors(jobs.folder))


def test_a_rank_that_dies_before_its_monitor_has_started_is_reported(live, jobs):
    jobs.run("import os, trainbeat; trainbeat.init('early', labels={'team': 'nlp'}); os.kill(os.getpid(), 9)")
    live.wait_for_alert("early", "crash", "Killed by")
    assert (live.run("early")["state"], live.run("early")["labels"]) == ("failed", {"team": "nlp"})


def test_a_workers_crash_and_an_exec_are_no_deaths(recorder, jobs):
    source = """
        if not os.fork():
            ctypes.string_at(0)
        os.wait()
        os.execv("/bin/sh", ["sh", "-c", "echo ready; read line"])
    """
    process = ready(jobs, source)
    eventually(lambda: not monitors(jobs.folder))
    assert process.poll() is None and not recorder.beats("end")


@pytest.mark.parametrize(
    ("death", "status"),
    [
        (Death(-9), "failed"),
        (Death(None), "failed"),
        (Death(-9, had_sigterm=True), "terminated"),
        (Death(-6, had_sigterm=True), "terminated"),
        (Death(-15), "terminated"),
        (Death(-9, had_sigterm=True, was_asked_to_stop=True), "stopped"),
        (Death(0, was_asked_to_stop=True), "stopped"),
        (Death(-2), "stopped"),
        (Death(-9, wrapper_signals=[15]), "terminated"),
        (Death(-9, wrapper_signals=[2]), "stopped"),
        (Death(-9, is_interactive=True), "stopped"),
        (Death(-11, is_interactive=True), "failed"),
        (Death(-9, earlier_peer=PeerEnding(2, "failed", 0)), "terminated"),
        (Death(-9, earlier_peer=PeerEnding(2, "stopped", 0)), "stopped"),
        (Death(-11, earlier_peer=PeerEnding(2, "stopped", 0)), "failed"),
    ],
)
def test_only_a_death_that_nothing_explains_is_a_failure(death, status):
    assert ending_of_death(death).status == status


@pytest.mark.parametrize(
    "source",
    [
        "signal.signal(15, lambda *_: None); print('ready'); time.sleep(600)",
        "ctypes.PyDLL(None).system(b'echo ready; exec sleep 600 >&- 2>&-')",
    ],
    ids=["handles it", "holds the GIL"],
)
def test_a_sigkill_after_a_sigterm_to_all_of_a_job_stays_terminated(recorder, jobs, source):
    process = ready(jobs, source)
    [monitor] = monitors(jobs.folder)
    monitor.terminate(), process.terminate()
    eventually(recorder.statuses)
    assert monitor.is_running()
    process.kill()
    eventually(lambda: not monitors(jobs.folder))
    assert set(recorder.statuses()) == {"terminated"} and recorder.statuses(by_monitor=True)


@pytest.fixture
def without_py_spy(jobs, monkeypatch):
    """As where it may not attach to a process."""
    os.chmod(jobs.script("#!/bin/sh\nexit 1", "py-spy"), 0o755)
    monkeypatch.setenv("PATH", str(jobs.folder), prepend=os.pathsep)


HOLD_THE_GIL = {
    "computing": "import re; re.match('(a+)+$', 'a' * 99 + 'b')",
    "deadlocked": "lock = ctypes.create_string_buffer(64); [*map(libc.pthread_mutex_lock, (lock, lock))]",
    "sleeping": "libc.sleep(600)",
}


@pytest.mark.usefixtures("without_py_spy")
@pytest.mark.parametrize("how", HOLD_THE_GIL)
def test_a_rank_that_holds_the_gil_is_pinged_for_with_its_step_phase_stack_and_usage(recorder, jobs, how):
    source = f"""
        libc = ctypes.PyDLL(None)
        def 加载():
            run.log({{"loss": 1}}, step=2); {HOLD_THE_GIL[how]}
        with run.phase("eval"):
            加载()
    """
    process = jobs.python(job(source))
    eventually(lambda: len(stacks(recorder, by_monitor=True)) >= 5)
    first, *_, last = pings = stacks(recorder, by_monitor=True)
    assert "job0.py:11 in <module>\n" in last["stack"] and "job0.py:9 in 加载" in last["stack"]
    assert (last["step"], last["phase"]) == (2, "eval") and last["stack_age"] > first["stack_age"]
    assert any(ping["process_usage"]["cpu_seconds"] > 0.01 for ping in pings[1:]) or how != "computing"
    assert last["process_usage"]["read_bytes"] == 0
    assert process.poll() is None  # the sleep was not cut short
    process.kill()


def test_py_spy_adds_native_frames(recorder, jobs):
    if not shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])):
        pytest.skip("py-spy is not installed")
    process = jobs.python(job("def load(): ctypes.PyDLL(None).sleep(600)\nload()"))
    stack = eventually(lambda: stacks(recorder, by_monitor=True))[0]["stack"]
    assert "sleep" in stack.partition(" in load\n<native>/")[2]
    assert process.poll() is None
    process.kill()


def test_the_jobs_own_signal_handlers_and_faulthandler_are_left_alone(recorder, jobs, without_py_spy):
    source = """
        import faulthandler
        faulthandler.enable()
        for number in (signal.SIGURG, signal.SIGRTMAX - 5):
            signal.signal(number, lambda *_: print("signalled"))
        time.sleep(1)
        ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
        ctypes.string_at(0)
    """
    process = jobs.python(job(source))
    assert eventually(lambda: stacks(recorder, by_monitor=True))[0]["stack"] == "C code that holds the GIL"
    done = jobs.wait(process, input="\n")
    assert done.stdout == "" and "Fatal Python error: Segmentation fault" in done.stderr


def test_a_late_ranks_own_stack_gets_its_usage(recorder, jobs):
    jobs.python(job("while True: open('/dev/zero', 'rb').read(10**6), time.sleep(0.05)"))
    eventually(lambda: any(ping.get("process_usage", {}).get("read_bytes", 0) >= 10**6 for ping in stacks(recorder)))


def test_the_usage_beside_a_stack_leaves_out_the_healthy_steps_before_it(recorder, jobs):
    source = """
        for step in range(2, 30):
            open("/dev/zero", "rb").read(10**7), run.log({"loss": 1}, step=step), time.sleep(0.05)
        time.sleep(600)
    """
    jobs.python(job(source), env={"TRAINBEAT_PING_INTERVAL": "3"})
    usage = eventually(lambda: [ping["process_usage"] for ping in stacks(recorder) if "process_usage" in ping])
    assert usage[0]["read_bytes"] < 10**7


def test_a_stack_from_faulthandler_reads_like_a_ranks_own():
    dump = (
        'Stack (most recent call first):\n  File "/a/caf\\xe9.py", line ??? in f\n  File "b.py", line 3 in <module>\n'
    )
    assert parse_dump(dump) == "b.py:3 in <module>\n/a/café.py:0 in f"


STEADY = """
    import select
    print("ready")
    step = 1
    while not select.select([0], [], [], 0.02)[0]:
        run.log({"loss": 1}, step=(step := step + 1))
    print(step, run.flush(None), run.dropped)
"""


def test_a_monitor_that_is_frozen_thawed_and_killed_loses_nothing_and_the_rank_says_so(recorder, jobs):
    recorder.delay = 0.1  # so that there is usually a request on its way
    process = ready(jobs, STEADY)
    [monitor] = monitors(jobs.folder)

    def wait_for(problem):
        seen = len(recorder.beats("ping"))
        eventually(lambda: problem in [ping.get("no_monitor") for ping in recorder.beats("ping")[seen:]])

    monitor.suspend()
    try:
        wait_for("it does not answer")
    finally:
        monitor.resume()
    wait_for(None)
    monitor.kill()
    wait_for("it has ended")
    cpu_readings = len(recorder.beats("device_stats"))
    eventually(lambda: len(recorder.beats("device_stats")) > cpu_readings)
    last, flushed, dropped = jobs.wait(process, input="\n").stdout.split()
    assert (sorted(recorder.steps()), flushed, dropped) == (list(range(1, int(last) + 1)), "True", "0")
    assert recorder.statuses() == ["finished"]


def test_a_frozen_or_killed_monitor_pages_nobody_and_the_runs_page_says_so(live, jobs):
    source = START.replace('"test"', '"healthy", rules={"stall": {"after": 5}}') + textwrap.dedent(STEADY)
    process = jobs.python(source)
    assert process.stdout.readline() == "ready\n"
    [monitor], browser = monitors(jobs.folder), live.server.log_in()
    page = live.run("healthy")["url"]
    monitor.suspend()
    try:
        eventually(lambda: "without a monitor (it does not answer)" in browser.get(page).text)
        time.sleep(6)
    finally:
        monitor.kill()
    eventually(lambda: "without a monitor (it has ended)" in browser.get(page).text)
    last = int(jobs.wait(process, input="\n").stdout.split()[0])
    assert live.curve("healthy", "loss") == [(step, 1) for step in range(1, last + 1)]
    assert live.run("healthy")["state"] == "finished" and not live.server.alerts(live.run("healthy")["id"])


def test_a_job_ends_whole_while_its_monitor_is_frozen(recorder, jobs):
    process = ready(jobs, "print('ready'); input(); run.log({'loss': 2}, step=2); 1 / 0")
    [monitor] = monitors(jobs.folder)
    monitor.suspend()
    try:
        assert jobs.wait(process, input="\n").returncode == 1
        assert (recorder.steps(), recorder.statuses()) == ([1, 2], ["failed"])
    finally:
        monitor.resume()
    eventually(lambda: not monitors(jobs.folder))
    assert (recorder.steps(), recorder.statuses()) == ([1, 2], ["failed"])


def test_replies_and_refusals_reach_the_rank_and_one_monitor_serves_all_its_runs(recorder, jobs):
    source = """
        for name in ("a", "b"):
            with trainbeat.init(name, ping_interval=20) as run:
                time.sleep(0.6), run.log({"loss": 1, name: 1}), run.flush(None)
                print(run.url, run.should_stop(), run.dropped)
        print("done"), input()
    """
    recorder.stop = lambda batch: {"reason": "enough"} if batch["run"] == "b" else None
    recorder.override = lambda batch: (400, {"detail": "No."}) if "'a': 1" in str(batch) else None
    process = jobs.python(job(source))
    lines = [process.stdout.readline() for _ in range(3)]
    assert lines == [f"{recorder.url}/runs/1 False 1\n", f"{recorder.url}/runs/1 True 0\n", "done\n"]
    assert len(monitors(jobs.folder)) == 1 and "'b': 1" in str(recorder.host_requests)
    assert "answered 400: No" in jobs.wait(process, input="\n").stderr


def test_a_death_while_the_server_is_away_is_spooled_and_the_monitor_leaves(recorder, jobs, cli):
    process = ready(jobs, "print('ready'); time.sleep(600)")
    recorder.status = 503
    process.kill()
    eventually(lambda: not monitors(jobs.folder))
    recorder.recover()
    assert cli.command("sync").returncode == 0
    assert recorder.statuses(by_monitor=True, backfill=True) == ["failed"]


def test_the_monitor_holds_none_of_the_jobs_pipes_and_is_not_its_child(recorder, jobs):
    source = """
        import os
        read, write = os.pipe()
        os.set_inheritable(write, True)
        START
        os.close(write)
        try:
            os.wait()
        except ChildProcessError:
            print(os.read(read, 1), flush=True)
        os.close(1), os.close(2), input()
    """
    process = jobs.python(textwrap.dedent(source).replace("START", START), env={"TRAINBEAT_CONSOLE": "0"})
    assert (process.stdout.read(), process.stderr.read()) == ("b''\n", "")
    [monitor] = monitors(jobs.folder)
    assert os.getsid(monitor.pid) != os.getsid(process.pid)


@pytest.mark.parametrize(
    ("setup", "problem"),
    [
        ("os.environ['TRAINBEAT_MONITOR'] = '0'", "switched off"),
        ("sys.executable = '/usr/bin/uwsgi'", "it could not start"),
        ("sys.executable = '/nowhere/python'", "no_monitor"),
    ],
)
def test_without_a_monitor_the_rank_sends_for_itself_and_says_why(recorder, jobs, setup, problem):
    source = f"import os, sys, trainbeat; {setup}; trainbeat.init(console=False).log({{'loss': 1}}); input()"
    process = jobs.python(source)
    eventually(lambda: problem in str(recorder.beats("ping")) and recorder.beats("device_stats"))
    assert not monitors(jobs.folder) and not recorder.host_requests
    assert (jobs.wait(process, input="\n").stderr, recorder.steps()) == ("", [0])


def test_files_that_took_the_numbers_of_the_clients_are_not_touched(recorder, jobs):
    source = """
        from trainbeat.monitor.presence import presence
        with open("data", "w") as file:
            os.dup2(file.fileno(), presence().file)
        trainbeat.init("later").flush(None), time.sleep(1)
        ctypes.string_at(0)
    """
    assert jobs.run(job(source)).returncode == -signal.SIGSEGV
    assert (jobs.folder / "data").read_text() == "" and "has closed" in str(recorder.beats("ping", run="later"))


def test_another_users_end_of_the_socket_is_refused(monkeypatch):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        _sockets.check_peer(ours)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(PermissionError):
            _sockets.check_peer(ours)


def test_a_large_jobs_quiet_rank_follows_the_servers_pace(recorder, jobs):
    recorder.interval = 3000
    process = ready(jobs, STEADY, env={**PEERS, "RANK": "5", "LOCAL_RANK": "5"})
    time.sleep(0.5)
    before = len(recorder.requests)
    time.sleep(1.5)
    assert len(recorder.requests) - before <= 2  # rather than one each 0.2 s
    assert jobs.wait(process, input="\n").returncode == 0 and recorder.statuses() == ["finished"]


def test_a_hosts_ranks_have_the_same_moments_and_a_pace_spares_the_lead():
    early, late = Schedule(10, phase=0.25), Schedule(10, phase=0.25)
    assert early.next_ping(103) == late.next_ping(112.4) == 112.5 and late.next_ping(112.5) == 122.5
    assert (early.next_pack(112, leads=False), early.soon(112)) == (112.5, 112)
    early.pace = 30
    assert (early.next_ping(100), early.soon(100)) == (127.5, 107.5)
    assert (early.next_pack(100, leads=False), early.next_pack(100, leads=True)) == (107.5, 100.5)


def test_a_request_says_what_is_common_once_and_loses_nothing():
    def batch(rank, stack, **more):
        return {"run": "a", "rank": rank, **more, "heartbeats": [{"msg_type": "ping", "stack": stack}]}

    batches = [batch(0, "waits", config={"lr": 1}), batch(1, "waits"), batch(2, "loads")]
    request = merge(batches)
    assert (request["shared"], request["stacks"], unmerge(request)) == ({"run": "a"}, ["waits", "loads"], batches)


def test_a_few_unchanged_batches_go_as_their_senders_wrote_them():
    batches = [{"run": "a", "rank": rank, "heartbeats": [{"metrics": {"loss": 0.1}}]} for rank in range(3)]
    entries = [Entry(batch, print, text=json.dumps(batch).encode()) for batch in batches]
    assert entries[1].text in encode(entries[:2]) and unmerge(json.loads(encode(entries[:2]))) == batches[:2]
    assert json.loads(encode(entries)) == merge(batches)
    assert json.loads(encode([entries[0], entries[1]._replace(text=b"")])) == merge(batches[:2])


def test_another_ranks_error_lines_are_sent_without_waiting_for_its_next_ping(recorder, jobs):
    env = {**PEERS, "RANK": "5", "LOCAL_RANK": "5", "TRAINBEAT_PING_INTERVAL": "3000"}
    process = ready(jobs, "print('ready'), input(), print('KeyError: 7', flush=True), input()", env=env)
    print(file=process.stdin, flush=True)
    eventually(lambda: "KeyError: 7" in str(recorder.beats("console", by_monitor=True)))
    assert jobs.wait(process, input="\n").returncode == 0


@pytest.mark.parametrize(
    "news",
    [
        {"msg_type": "end"},
        {"msg_type": "console"},
        {"metrics": {"loss": 1}},
        {"msg_type": "device_stats", "metrics": {"gpu_lost": 1}},
    ],
)
def test_only_a_paced_hosts_periodic_report_is_routine(news):
    beats = [{"msg_type": "ping"}, {"msg_type": "stage_time"}, {"msg_type": "device_stats", "metrics": {"gpu_lost": 0}}]
    quiet = Entry({"heartbeats": beats}, print)
    assert is_routine([quiet], pace=30) and not is_routine([quiet], pace=0)
    assert not is_routine([quiet, Entry({"heartbeats": [news]}, print)], pace=30)
    assert not is_routine([quiet._replace(urgent=True)], pace=30)


def test_an_urgent_batch_hastens_the_request_and_large_ones_are_spread_over_several():
    batcher, entry = Batcher(), Entry({"heartbeats": [{}] * 2000}, print)
    batcher.add(entry, now=0)
    gathered_until = batcher.due_at
    for _ in range(4):
        batcher.add(entry, now=0, urgent=True)
    assert 0 < batcher.due_at < gathered_until
    assert [len(batcher.take()) for _ in range(3)] == [2, 2, 1] and batcher.due_at == float("inf")
