"""Goodput between attempts: which waits are time down, and which steps are done again."""

import pytest

from heartbeat import lifecycle
from heartbeat.goodput import report
from heartbeat.goodput.report import for_run, for_runs
from heartbeat.ingest.upload import upload
from heartbeat.models import Run
from tests.heartbeat.mlperf.logs import T0, heartbeats, launch, line
from tests.heartbeat.test_goodput import Job, about, spent
from tests.support.jobs import START, fetch_run, send, take_batches

pytestmark = [pytest.mark.django_db, pytest.mark.once]
DAY = 86_400


def upload_log(lines, run="llama", **options):
    upload(iter(["\n".join(lines).encode()]), START, cluster="a100", run=run, **options)


def test_a_finished_job_that_fails_in_start_up_next_day_loses_only_those_minutes():
    gpus = {"labels": {"gpus": "64"}}
    job = Job(**gpus).wait(60).train(360, pace=10).end()
    job = Job(job.now + 23 * 3600, **gpus).wait(30).end("failed")
    Job(job.now + 300, **gpus).wait(60).train(360, pace=10).end()
    assert spent() == about(training=7200, startup=150, down=300)
    goodput = for_run(fetch_run(), START + 2 * DAY)
    assert (round(goodput.productive_share, 2), round(goodput.gpu_hours_lost, 1)) == (0.94, 8.0)


@pytest.mark.parametrize("status", ["finished", "stopped"])
@pytest.mark.parametrize(("resumed_at", "redone"), [(100, {}), (80, {"redone": 40})])
def test_extending_a_run_two_days_later_is_not_time_down(status, resumed_at, redone):
    job = Job().train(100).end(status)
    Job(job.now + 2 * DAY, step=resumed_at).train(200 - resumed_at).end()
    assert spent() == about(training=400, **redone)


@pytest.mark.parametrize("status", ["failed", "terminated"])
def test_an_extension_that_breaks_is_down_until_it_is_resumed(status):
    job = Job().train(100).end()
    job = Job(job.now + DAY, step=100).train(50).end(status)
    Job(job.now + 600, step=120).train(80).end()
    assert spent() == about(training=400, redone=60, down=600)


def test_a_new_job_under_an_old_name_is_new_work_though_it_logs_less_often():
    job = Job().train(100).end()
    job = Job(job.now + DAY)
    for step in range(10, 101, 10):
        job.now += 20
        job.say(step=step, loss=1 / step)
    job.end()
    assert spent() == about(training=400)


def test_a_preempted_job_under_an_old_name_redoes_only_its_own_steps():
    job = Job().train(500).end()
    job = Job(job.now + DAY).train(60).end("terminated")
    Job(job.now + 100, step=50).train(50).end()
    assert spent() == about(training=1200, redone=20, down=100)


def test_the_steps_done_again_are_as_many_as_were_discarded():
    job = Job().train(800).end("failed")
    job = Job(job.now + 100, step=500).train(100).end("failed")
    Job(job.now + 100, step=550).train(450).end()
    assert spent() == about(training=2 * 1000, redone=2 * (300 + 50), down=200)


def test_a_validation_loops_own_steps_are_not_steps_that_the_job_had_reached():
    job = Job().train(30)
    job.say(step=299, metrics={"val_loss_step": 1}, own_steps=True)
    job.end("failed")
    Job(job.now + 100, step=30).train(70).end()
    assert spent() == about(training=200, down=100)


@pytest.mark.parametrize("phase", [{}, {"phase_limit": 1800}])
def test_a_job_that_is_killed_inside_a_checkpoint_gains_no_more_checkpoint_time(phase):
    job = Job().train(100).ping(phase="checkpoint", **phase)
    job.now += 20
    job.ping(phase="checkpoint", **phase)
    for silence in (100, 1000, DAY):
        assert spent(job.now + silence) == about(training=200, checkpoint=20, unknown=silence)
    Job(job.now + 3000, step=100).train(100).end()
    assert spent() == about(training=400, checkpoint=20, down=3000)


def test_a_checkpoint_that_stops_the_pings_counts_once_the_job_is_heard_again():
    job = Job().train(100).ping(phase="checkpoint")
    job.now += 600
    job.ping().train(100).end()
    assert spent() == about(training=400, checkpoint=600)


@pytest.mark.parametrize("is_given_up", [True, False])
def test_a_killed_attempt_ended_when_it_was_last_heard(is_given_up):
    job = Job().train(100)
    if is_given_up:
        lifecycle.mark_lost(fetch_run().attempt, job.now + 2000, job.now)
    Job(job.now + 3000, step=100).train(100).end()
    assert fetch_run().attempts.get(number=1).ended == job.now


@pytest.mark.parametrize("skew", [0, DAY])
def test_folds_in_one_process_are_all_training_and_their_set_up_is_start_up(skew):
    job = Job(skew=skew).train(100)
    for steps in (10, 100):
        job.now, job.step = job.now + 30, 0
        job.train(steps)
    job.end()
    assert spent(START + 2 * DAY) == about(training=420, startup=60)


@pytest.mark.parametrize("declared", [{}, {"evaluator": True}])
def test_an_evaluator_adds_no_time_beside_a_job_or_after_it(declared):
    job = Job().train(100)
    evaluator = {"process": "evaluator", **declared}
    send({"step": 5000, "eval_loss": 1, "time": job.now + 1}, now=job.now + 1, **evaluator)
    job.train(100).end()
    later = job.now + DAY
    send({"step": 60, "eval_loss": 1}, {"msg_type": "end", "status": "finished"}, now=later, **evaluator)
    take_batches()
    assert spent() == about(training=400)


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_that_is_submitted_again_is_charged_the_wait_and_the_steps_that_it_redoes(is_killed):
    job = Job(run="llama-77", job_id="77", job_name="llama").train(100)
    job.ping() if is_killed else job.end("failed")
    Job(job.now + 900, step=80, job_id="78", job_name="llama").train(120).end()
    assert spent() == about(training=200, redone=40, down=900)
    total = for_runs(Run.objects.all(), START, START + DAY, START + DAY)
    assert {part: time for part, time in total.seconds.items() if time} == about(training=400, redone=40, down=900)


def epochs(at, numbers, status, eval_seconds):
    """A launch that takes 100 s an epoch, and whose only values are its evals."""
    lines, at = launch(at, evals=[], status=None), at + 10
    for epoch in numbers:
        done = at + 100 + eval_seconds
        lines += [line("epoch_start", at, epoch_num=epoch), line("epoch_stop", at + 100, epoch_num=epoch)]
        lines += [
            line("eval_start", at + 100, epoch_num=epoch),
            line("eval_accuracy", done, 9 - epoch, epoch_num=epoch),
        ]
        lines.append(line("eval_stop", done, epoch_num=epoch))
        at = done
    return lines + [line("run_stop", at, status=status)] * bool(status)


@pytest.mark.parametrize("way", ["live", "upload"])
@pytest.mark.parametrize("eval_seconds", [0, 10])
@pytest.mark.parametrize(("resumed_at", "redone"), [(1, 3), (3, 1), (4, 0)])
def test_a_restarted_mlperf_run_redoes_the_epochs_that_it_had_finished(way, eval_seconds, resumed_at, redone):
    logs = [epochs(0, [1, 2, 3], None, eval_seconds), epochs(1000, range(resumed_at, 7), "success", eval_seconds)]
    if way == "upload":
        upload_log([*logs[0], *logs[1]])
    for number, log in enumerate(logs * (way == "live")):
        send(*heartbeats(log), now=T0 / 1000 + 400 + 1400 * number, process=f"p{number}")
    found = spent()
    assert (found["training"], found.get("redone", 0)) == pytest.approx((600, 100 * redone), abs=0.1)


@pytest.mark.parametrize("name", ["llama", "copy"])
@pytest.mark.twice
def test_a_run_that_is_uploaded_and_then_sent_live_spends_its_time_once(name):
    upload_log(launch(), run=name)
    send(*heartbeats(launch()), now=T0 / 1000 + 230, process="p1")
    assert spent() == about(startup=10, training=200, eval=20)
    assert for_runs(Run.objects.all(), 0, START, START).wall_s == 230


@pytest.mark.twice
def test_a_report_that_is_read_a_few_runs_at_a_time_is_the_same(monkeypatch):
    job = Job(run="llama-77", job_id="77", job_name="llama").train(100).end("failed")
    Job(job.now + 900, step=80, job_id="78", job_name="llama").train(120).end()
    take_batches()
    for number in range(1, 4):  # the worker has yet to take these
        Job(run=f"other-{number}", labels={"gpus": str(number)}).wait(number).train(20)
    whole = for_runs(Run.objects.all(), START, START + DAY, START + 30)
    monkeypatch.setattr(report, "RUNS_PER_QUERY", 2)
    assert for_runs(Run.objects.all(), START, START + DAY, START + 30) == whole
    assert (whole.run_count, sorted(run.gpus or 0 for run in whole.runs)) == (5, [0, 0, 1, 2, 3])
