import os
import shutil
import signal
import ssl
import subprocess
import sys

import pytest

from tests.client.recorder import Recorder, eventually
from tests.client.test_delivery import LOGS_AND_EXITS, spooled
from tests.client.test_logs import MEGATRON

pytestmark = pytest.mark.once


def wrap(jobs, source, *flags, **options):
    return jobs.trainbeat("run", "--run", "wrapped", *flags, "--", sys.executable, jobs.script(source), **options)


def test_input_output_and_the_exit_code_pass_through_untouched(recorder, jobs):
    source = """
        import os, sys
        os.write(1, b"\\xff\\0step=1 loss=2.5\\r\\n" + sys.stdin.buffer.read() + b"x" * 300_000)
        os.write(2, b"CUDA out of memory")
        sys.exit(3)
    """
    done = jobs.wait(wrap(jobs, source, text=False), input=b"typed\n")
    assert (done.returncode, done.stderr) == (3, b"CUDA out of memory")
    assert done.stdout == b"\xff\0step=1 loss=2.5\r\ntyped\n" + b"x" * 300_000
    assert recorder.points("loss", run="wrapped", wrapper=True) == [(1, 2.5)]
    [end] = recorder.beats("end")
    assert end["status"] == "failed" and "code 3" in end["message"] and "CUDA out of memory" in end["message"]


def test_a_job_on_a_terminal_keeps_its_terminal_and_the_address_is_shown(recorder, jobs, monkeypatch):
    monkeypatch.delenv("TRAINBEAT_QUIET")
    ours, theirs = os.openpty()
    script = jobs.script(r"import os; os.write(1, f'{os.isatty(1)} {os.isatty(2)}\n'.encode())")
    command = [sys.executable, "-m", "trainbeat", "run", "--", sys.executable, script]
    subprocess.run(command, stdout=theirs, stderr=theirs, timeout=120, check=True)
    address = f"trainbeat: this run is at {recorder.url}/runs/1\r\n".encode()
    assert os.read(ours, 1000) in (address + b"True True\r\n", b"True True\r\n" + address)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, "terminated"), (signal.SIGINT, "stopped"), (signal.SIGUSR1, "failed")]
)
def test_signals_reach_the_job_and_its_death_is_the_wrappers(recorder, jobs, number, status):
    process = wrap(jobs, "import time; print('ready'); time.sleep(600)")
    assert process.stdout.readline() == "ready\n"
    eventually(lambda: recorder.beats("ping") and recorder.beats("device_stats"))
    process.send_signal(number)
    assert (jobs.wait(process).returncode, recorder.statuses()) == (-number, [status])
    assert "stack" not in str(recorder.beats("ping"))


def test_a_job_that_is_killed_is_a_crash(recorder, jobs):
    assert jobs.wait(wrap(jobs, "import os; os.kill(os.getpid(), 9)")).returncode == -9
    assert "Killed by SIGKILL" in recorder.beats("end")[0]["message"]


def test_a_command_that_does_not_exist_is_a_crash_too(recorder, jobs):
    done = jobs.command("run", "--", "./no-such-job")
    assert (done.returncode, recorder.statuses()) == (127, ["failed"])
    assert "cannot run ./no-such-job" in done.stderr


def test_a_daemon_that_the_job_leaves_behind_does_not_hold_the_wrapper(recorder, jobs):
    done = jobs.command("run", "--", "sh", "-c", "sleep 600 & echo started")
    assert (done.stdout, recorder.statuses()) == ("started\n", ["finished"])


def test_a_process_that_outlives_the_command_can_still_print(recorder, jobs):
    late = "(until [ -e go ]; do sleep 0.1; done; echo late; echo late >&2; touch alive) &"
    jobs.wait(jobs.start("sh", "-c", f"{sys.executable} -m trainbeat run -- sh -c '{late}' > out"))
    (jobs.folder / "go").touch()
    eventually(lambda: (jobs.folder / "alive").exists() and (jobs.folder / "out").read_text() == "late\n")


def test_a_wrapper_that_cannot_set_itself_up_still_runs_the_job(recorder, jobs):
    done = jobs.run("""
        import sys, tempfile, trainbeat.cli
        tempfile.tempdir = "/no/such/folder"
        sys.argv[1:] = ["run", "--", "sh", "-c", "echo hello; exit 4"]
        trainbeat.cli.main()
    """)
    assert (done.returncode, done.stdout) == (4, "hello\n") and "unwatched" in done.stderr


def test_secrets_in_a_crashed_jobs_output_are_not_sent(recorder, jobs):
    script = "echo $TRAINBEAT_TOKEN WANDB_API_KEY=0123abcd postgres://me:hunter2@db; echo disk full; exit 1"
    assert "hunter2" in jobs.command("run", "--", "sh", "-c", script).stdout
    [end] = recorder.beats("end")
    assert "disk full" in end["message"]
    assert not [secret for secret in ("test-token", "123abcd", "hunter2") if secret in end["message"]]


def test_the_wrapper_does_not_wait_again_for_a_server_that_the_job_gave_up_on(offline, jobs):
    offline.misbehave("hung")
    source = """
        import sys, trainbeat._sender, trainbeat.cli
        trainbeat._sender.EXIT_REPLY_TIMEOUT = trainbeat._settings.MAX_EXIT_WAIT = 600  # the wrapper's alone
        sys.argv[1:] = ["run", "--inject", "--", sys.executable, "-c", "exit(7)"]
        trainbeat.cli.main()
    """
    assert jobs.wait(jobs.python(source), timeout=120).returncode == 7


def test_with_no_server_the_job_just_runs(jobs):
    done = jobs.command("run", "--", "sh", "-c", "echo hello; exit 4")
    assert (done.returncode, done.stdout) == (4, "hello\n")


def test_a_stop_becomes_sigterm_even_behind_a_shell(recorder, jobs):
    source = """
        import signal, sys, time
        signal.signal(signal.SIGTERM, lambda *args: (time.sleep(1.5), print("saved"), sys.exit(0)))
        print("ready")
        while True:  # Python runs no handler for a signal that lands just before a sleep, until that is over
            time.sleep(0.1)
    """
    process = jobs.trainbeat("run", "--inject", "--", "sh", "-c", f"{sys.executable} {jobs.script(source)}; true")
    assert process.stdout.readline() == "ready\n"
    recorder.stop = lambda batch: {"reason": "plateau"}
    assert jobs.wait(process).stdout == "saved\n"
    assert [(end["status"], end["message"]) for end in recorder.beats("end")] == [("stopped", "Asked to stop: plateau")]


def test_a_job_that_fails_because_another_node_was_stopped_is_stopped(recorder, jobs):
    process = wrap(jobs, "input(); raise ConnectionError", "--inject", env={"TRAINBEAT_PING_INTERVAL": "20"})
    eventually(lambda: len({batch["process"] for batch in recorder.batches}) == 2)
    recorder.stop = lambda batch: {"reason": "plateau"}
    jobs.wait(process, input="\n")
    assert set(recorder.statuses()) == {"stopped"}


@pytest.mark.parametrize("flags", [(), ("--inject",)])
def test_a_job_with_its_own_client_is_sent_once_and_stops_itself(recorder, jobs, flags):
    source = """
        import time, trainbeat
        run = trainbeat.init(config={"lr": 1})
        run.should_stop(), run.log({"loss": 2}, step=1), print("step=1 loss=2")
        while not run.should_stop():
            time.sleep(0.05)
        time.sleep(1), print("saved")
    """
    process = wrap(jobs, source, *flags)
    process.stdout.readline()
    recorder.stop = lambda batch: {"reason": "plateau"}
    assert jobs.wait(process).stdout == "saved\n"
    assert recorder.points("loss", run="wrapped") == [(1, 2)]
    assert recorder.statuses() == ["stopped", "stopped"]
    assert len({batch["process"] for batch in recorder.batches}) == 2
    assert {"lr": 1} in [batch.get("config") for batch in recorder.batches]


def test_the_wrapper_leaves_the_stall_to_a_run_that_the_job_names_until_it_sees_steps_itself(recorder, jobs):
    source = """
        import sys, trainbeat
        trainbeat.init("own name").log({"loss": 2}, step=1)
        sys.stdin.readline(), print("step=1 loss=2"), sys.stdin.readline()
    """
    process = wrap(jobs, source, "--rules", '{"stall": {"after": 600}}')
    for enabled in (False, True):
        rules = {"stall": {"enabled": enabled, "after": 600}}
        eventually(lambda rules=rules: rules in [one.get("rules") for one in recorder.batches if one.get("wrapper")])
        process.stdin.write("\n")
        process.stdin.flush()
    assert jobs.wait(process).returncode == 0
    assert not any(batch.get("rules") for batch in recorder.batches if batch["run"] == "own name")


def test_inject_starts_one_client_a_rank_and_keeps_the_sites_own_customization(recorder, jobs):
    jobs.script("MARK = 'theirs'", "sitecustomize.py")
    source = """
        import subprocess, sys, sitecustomize
        print(sitecustomize.MARK)
        subprocess.run([sys.executable, "-c", "pass"])
        1 / 0
    """
    done = jobs.wait(wrap(jobs, source, "--inject", env={"PYTHONPATH": str(jobs.folder)}))
    assert (done.returncode, done.stdout) == (1, "theirs\n")
    [end] = recorder.beats("end", wrapper=None)
    assert end["status"] == "failed" and "ZeroDivisionError" in end["message"]


def test_an_injected_job_that_catches_its_own_exit_has_finished(recorder, jobs):
    jobs.wait(wrap(jobs, "import sys\ntry: sys.exit(1)\nexcept SystemExit: pass", "--inject"))
    assert recorder.statuses() == ["finished", "finished"]


def test_inject_finds_the_trainer_among_a_shell_scripts_pythons(recorder, jobs):
    jobs.script("", "jax.py")
    helper, trainer = jobs.script("print(1)"), jobs.script("import jax, sys; sys.exit(5)")
    jobs.command("run", "--inject", "--", "sh", "-c", f"{sys.executable} {helper}; {sys.executable} {trainer}; true")
    assert [end["message"] for end in recorder.beats("end", wrapper=None)] == ["Exited with code 5"]


def test_tail_sends_a_finished_log_as_history_once(recorder, cli):
    log = cli.script(f"{MEGATRON}[after training is done] datetime: 2024-02-01 08:00:00\n", "train.log")
    for _ in range(2):
        assert cli.command("tail", "--run", "old", "--no-follow", log).returncode == 0
    assert recorder.steps("lm loss", run="old", backfill=True) == [1, 2]
    assert all(batch["backfill"] for batch in recorder.requests)
    assert recorder.statuses() == ["finished"]


@pytest.mark.parametrize(
    ("content", "said"), [(None, "No such file"), (b"hello\n", "no steps or metrics"), (b"\x1f\x8b\x08", "compressed")]
)
def test_tail_says_why_it_cannot_read_a_file(recorder, cli, content, said):
    if content:
        (cli.folder / "log").write_bytes(content)
    done = cli.command("tail", "--no-follow", "log")
    assert done.returncode == 1 and said in done.stderr and "Traceback" not in done.stderr


def test_tail_retries_its_history_and_sends_it_once(recorder, cli):
    failures = [(503, {}), (429, {})]
    recorder.override = lambda batch: failures.pop() if failures else None
    done = cli.command("tail", "--no-follow", cli.script("step=1 loss=2\nTraining finished.", "train.log"))
    assert (done.returncode, done.stdout) == (0, f"Sent 2 heartbeats to {recorder.url}/runs/1 (finished)\n")
    assert (recorder.steps(), recorder.beats("ping")) == ([1], []) and recorder.batches[0]["experiment"]


@pytest.mark.parametrize("status", [400, 401, 404, 500])
def test_tail_says_why_the_server_does_not_take_its_history_and_spools_nothing(recorder, cli, tmp_path, status):
    recorder.status = status
    done = cli.command("tail", "--no-follow", cli.script("step=1 loss=2", "train.log"))
    assert done.returncode == 1 and str(status) in done.stderr.splitlines()[-1] and "spool" not in done.stderr
    assert not spooled(tmp_path)


def test_tail_waits_out_an_outage_before_it_follows(recorder, jobs):
    recorder.status = 503
    jobs.trainbeat("tail", jobs.script("step=1 loss=2\n", "train.log"))
    eventually(lambda: len(recorder.requests) > 4)
    recorder.recover()
    eventually(lambda: recorder.beats("ping"))
    assert recorder.batches[0]["backfill"] and recorder.steps() == [1]


def test_tail_follows_a_log_through_half_lines_and_rotation(recorder, jobs):
    log = jobs.folder / "train.log"
    log.write_text("step=1 loss=3\nstep=2 loss=2")
    process = jobs.trainbeat("tail", str(log))
    eventually(lambda: recorder.beats("ping"))
    with log.open("a") as file:
        file.write(".5\n")
    log.rename(jobs.folder / "train.log.1")
    log.write_text("step=3 loss=1\n")
    eventually(lambda: len(recorder.steps()) == 3)
    process.send_signal(signal.SIGINT)
    assert jobs.wait(process).returncode == 0
    assert recorder.points("loss", backfill=True) == [(1, 3)]
    assert recorder.points("loss", backfill=None) == [(2, 2.5), (3, 1)]
    assert len({batch["process"] for batch in recorder.batches}) == 1


def test_sync_delivers_a_killed_jobs_spool_and_skips_damage(offline, jobs, tmp_path):
    source = "import trainbeat; run = trainbeat.init(); run.log({'loss': 1}); run.flush(0); input()"
    process = jobs.python(source, env={"TRAINBEAT_CONSOLE": "0"})
    eventually(lambda: spooled(tmp_path))
    assert "Sent 0" in jobs.command("sync").stdout  # its owner is alive
    process.kill(), process.wait()
    (spooled(tmp_path)[0].parent / "0-1.json.gz").write_bytes(b"\x1f\x8b cut short")
    assert jobs.command("sync").returncode == 1
    offline.recover()
    assert [jobs.command("sync").returncode for _ in range(2)] == [0, 0]
    assert offline.steps(backfill=True) == [0]
    assert not list((tmp_path / "spool").iterdir())


def test_sync_sends_to_another_address_only_when_told(recorder, jobs, tmp_path):
    gone = Recorder().listen()
    gone.status = 401
    jobs.run(LOGS_AND_EXITS, env={"TRAINBEAT_URL": gone.url})
    gone.close()
    assert "--all" in jobs.command("sync").stderr and not recorder.requests
    assert jobs.command("sync", "--all", str(spooled(tmp_path)[0].parent)).returncode == 0
    assert len(recorder.steps()) == 5


def test_sync_takes_the_current_folder(offline, jobs, tmp_path):
    offline.misbehave("500")
    jobs.run(LOGS_AND_EXITS)
    offline.recover()
    jobs.folder = spooled(tmp_path)[0].parent
    assert jobs.command("sync", ".").returncode == 0
    assert len(offline.steps()) == 5


def test_a_spool_in_a_newer_format_is_left_alone(recorder, cli, tmp_path):
    folder = tmp_path / "spool" / "abc"
    folder.mkdir(parents=True)
    (folder / "owner.json").write_text('{"format": 2}')
    assert "newer client" in cli.command("sync").stderr
    assert (folder / "owner.json").exists()


def test_check_says_what_is_wrong(offline, cli):
    def problem(**env):
        done = cli.command("check", env=env)
        assert done.returncode == 1 and done.stderr.count("\n") == 1
        return done.stderr

    assert "set TRAINBEAT_URL" in problem(TRAINBEAT_URL="")
    assert "connection was refused" in problem()
    through_proxy = problem(http_proxy=offline.url.replace("//", "//me:hunter2@"))
    assert "NO_PROXY" in through_proxy and "hunter2" not in through_proxy
    offline.listen()
    assert "use http://" in problem(TRAINBEAT_URL=offline.url.replace("http", "https"))
    assert "characters" in problem(TRAINBEAT_TOKEN="“abc”")
    offline.override = lambda batch: (200, b"<html>")
    assert "not as a Trainbeat server" in problem()


def test_check_names_a_private_ca_and_accepts_its_file(jobs):
    pem = jobs.folder / "ca.pem"
    openssl = shutil.which("openssl") or pytest.skip("openssl is not installed")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([openssl, *request.split(), "-keyout", f"{pem}.key", "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, f"{pem}.key")
    secure = Recorder(tls).listen()
    assert "set REQUESTS_CA_BUNDLE" in jobs.command("check", "--url", secure.url).stderr
    assert jobs.command("check", "--url", secure.url, env={"REQUESTS_CA_BUNDLE": str(pem)}).returncode == 0
    secure.close()
