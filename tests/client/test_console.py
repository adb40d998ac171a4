"""Real jobs whose output is captured: it stays as it was whatever happens to Trainbeat's processes, and it is sent."""

import contextlib
import fcntl
import os
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import textwrap
import time
from pathlib import Path

import psutil
import pytest

from tests.client.recorder import eventually
from tests.client.test_console_lines import accounted_for
from tests.client.test_logs import MEGATRON
from tests.client.test_real_jobs import RENDEZVOUS
from tests.client.test_torchrun import TORCHRUN

pytestmark = pytest.mark.once

WRAPPER = (sys.executable, "-m", "trainbeat", "run", "--")
START = "import ctypes, os, signal, subprocess, sys, time, trainbeat\nlibc = ctypes.PyDLL(None)\n"
INIT = "run = trainbeat.init()\n"
BUFFERED = {"PYTHONUNBUFFERED": ""}
both = pytest.mark.parametrize("wrapped", [False, True])


def command(jobs, source, wrapped=False, init=INIT):
    return (*(WRAPPER if wrapped else ()), sys.executable, jobs.script(START + init + textwrap.dedent(source)))


def logged(recorder, **envelope):
    lines = [line for beat in recorder.beats("console", **envelope) for line in beat["lines"]]
    return [text for _, text in sorted(lines, key=lambda line: line[0])]


def helpers(word=""):
    """This test's relays and monitors. Its spool folder is in their environment, and in no other test's."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            is_helper = word in line and ("relay.process" in line or "trainbeat.monitor" in line)
            if is_helper and process.environ().get("TRAINBEAT_SPOOL_DIR") == os.environ["TRAINBEAT_SPOOL_DIR"]:
                found.append(process)
    return found


def helper(word):
    """The one monitor or relay. The relay's standby is its child."""
    found = eventually(lambda: helpers(word))
    [process] = [each for each in found if each.parent() not in found]
    return process


@both
def test_bytes_their_order_and_the_exit_code_are_as_without_trainbeat(recorder, jobs, wrapped):
    source = """
        import atexit
        atexit.register(print, "at exit")
        for n in range(3000):
            os.write(1 + n % 2, b"%d \\xff\\0\\r\\n" % n)
        subprocess.run("echo child; echo child >/dev/stderr", shell=True)
        if not (pid := os.fork()):
            sys.exit(print("fork"))
        assert os.wait()[0] == pid
        libc.printf(b"from C\\n"), print("buffered", end="")
        sys.exit(3)
    """

    def output(*job):
        done = jobs.wait(jobs.start("sh", "-c", 'exec "$@" 2>&1', "sh", *job, text=False, env=BUFFERED))
        return done.returncode, done.stdout

    assert output(*command(jobs, source, wrapped)) == output(*command(jobs, source, init=""))
    eventually(lambda: "from C" in "".join(logged(recorder)))
    assert logged(recorder)[:3003] == [*(f"{n} \ufffd" for n in range(3000)), "child", "child", "fork"]
    eventually(lambda: not helpers())


@pytest.mark.parametrize("flags", [(), ("-u",)])
def test_stdout_that_was_a_file_still_seeks_and_syncs(recorder, jobs, flags):
    source = """
        import io
        sys.stdout.reconfigure(encoding="utf-8"), sys.stderr.reconfigure(errors="replace")
        sys.stdout = io.TextIOWrapper(sys.stdout.detach(), encoding="utf-8")
        print("draft", flush=True), os.fsync(sys.stdout), os.fdatasync(2)
        assert (sys.stdout.tell(), open("log").read()) == (6, "draft\\n")
        sys.stdout.seek(0), sys.stdout.truncate(), print("ok")
    """
    python, script = command(jobs, source)
    jobs.wait(jobs.start("sh", "-c", '"$@" >log 2>&1', "sh", python, *flags, script, env=BUFFERED))
    assert (jobs.folder / "log").read_text() == "ok\n"


def test_a_file_is_complete_when_the_job_has_exited_and_nothing_is_left_running(recorder, jobs):
    with open(jobs.folder / "log", "wb") as log:
        subprocess.run(command(jobs, "os.write(1, b'x' * 5_000_000)"), stdout=log, timeout=120, check=True)
    assert (jobs.folder / "log").stat().st_size == 5_000_000
    eventually(lambda: not helpers())


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("victim", ["trainbeat.monitor", "relay.process", "wrapper"])
def test_output_survives_the_death_or_freezing_of_any_process_of_ours(recorder, jobs, victim, number):
    # C code writes far more than any pipe holds, and keeps the GIL until it is done.
    source = """
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print("ready"), input(), print("again"), input()
        libc.write(1, b"0123456789abcde\\n" * 500_000, 8_000_000)
        print("done", file=sys.stderr), print("done"), input()
    """
    job = jobs.start(*command(jobs, source, wrapped=victim == "wrapper"))
    assert job.stdout.readline() == "ready\n"
    eventually(lambda: logged(recorder))
    process = psutil.Process(job.pid) if victim == "wrapper" else helper(victim)
    process.send_signal(number)
    try:
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "again\n"
        print(file=job.stdin, flush=True)
        assert job.stdout.read(8_000_005) == "0123456789abcde\n" * 500_000 + "done\n"
        assert job.stderr.readline() == "done\n"
        eventually(lambda: "done" in logged(recorder))
        print(file=job.stdin, flush=True)
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    assert jobs.wait(job).returncode == (-9 if (victim, number) == ("wrapper", signal.SIGKILL) else 0)
    eventually(lambda: not helpers())


def test_a_relay_that_is_killed_while_c_code_holds_the_gil_does_not_block_the_job(recorder, jobs):
    source = """
        os.write(1, b"ready\\n"), libc.read(0, ctypes.create_string_buffer(1), 1)
        libc.write(1, b"0123456789abcde\\n" * 200_000, 3_200_000)
        print("done"), input()
    """
    # With this, no other thread gets the GIL between the two calls.
    job = jobs.start(*command(jobs, source, init=f"{INIT}sys.setswitchinterval(60)\n"))
    assert job.stdout.readline() == "ready\n"
    eventually(lambda: job_is_in(job, "pipe_read"))
    (relay := helper("relay.process")).kill()
    eventually(lambda: relay not in helpers())
    print(file=job.stdin, flush=True)
    assert job.stdout.read(3_200_005) == "0123456789abcde\n" * 200_000 + "done\n"
    assert jobs.wait(job, input="\n").returncode == 0
    eventually(lambda: not helpers())
    assert accounted_for(logged(recorder)) == 200_002


def test_a_killed_monitor_loses_no_line_and_none_is_stored_twice(recorder, jobs):
    source = """
        import select
        n = 0
        while not select.select([0], [], [], 0.01)[0]:
            print(n := n + 1)
    """
    recorder.delay = 0.3  # so that there is usually a batch on its way
    job = jobs.start(*command(jobs, source), env={"TRAINBEAT_PING_INTERVAL": "1.5"})
    eventually(lambda: logged(recorder, by_monitor=True))
    helper("trainbeat.monitor").kill()
    eventually(lambda: logged(recorder, by_monitor=None))
    printed = jobs.wait(job, input="\n").stdout.split()
    assert sorted(logged(recorder), key=int) == printed


def job_is_in(job, kernel_function):
    return kernel_function in Path(f"/proc/{job.pid}/wchan").read_text()


@both
def test_printed_lines_are_in_the_file_at_once_and_in_the_order_of_the_ranks_turns(recorder, jobs, wrapped):
    source = """
        first, second = os.pipe(), os.pipe()
        rank = int(not os.fork())
        mine, theirs = (first[0], second[1]) if rank else (second[0], first[1])
        run = trainbeat.init("turns", rank=rank, world_size=2)
        os.write(theirs, b"." * (1 + rank)), os.read(mine, 1)
        for n in range(rank, 2000, 2):
            os.read(mine, 1), print(f"{n:04}")
            assert os.path.getsize("log") == 5 * (n + 1)
            os.write(theirs, b".")
        os.kill(os.getpid(), 9) if rank else os.wait()
    """
    job = jobs.start("sh", "-c", 'exec "$@" >log', "sh", *command(jobs, source, wrapped, init=""))
    assert "AssertionError" not in job.stderr.readline() and jobs.wait(job).returncode == 0
    assert (jobs.folder / "log").read_text().split() == [f"{n:04}" for n in range(2000)]
    eventually(lambda: not helpers())
    assert logged(recorder, rank=0) == [f"{n:04}" for n in range(0, 2000, 2)]


def test_python_and_c_keep_their_order_and_an_interrupt_repeats_nothing(recorder, jobs):
    source = """
        for n in range(0, 3000, 3):
            print(n, flush=True), os.write(1, b"%d\\n" % (n + 1)), print(n + 2, flush=True)
            time.sleep(0.002 * (n % 30 == 0))
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        numbers = iter(range(3000, 10**9))
        for _ in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                for n in numbers:
                    sys.stdout.write(f"{n}\\n"), sys.stdout.flush()
            except KeyboardInterrupt:
                pass
    """
    jobs.wait(jobs.start("sh", "-c", 'exec "$@" >log', "sh", *command(jobs, source), env=BUFFERED))
    numbers = list(map(int, (jobs.folder / "log").read_text().split()))
    assert numbers[:3000] == list(range(3000)) and numbers == sorted(set(numbers))
    eventually(lambda: not helpers())
    assert logged(recorder)[:3000] == list(map(str, range(3000)))


@pytest.mark.parametrize("first", [(), ("sh", "-c", '"$@"; exit', "sh"), WRAPPER], ids=["job", "shell", "wrapper"])
def test_a_container_that_ends_with_the_job_loses_none_of_its_output(recorder, jobs, first):
    container = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc")
    if not shutil.which("unshare") or subprocess.run([*container, "true"]).returncode:
        pytest.skip("there are no PID namespaces")
    source = """
        print("first"), input()
        os.write(1, b"x" * 100_000), libc.dprintf(1, b"last words"), ctypes.string_at(0)
    """
    job = jobs.start(*container, *first, *command(jobs, source))
    assert job.stdout.readline() == "first\n"
    eventually(lambda: "first" in logged(recorder))
    print(file=job.stdin, flush=True)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(4)  # a slow reader
    assert job.stdout.read() == "x" * 100_000 + "last words"


@both
def test_a_reader_that_leaves_breaks_the_pipe_and_one_that_waits_gets_its_end(recorder, jobs, wrapped):
    job = jobs.start(*command(jobs, "while True: print('y')", wrapped))
    assert job.stdout.readline() == "y\n"
    job.stdout.close()
    assert "BrokenPipeError" in job.stderr.read() and job.wait(60) == 1
    if not wrapped:  # a wrapper holds its own stdout
        job = jobs.start(*command(jobs, "print('bye'), os.close(1), input()"))
        assert job.stdout.read() == "bye\n" and job.poll() is None


def test_a_slow_reader_gets_all_that_a_killed_rank_under_the_wrapper_wrote(recorder, jobs):
    source = "os.write(1, b'x' * 70_000), time.sleep(0.5), os.write(1, b'y' * 50_000), os.kill(os.getpid(), 9)"
    job = jobs.start(*command(jobs, source, wrapped=True))
    assert job.wait(120) == -9
    assert job.stdout.read() == "x" * 70_000 + "y" * 50_000


class Terminal:
    """A job on a terminal of its own, which controls it."""

    def __init__(self, jobs, job):
        self.keys, theirs = os.openpty()
        self.resize(132)
        self.process = subprocess.Popen(job, preexec_fn=lambda: self._take(theirs))
        jobs.started.append(self.process)
        self.process.stdin = self.process.stdout = self.process.stderr = open(self.keys, "rb", 0)  # noqa: SIM115
        os.close(theirs)
        self.screen = b""

    def _take(self, terminal):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.login_tty(terminal)

    def resize(self, columns):
        fcntl.ioctl(self.keys, termios.TIOCSWINSZ, struct.pack("4H", 40, columns, 0, 0))

    def answer(self, prompt, keys=b""):
        while prompt not in self.screen:
            assert select.select([self.keys], [], [], 60)[0], self.screen
            self.screen += os.read(self.keys, 4096)
        self.screen = self.screen.partition(prompt)[2]
        os.write(self.keys, keys)


@both
def test_a_terminal_keeps_its_size_colours_prompts_debugger_and_ctrl_c(recorder, jobs, wrapped, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    source = """
        import curses, readline
        print("\\x1b[31m" + input(f"{os.isatty(1)} {os.isatty(2)} {os.get_terminal_size().columns}? ") + "\\x1b[0m")
        while os.get_terminal_size().columns != 90:
            time.sleep(0.05)
        breakpoint()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("key", curses.wrapper(lambda window: (window.addstr("press"), window.getkey())[1]))
        try:
            print("waiting")
            while True:
                time.sleep(0.1)
        except KeyboardInterrupt:
            sys.exit("interrupted")
    """
    terminal = Terminal(jobs, command(jobs, source, wrapped))
    terminal.answer(b"True True 132? ", b"red\n")
    terminal.answer(b"\x1b[31mred\x1b[0m\r\n")
    terminal.resize(90)
    terminal.answer(b"(Pdb) ", b"p 6 * 7\n")
    terminal.answer(b"42\r\n"), terminal.answer(b"(Pdb) ", b"c\n")
    terminal.answer(b"press", b"q")
    terminal.answer(b"key q"), terminal.answer(b"waiting\r\n", b"\x03")
    terminal.answer(b"interrupted\r\n")
    assert terminal.process.wait(60) == 1
    assert termios.tcgetattr(terminal.keys)[3] & termios.ICANON
    eventually(lambda: "red" in logged(recorder))


@pytest.mark.parametrize(("wrapped", "init"), [(False, INIT), (True, INIT), (True, "")], ids=["client", "both", "run"])
def test_what_is_typed_at_a_prompt_is_shown_and_not_sent(recorder, jobs, wrapped, init, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    source = "import readline\nprint('got', len(input('Passphrase? ')))"
    terminal = Terminal(jobs, command(jobs, source, wrapped, init))
    terminal.answer(b"Passphrase? ", b"open ")
    terminal.answer(b"open ")
    time.sleep(0 if init else 1)  # a wrapper has to see the terminal while it waits for keys
    os.write(terminal.keys, b"sesame\n")
    terminal.answer(b"sesame\r\ngot 11\r\n")
    assert terminal.process.wait(60) == 0
    eventually(lambda: not helpers())
    prompt, answer = logged(recorder)
    # readline writes its prompt letter by letter, and a wrapper alone takes all but the first that it reads for typing.
    assert prompt == "Passphrase?" or (not init and "Passphrase?".startswith(prompt))
    assert answer == "got 11" and "sesame" not in str(recorder.requests)


def test_pytest_keeps_its_own_capture(recorder, jobs):
    test = (
        "import os, trainbeat\ndef test(capfd):\n trainbeat.init(), os.write(1, b'x')\n assert capfd.readouterr().out"
    )
    job = jobs.start(sys.executable, "-m", "pytest", jobs.script(test), env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
    assert jobs.wait(job).returncode == 0 and logged(recorder) == []


def test_a_job_that_closes_every_descriptor_or_has_no_relay_still_prints(recorder, jobs):
    source = """
        run.flush(None), os.closerange(3, 200)
        files = [open(f"file{n}", "w") for n in range(40)]
        time.sleep(0.7), run.finish()
        assert all(os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)) for file in files)
        assert not any(os.path.getsize(file.name) for file in files)
        print("printed")
    """
    quiet = {"TRAINBEAT_PING_INTERVAL": "20"}
    assert jobs.wait(jobs.start(*command(jobs, source), env=quiet)).stdout == "printed\n"
    done = jobs.wait(jobs.start(*command(jobs, "print('printed')", init=f"sys.executable = '/no/python'\n{INIT}")))
    assert (done.returncode, done.stdout) == (0, "printed\n") and "output is not sent" in done.stderr


@both
@pytest.mark.parametrize("how", ["argument", "variable"])
def test_the_console_can_be_switched_off(recorder, jobs, wrapped, how):
    init, env = ("trainbeat.init(console=False)\n", {}) if how == "argument" else (INIT, {"TRAINBEAT_CONSOLE": "0"})
    done = jobs.wait(jobs.start(*command(jobs, "print('private')", wrapped, init), env=env))
    eventually(lambda: not helpers())
    assert done.stdout == "private\n" and "finished" in recorder.statuses() and logged(recorder) == []


@pytest.mark.parametrize("death", ["ctypes.string_at(0)", "os.abort()", "os.kill(os.getpid(), 9)"])
def test_a_ranks_last_words_are_in_its_log_and_its_ending(recorder, jobs, death):
    source = f"""
        os.environ["LATE_API_KEY"] = "set-after-init-42"
        libc.dprintf(2, b"%s\\n" * 2, b"using set-after-init-42", b"free(): invalid pointer"), {death}
    """
    done = jobs.wait(jobs.start(*command(jobs, source), env={"RANK": "3", "WORLD_SIZE": "4", "TRAINBEAT_RUN": "r"}))
    assert done.returncode < 0 and "free(): invalid pointer\n" in done.stderr
    [end] = eventually(lambda: recorder.beats("end"))
    assert end["status"] == "failed" and "free(): invalid pointer" in end["message"]
    eventually(lambda: logged(recorder, rank=3)[:2] == ["using [redacted]", "free(): invalid pointer"])
    assert "after-init" not in str(recorder.requests)


@pytest.mark.parametrize("monitor", ["1", "0"])
def test_each_run_of_a_process_gets_its_own_lines(recorder, jobs, monitor):
    source = """
        for name in "ab":
            with trainbeat.init(name):
                print("in", name)
            print("between")
        sys.stdout.flush()
        with trainbeat.init("c"):
            raise KeyError("labels")
    """
    jobs.wait(jobs.start(*command(jobs, source, init=""), env={**BUFFERED, "TRAINBEAT_MONITOR": monitor}))
    eventually(lambda: not helpers())
    assert (logged(recorder, run="a"), logged(recorder, run="b")) == (["in a"], ["in b"])
    assert logged(recorder, run="c")[-1:] == ["KeyError: 'labels'"] * (monitor == "1")


def test_lines_wait_in_the_spool_while_the_server_is_down(offline, jobs, cli):
    jobs.wait(jobs.start(*command(jobs, "print('kept')")))
    eventually(lambda: not helpers())
    offline.recover()
    assert cli.command("sync").returncode == 0 and logged(offline, backfill=True).count("kept") == 1


def test_a_flood_is_cut_and_counted(recorder, jobs):
    source = "sys.stdout.write(''.join(f'line {n}\\n' for n in range(1_000_000)))"
    assert jobs.wait(jobs.start(*command(jobs, source))).stdout.count("\n") == 1_000_000
    eventually(lambda: not helpers())
    texts = logged(recorder)
    assert {"line 0", "line 999999"} <= set(texts) and len(texts) < 200_000
    # On a busy machine the rank takes over from a slow monitor, which can part a line.
    assert accounted_for(texts) == pytest.approx(1_000_000, abs=10)


def test_under_the_wrapper_no_line_is_sent_twice_even_through_tee(recorder, jobs):
    job = " ".join(command(jobs, "print(sys.argv[1])"))
    jobs.wait(jobs.start(*WRAPPER, "sh", "-c", f"echo before; {job} direct; echo after"))
    jobs.wait(jobs.start(*WRAPPER, "sh", "-c", f"{job} piped | tee log"))
    eventually(lambda: not helpers())
    assert logged(recorder, wrapper=True) == ["before", "after"]
    assert logged(recorder, wrapper=None) == ["direct", "piped"]


def stored(live, name, **query):
    return live.server.get(f"runs/{live.run(name)['id']}/logs", limit=1000, **query)["results"]


@pytest.mark.processes
@both
def test_torchruns_ranks_are_told_apart_and_a_crash_in_c_keeps_its_last_words(live, jobs, wrapped):
    pytest.importorskip("torch")
    source = """
        from tqdm import tqdm
        rank = int(os.environ["RANK"])
        for step in tqdm(range(200), f"bar{rank}", mininterval=0):
            run.log({"loss": 1}, step=step), print(f"rank {rank} step {step}")
        open(f"done{rank}", "w").close()
        while rank == 0 or not os.path.exists("done0"):
            time.sleep(0.05)
        libc.dprintf(2, b"kernel.cu:7: bad index with %s\\n", os.environ["HF_TOKEN"].encode()), os.abort()
    """
    name, script = f"console-{wrapped}", command(jobs, source)[1]
    env = {"TRAINBEAT_RUN": name, "HF_TOKEN": "not-for-the-server-1"}
    done = jobs.wait(jobs.start(*WRAPPER * wrapped, *TORCHRUN, *RENDEZVOUS, script, env=env))
    assert done.returncode == 1 and done.stdout.count(" step ") == 400 and "not-for-the-server-1" in done.stderr
    eventually(lambda: not helpers())
    lines = stored(live, name)
    lead, other = ([one["text"] for one in lines if (one["source"], one["rank"]) == ("rank", n)] for n in (0, 1))
    assert [text for text in lead if "step" in text] == [f"rank 0 step {step}" for step in range(200)]
    assert ["200/200" in text for text in lead if "bar" in text] == [True]
    assert "kernel.cu:7: bad index with [redacted]" in other and "rank 1 step 0" not in other
    launcher = "\n".join(one["text"] for one in lines if one["source"] == "wrapper")
    assert ("ChildFailedError" in launcher, " step " in launcher) == (wrapped, False)
    assert "not-for-the-server" not in str(lines)


@pytest.mark.processes
def test_tail_sends_each_line_once_with_the_logs_own_times(live, jobs):
    def texts():
        return [line["text"] for line in stored(live, "tailed")]

    def append(text):
        with log.open("a") as file:
            file.write(text)

    log = jobs.folder / "train.log"
    log.write_text("starting\n2024-02-01T08:00:00Z step=1 loss=3\n\r1/2\r2/2\n")
    for more in ("", "2024-02-01T08:00:09Z step=2 loss=2\n", "half"):
        assert jobs.command("tail", "--run", "tailed", "--no-follow", str(log)).returncode == 0
        append(more)
    history = ["starting", "2024-02-01T08:00:00Z step=1 loss=3", "2/2", "2024-02-01T08:00:09Z step=2 loss=2"]
    assert texts() == history and "2024-02-01" in str(stored(live, "tailed")[0]["time"])
    following = jobs.trainbeat("tail", "--run", "tailed", str(log))
    following.stderr.readline()
    append(" a line\n")
    eventually(lambda: len(texts()) > 4)
    following.send_signal(signal.SIGINT), jobs.wait(following)
    append("the end\n")
    jobs.command("tail", "--run", "tailed", "--no-follow", str(log))
    assert texts() == [*history, "half a line", "the end"]


def test_tail_sends_the_lines_again_to_a_run_that_was_deleted(recorder, cli):
    log = cli.script(MEGATRON, "train.log")
    cli.command("tail", "--run", "old", "--no-follow", log)
    first, recorder.requests[:] = recorder.beats("console"), []
    recorder.override = lambda batch: (200, {"accepted": 1, "run_id": 2, "run_url": f"{recorder.url}/runs/2"})
    cli.command("tail", "--run", "old", "--no-follow", log)
    assert first and recorder.requests[-1]["heartbeats"] == first
