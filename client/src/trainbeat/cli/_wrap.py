"""`trainbeat run`: the job as a child, which must not be able to tell that it is watched."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import psutil

from trainbeat import _flight as flight
from trainbeat import _settings as settings
from trainbeat import _wrapper as wrapper
from trainbeat._endings import Ending, cause_of_exit
from trainbeat._errors import warn
from trainbeat._inject import WRAPPER_PID
from trainbeat._launch import WRAPPER, announce_wrapper
from trainbeat._progress import Beat
from trainbeat._ranks import Placement, wrapper_placement
from trainbeat._run import Run
from trainbeat._signals import REPORT_DEADLINE, exit_timeout, start_thread
from trainbeat.cli._commands import CommandError, wrapper_settings
from trainbeat.cli._log_formats import Format
from trainbeat.cli._logs import LogReader
from trainbeat.cli._mirrored import MirroredNames
from trainbeat.cli._tail import forward, forward_facts, send_console

if TYPE_CHECKING:
    from trainbeat.restarts.supervisor import Supervisor

SIGNALS = ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")
SHELLS = {"sh", "bash", "dash", "zsh", "ksh"}
# Around srun, the wrapper asks the server whether the ranks send their own lines, before it sends the job's first ones.
MAX_ASKS = 200
ASK_WAIT = 3.0  # seconds; without an answer the lines are sent, perhaps for the second time
REPORT_SIGTERM_AFTER = 2.0  # seconds; a job that is still running then may be killed together with the wrapper


def run(args: Namespace) -> NoReturn:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command:
        raise CommandError("give the job's command, as in: trainbeat run -- python train.py")
    if os.name != "posix":
        raise CommandError("`trainbeat run` needs Linux or macOS; `trainbeat tail` can follow the job's log")
    if (args.restarts or 0) < 0:
        raise CommandError(f"--restarts must be 0 or more, not {args.restarts}")
    if not settings.can_send():
        if args.restarts and not settings.disabled():
            warn("the job will not be restarted either")
        _exec(command)
    placement = wrapper_placement(os.environ, socket.gethostname(), command)
    script = next((Path(word).stem for word in command if word.endswith((".py", ".sh"))), Path(command[0]).name)
    resolved = wrapper_settings(args, placement, script, starts_job=True)
    own_env, restarts = dict(os.environ), _restarts(args, placement)
    os.environ.update(TRAINBEAT_RUN=resolved.identity["run"], TRAINBEAT_PING_INTERVAL=str(resolved.ping_interval))
    if args.experiment:
        os.environ[settings.INHERITED_EXPERIMENT] = args.experiment
    with contextlib.ExitStack() as cleanup:
        try:
            folder = os.environ[wrapper.FOLDER] = tempfile.mkdtemp(prefix="trainbeat-")
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            announce_wrapper(resolved.identity["process"])
            job = _Job(command, resolved, args.inject, args.format, restarts, placement.has_peers)
        except (OSError, ImportError, RuntimeError) as error:  # no folder, terminal or thread to be had
            warn(f"the job runs unwatched: {error}")
            cleanup.close()
            for variable in (wrapper.FOLDER, WRAPPER):
                os.environ.pop(variable, None)
            _exec(command)
        code = job.watch()
    if job.supervisor and job.starts_again:
        job.supervisor.start_again(own_env)
    _exit_like(code)


def _restarts(args: Namespace, placement: Placement) -> int | None:
    restarts: int | None = args.restarts
    if restarts is not None and placement.has_peers:
        warn("--restarts is left out: it restarts a job on one machine, and this job has several wrappers")
        return None
    return restarts


class _Job:
    def __init__(
        self,
        command: list[str],
        resolved: settings.Settings,
        inject: bool,
        formats: list[Format],
        restarts: int | None,
        has_peers: bool,
    ) -> None:
        from trainbeat.cli._output import Output  # these need modules that Windows lacks
        from trainbeat.monitor.server import start_in_wrapper
        from trainbeat.restarts.idleness import idle_reporter

        self._command = command
        self._output = Output(resolved)  # first, since the job has to inherit the relay's address
        self._env = {"PYTHONUNBUFFERED": "1", **os.environ}  # or steps would sit in the buffer of a pipe
        flight.turn_on(self._env)
        if inject:
            paths = (str(Path(__file__).with_name("boot")), self._env.get("PYTHONPATH"))
            self._env.update({"PYTHONPATH": os.pathsep.join(filter(None, paths)), WRAPPER_PID: str(os.getpid())})
        self._reader = LogReader(self._forward, ordered=len(self._output.sinks) == 1, formats=formats)
        self._received: list[int] = []
        self._explaining: list[int] = []  # those, and the SIGTERM that a restart sends
        self._monitor = start_in_wrapper(resolved, self._explaining)
        self._run = Run(resolved, link=self._monitor.link if self._monitor else None)
        self.supervisor: Supervisor | None = None
        self.starts_again = False
        if restarts is not None:
            from trainbeat.restarts import supervisor

            self.supervisor = supervisor.Supervisor(
                restarts, resolved, self._run._progress, self._monitor, self._received
            )
            self.supervisor.prepare(self._env)
            self._output.on_line = self.supervisor.read
        self._idleness = None if self.supervisor or has_peers else idle_reporter(resolved, self._run._progress)
        self._child: subprocess.Popen[bytes] | None = None
        self._stopping = self._is_stall_off = False
        is_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
        is_around_srun = is_batch_script or "srun" in " ".join(command)
        self._asks_left = MAX_ASKS if is_around_srun else 0
        self._mirrored = MirroredNames(may_be_distant=inject and is_around_srun)
        self._sigterm_at = -math.inf
        self._reports_due = [REPORT_SIGTERM_AFTER, REPORT_DEADLINE]  # seconds after the SIGTERM

    def watch(self) -> int:
        sinks = self._output.sinks
        for number in (getattr(signal, name) for name in SIGNALS):
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup the job inherits that
                signal.signal(number, self._forward_signal)
        signal.signal(signal.SIGWINCH, lambda *_: self._output.resize())
        try:
            # MPI launchers hand the job open descriptors.
            child = subprocess.Popen(self._command, env=self._env, stdout=sinks[0], stderr=sinks[-1], close_fds=False)
        except OSError as error:
            code, message = _cannot_start(self._command, error)
            self._run.finish("failed", message)
            return code
        finally:
            self._output.close_sinks()
        early, self._child = self._received.copy(), child
        for number in early:
            child.send_signal(number)
        reading = start_thread("output", self._output.read_all, self._reader, self._send_console)
        code = self._wait(child)
        self._output.finish(reading)
        if self.supervisor:
            self.supervisor.note_exit()
        self._leave_lines_to_distant_ranks()
        forward_facts(self._run, self._reader, counts_steps=not self._mirrored.leads)
        self._send_console(self._output.last_beats(failed=code != 0))
        max_wait = 0.5 if wrapper.has_flag(wrapper.GAVE_UP) else settings.MAX_EXIT_WAIT
        ending = self._ending(code)
        with self._monitor.closing() if self._monitor else contextlib.nullcontext():
            self._run._end(ending, max_wait=exit_timeout(self._sigterm_at, max_wait))
        if self.supervisor:
            self.starts_again = bool(self.supervisor.after_exit(ending, self._run.should_stop(False)))
        return code

    def _obey_supervisor(self, child: subprocess.Popen[bytes]) -> None:
        if self.supervisor and (order := self.supervisor.look(child.pid, self._run.should_stop(False))):
            if order.kind == "cancel":
                wrapper.set_flag(wrapper.STOPPING)
            self._output.forget_tracebacks()
            self._explaining.append(signal.SIGTERM)
            self.supervisor.end_processes()

    def _forward(self, beat: Beat) -> None:
        if beat["msg_type"] == "train_metrics":
            self._output.forget_tracebacks()
        self._mirrored.see(beat, time.monotonic())
        if beat["msg_type"] in ("mlperf", "init_time") or not self._mirrored.names:
            forward(self._run, beat)
        elif self._mirrored.leads:
            self._run._note_work(beat.get("step", 0))
        else:
            unmirrored = {
                name: one for name, one in beat.get("metrics", {}).items() if name not in self._mirrored.names
            }
            forward(self._run, {**beat, "metrics": unmirrored})

    def _send_console(self, beats: list[Beat]) -> None:
        progress = self._run._progress
        if progress.step is not None:
            self._output.console.note_idle(time.monotonic() - progress.progress_at)
        send_console(self._run, beats)
        self._leave_lines_to_distant_ranks()

    def _leave_lines_to_distant_ranks(self) -> None:
        """Stop sending every line if the ranks send theirs. Of those on another host, only the server can tell."""
        if (sender := self._run._open_sender) and self._output.may_repeat_a_rank:
            if self._asks_left and sender.responsive:  # the last reply may be a whole ping interval old
                self._asks_left -= 1
                sender.outbox.put(sender.ping())
                sender.flush(ASK_WAIT)
            if sender.last_reply.body.get("has_ranks"):
                wrapper.set_flag(wrapper.CONSOLE)

    def _leave_stall_to_other_run(self) -> None:
        """If all the job's steps go to a run that it has named itself, ours must not page for having none."""
        has_steps = self._run._progress.step is not None or wrapper.has_flag(wrapper.DEVICES)
        is_off = not has_steps and wrapper.has_flag(wrapper.OTHER_RUN)
        if is_off != self._is_stall_off:
            self._is_stall_off, rules = is_off, self._run._settings.details.get("rules", {})
            if isinstance(stall := rules.get("stall", {}), dict):  # what `--rules` says comes first
                self._run._describe(rules={**rules, "stall": {"enabled": not is_off, **stall}})

    def _wait(self, child: subprocess.Popen[bytes]) -> int:
        signalled: list[psutil.Process] = []
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                code = child.wait(0.25)
                break
            self._report_sigterm()
            self._obey_supervisor(child)
            self._leave_stall_to_other_run()
            if self._idleness and (sender := self._run._open_sender):
                self._idleness.look(child.pid, bool(sender.last_reply.body.get("stalled")))
            forward_facts(self._run, self._reader, counts_steps=not self._mirrored.leads)
            if not self._stopping and self._run.should_stop(False) and not wrapper.has_flag(wrapper.STOPS_ITSELF):
                self._stopping = True
                self._output.forget_tracebacks()
                wrapper.set_flag(wrapper.STOPPING)
                signalled = _shell_commands(child.pid)
                child.terminate()
                for process in signalled:
                    with contextlib.suppress(psutil.Error):
                        process.terminate()
        # The shell has died at once, but the job behind it may be saving a checkpoint, and still needs its output.
        while any(_running(process) for process in signalled) and not self._received:
            time.sleep(0.1)
        return code

    def _report_sigterm(self) -> None:
        """Say how the job is ending while it still runs: soon after a SIGTERM, and again just before the SIGKILL."""
        due = self._reports_due
        if signal.SIGTERM in self._received and due and time.monotonic() > self._sigterm_at + due[0]:
            if due.pop(0) == REPORT_SIGTERM_AFTER:
                self._run._on_sigterm(False)
            else:  # a launcher may be waiting for the peers of a rank that has crashed
                self._run._end_for_now(self._ending(1), wait=0)

    def _forward_signal(self, number: int, frame: object) -> None:
        if number == signal.SIGTERM and number not in self._received:
            self._sigterm_at = time.monotonic()
            self._output.forget_tracebacks()
        self._received.append(number)
        self._explaining.append(number)
        # A terminal sends Ctrl-C to the job as well, and a second one would cut its clean-up short.
        if self._child and not (number in (signal.SIGINT, signal.SIGQUIT) and _in_foreground()):
            self._child.send_signal(number)

    def _ending(self, code: int) -> Ending:
        if self.supervisor and self.supervisor.order:
            return Ending("terminated", self.supervisor.evidence)
        signal_number = -code if code < 0 else code - 128 if 128 < code < 160 else 0  # a shell adds 128
        found = self._output.tracebacks
        traceback = (found.crash or found.last) if code == 1 else None  # Python's code for an uncaught exception
        # A client inside the job has the exception itself, and judges it better.
        crash = bool(traceback and traceback.is_crash) and not wrapper.has_flag(wrapper.DEVICES)
        if signal.SIGTERM in (*self._received, signal_number) and not crash:
            # `srun --kill-on-bad-exit` ends the other tasks with SIGTERM, and exits with their code as the highest.
            if self._received or not self._reader.ending.a_process_failed:
                return Ending("terminated", "Received SIGTERM")
            signal_number = 0
        if signal_number == signal.SIGINT or (code and signal.SIGINT in self._received):
            return Ending("stopped", "Interrupted (Ctrl-C)")
        if code == 0:
            return Ending("finished")
        cause = cause_of_exit(-signal_number if signal_number == signal.SIGKILL else code)
        lines = self._output.last_output(traceback).splitlines()
        # An alert quotes the last line, which should be the exception if there is one.
        return Ending("failed", "\n".join([*lines, cause] if signal_number else [cause, *lines]), crash)


def _shell_commands(pid: int) -> list[psutil.Process]:
    """The commands that a shell is running. They need a SIGTERM of their own, since it does not pass one on."""
    try:
        process = psutil.Process(pid)
        if not {process.name(), Path(process.exe()).name} & SHELLS:
            return []
        return [found for child in process.children() for found in (child, *_shell_commands(child.pid))]
    except psutil.Error:
        return []


def _running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _in_foreground() -> bool:
    for descriptor in (0, 1, 2):
        with contextlib.suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False


def _cannot_start(command: list[str], error: OSError) -> tuple[int, str]:
    message = f"cannot run {command[0]}: {error.strerror}"
    print(f"trainbeat: {message}", file=sys.stderr)
    return 127 if isinstance(error, FileNotFoundError) and not shutil.which(command[0]) else 126, message


def _exec(command: list[str]) -> NoReturn:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        sys.exit(_cannot_start(command, error)[0])


def _exit_like(code: int) -> NoReturn:
    if code < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the job's
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    sys.exit(code if code >= 0 else 128 - code)
