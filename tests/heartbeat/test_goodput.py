import pytest
from hypothesis import given
from hypothesis import strategies as st

from alerts.models import Alert
from alerts.pipeline import evaluate_due
from heartbeat import feed, lifecycle
from heartbeat.beats import MSG_TYPES, Batch, Beat
from heartbeat.goodput import store
from heartbeat.goodput.ledger import PARTS, Ledger
from heartbeat.goodput.periods import AttemptFacts, AttemptLedger, periods
from heartbeat.goodput.report import for_run
from heartbeat.ingest.upload import upload
from heartbeat.models import TimeLedger, TimeMarks
from heartbeat.timeline.events import Timeline
from tests.heartbeat.mlperf.logs import T0, heartbeats, launch, line
from tests.support.jobs import START, fetch_run, send, take_batches

pytestmark = [pytest.mark.django_db, pytest.mark.once]


class Job:
    """One launch, which posts as the client does and keeps its own clock."""

    def __init__(self, now=START, step=0, skew=0, taken=True, **envelope):
        self.now, self.step, self.skew, self.taken = now, step, skew, taken
        self.envelope = {"process": f"p{now}", **envelope}
        self.waiting, self.stepped = [], False
        self.ping()

    def say(self, **beat):
        self.waiting.append({"time": self.now + self.skew, **beat})

    def flush(self):
        if self.waiting:
            send(*self.waiting, now=self.now, **self.envelope)
            self.waiting = []
            if self.taken:
                take_batches()
        return self

    def ping(self, **phase):
        self.say(msg_type="ping", **phase, **({"step": self.step} if self.stepped else {}))
        return self.flush()

    def wait(self, seconds, **phase):
        self.ping(**phase)
        for _ in range(4):
            self.now += seconds / 4
            self.ping(**phase)
        return self.ping()

    def train(self, steps, pace=2.0):
        for _ in range(steps):
            self.now, self.step, self.stepped = self.now + pace, self.step + 1, True
            self.say(msg_type="stage_time", step=self.step, fwd_time=pace / 3)
            self.say(step=self.step, loss=1 / self.step)
            if len(self.waiting) >= 100:
                self.flush()
        return self.flush()

    def gpus(self, count):
        for index in range(count):
            self.say(msg_type="device_stats", device=f"gpu{index}", gpu_percent=90)
        return self.flush()

    def end(self, status="finished"):
        self.say(msg_type="end", status=status)
        return self.flush()


def spent(now=START + 10**6):
    goodput = for_run(fetch_run(), now)
    assert sum(goodput.seconds.values()) == pytest.approx(goodput.wall_s, abs=0.001)
    return {part: seconds for part, seconds in goodput.seconds.items() if seconds > 0.01}


def about(**seconds):
    return pytest.approx(seconds, rel=0.01)


def eventful_run(**options):
    job = Job(**options).gpus(8).wait(120).train(200).wait(40, phase="checkpoint").train(100)
    job.wait(600).train(100).wait(40, phase="checkpoint").wait(60, phase="eval").train(75).end("failed")
    job = Job(job.now + 900, step=400, **options).gpus(8).wait(90).train(200).wait(40, phase="checkpoint")
    return job.train(100).end()


EVENTFUL = {"startup": 210, "training": 1400, "eval": 60, "checkpoint": 120, "stall": 600, "redone": 150, "down": 900}


@pytest.mark.parametrize("taken", [True, False])
def test_a_run_with_a_stall_a_crash_a_rewind_and_checkpoints_is_split_to_one_percent(api, taken):
    eventful_run(taken=taken)
    assert spent() == about(**EVENTFUL)
    goodput = api.get(f"/api/v1/runs/{fetch_run().pk}/goodput").json()
    assert (goodput["wall_s"], goodput["gpus"], goodput["gpus_from"]) == (3440, 8, "devices")
    assert goodput["productive_share"] == pytest.approx(1400 / 3440, rel=0.01)
    assert goodput["gpu_hours_lost"] == pytest.approx(8 * 2040 / 3600, rel=0.01)


@pytest.mark.twice
def test_a_cluster_counts_what_fell_in_the_period_and_weighs_runs_by_their_gpus(api, api_with):
    eventful_run()
    Job(run="small", labels={"gpus": "2"}).train(1000).end()
    Job(run="cpu").train(1000).end()
    Job(run="elsewhere", cluster="h100").train(10).end()
    period = {"from": START + 520, "to": START + 1360}  # the first checkpoint, 100 steps and the stall
    found = api.get("/api/v1/goodput", {"cluster": "a100", **period}).json()
    assert (found["run_count"], found["runs_without_gpus"], found["wall_s"]) == (3, 1, 3 * 840)
    assert [run["name"] for run in found["runs"]][0] == "llama"
    assert found["seconds"]["stall"] == pytest.approx(600, rel=0.01)
    assert found["gpu_hours_lost"] == pytest.approx(8 * 640 / 3600, rel=0.01)
    assert found["productive_share"] == pytest.approx((8 * 200 + 2 * 840 + 840) / (11 * 840), rel=0.01)
    whole = {"from": START, "to": START + 10**4}
    assert api_with("read", "h100").get("/api/v1/goodput", whole).json()["run_count"] == 1
    assert api.get("/api/v1/goodput", {"from": 5, "to": 4}).status_code == 400


def test_a_clock_that_is_a_day_wrong_makes_no_day_of_down_time():
    job = Job().train(100).end("terminated")
    Job(job.now + 50, step=100, skew=86_400).train(100).end()
    assert spent() == about(training=400, down=50)


def test_a_hang_counts_while_it_lasts_and_silence_is_unknown():
    job = Job().train(100).wait(300)
    assert spent(job.now) == about(training=202, stall=298)
    assert spent(job.now + 500) == about(training=202, stall=298, unknown=500)
    lifecycle.mark_lost(fetch_run().attempt, job.now + 2000, job.now)
    Job(job.now + 3000, step=100).train(10).end()
    assert spent() == about(training=222, stall=298, down=3000)


def test_a_phase_past_its_limit_is_a_stall_and_a_phase_of_another_name_is_unknown():
    Job().train(50).wait(100, phase="save", phase_limit=30).train(50).wait(20, phase="reshuffle").train(50).end()
    assert spent() == about(training=300, checkpoint=30, stall=70, unknown=20)


def test_a_checkpoint_that_another_rank_declares_counts():
    job = Job(rank=3).train(50)
    Job(job.now, step=50, rank=0, process="writer").wait(80, phase="checkpoint").end()
    job.now += 80
    job.train(50).end()
    assert spent() == about(training=200, checkpoint=80)


def test_a_step_that_ends_a_phase_keeps_its_own_time():
    job = Job().train(10).ping(phase="checkpoint")
    job.now += 30
    job.train(10).end()
    assert spent() == about(training=40, checkpoint=30)


def test_a_run_that_is_only_expected_has_spent_nothing(api):
    run_id = api.post("/api/v1/expect", {"run": "due", "within": "30m"}, content_type="application/json").json()[
        "run_id"
    ]
    goodput = api.get(f"/api/v1/runs/{run_id}/goodput").json()
    assert (goodput["wall_s"], goodput["productive_share"]) == (0, None)


def test_an_eval_that_runs_beside_the_next_epoch_is_no_loss():
    lines = launch(evals=[], status=None)
    for epoch in range(1, 5):
        at = 100 * epoch - 90
        lines += [line("epoch_start", at, epoch_num=epoch)]
        lines += [line("eval_stop", at + 60, epoch_num=epoch - 1)] * (epoch > 1)
        lines += [line("epoch_stop", at + 98, epoch_num=epoch), line("eval_start", at + 98, epoch_num=epoch)]
    lines.append(line("run_stop", 468, status="success"))
    upload(iter(["\n".join(lines).encode()]), START, cluster="a100", run="llama")
    assert spent() == about(startup=10, training=392, eval=66)


@pytest.mark.parametrize("steps", [2, 3, 99])
def test_a_hang_in_the_first_gap_is_a_stall(steps):
    Job().train(1).wait(600).train(steps).end()
    assert spent() == about(training=2 + 2 * steps, stall=600)


def test_a_first_gap_that_never_ends_is_no_training():
    Job().train(1).wait(600).end("failed")
    assert spent() == about(startup=2, unknown=600)


def test_a_phase_that_another_rank_enters_just_before_the_leads_step_counts():
    job = Job(world_size=2).train(50)
    other = Job(job.now + 1.9, rank=1, process="other", world_size=2).ping(phase="eval")
    job.train(1)
    other.wait(100, phase="eval")
    job.now += 100
    job.train(49).end()
    other.end()
    assert spent() == about(training=200, eval=100)


def test_a_slower_pace_is_soon_no_longer_a_stall():
    Job().train(50).train(200, pace=20).end()
    assert spent()["stall"] < 60


def test_a_rollback_within_an_attempt_is_redone():
    job = Job().train(600)
    job.step = 200
    job.train(500).end()
    assert spent() == about(training=1400, redone=800)


def test_stage_times_without_a_step_and_an_eval_with_steps_of_its_own_are_no_loss():
    job = Job()
    for step in range(1, 101):
        job.now += 510 if step == 70 else 10
        job.say(msg_type="stage_time", fwd_time=step)
        job.now += 0.001
        job.say(step=step, loss=1)
        for batch in range(10 * (step == 50)):
            job.now += 1
            job.say(step=batch, val_loss=1)
    job.end()
    assert spent() == about(training=1010, stall=500)


def test_starting_over_after_a_finish_is_new_work_and_the_wait_for_it_is_no_loss():
    job = Job().train(100).end()
    Job(job.now + 5000).train(100).end()
    assert spent() == about(training=400)


def test_a_backlog_behind_a_lone_ping_keeps_its_own_times():
    job = Job(seq=0)
    job.envelope["seq"] = 1
    job.train(20)
    late = [{"step": 21 + n, "loss": 1, "time": job.now + 2 * n + 2 + 50 * (n >= 10)} for n in range(20)]
    late[10:10] = [
        {"msg_type": "ping", "step": 30, "time": job.now + 20, "phase": "checkpoint"},
        {"msg_type": "ping", "step": 30, "time": job.now + 70},
    ]
    job.now, job.step, job.envelope["seq"] = job.now + 90, 40, 3
    job.ping()
    send(*late, now=job.now, process=job.envelope["process"], seq=2)
    assert spent(job.now) == about(training=80, checkpoint=50)


def test_without_gpus_or_a_second_step_the_figures_are_unknown(api):
    Job().train(1, pace=0).wait(100).end()
    goodput = api.get(f"/api/v1/runs/{fetch_run().pk}/goodput").json()
    assert (goodput["seconds"]["unknown"], goodput["productive_share"], goodput["gpu_hours_lost"]) == (100, None, None)


@pytest.mark.parametrize("way", ["live", "backfill", "upload"])
def test_an_mlperf_log_is_split_by_its_intervals(way):
    lines = launch(evals=[5, 4, 3.5, 3.4, 3.2])
    lines.insert(9, line("tracked_stats", 112, {"validation_step_time": 2}, step=1))
    if way != "upload":
        send(*heartbeats(lines), now=T0 / 1000 + 560, backfill=way == "backfill")
    else:
        upload(iter(["\n".join(lines).encode()]), START, cluster="a100", run="llama")
    assert spent() == about(startup=10, training=500, eval=50)


@pytest.mark.twice
def test_a_long_run_keeps_a_small_ledger_and_its_totals():
    job = Job(taken=False)
    for _ in range(400):
        for _ in range(5):
            job.now, job.step = job.now + 20, job.step + 1
            job.say(step=job.step, loss=1)
        job.say(msg_type="ping", phase="eval")
        job.now += 10
        job.say(msg_type="ping")
    job.end()
    take_batches()
    assert spent() == about(training=40_000, eval=4000)
    assert len(TimeLedger.objects.get().state) < 2000
    assert len(TimeMarks.objects.get().data) < 50_000


def test_many_runs_take_a_fixed_number_of_queries(django_assert_max_num_queries):
    ids = [send({"step": 1, "loss": 1}, run=f"run{number}").run_id for number in range(30)]
    updates = feed.advance_timelines(feed.take(ids))
    with django_assert_max_num_queries(4):
        store.account(updates)


@pytest.mark.twice
def test_a_broken_ledger_does_not_reach_the_rules(caplog):
    job = Job(taken=False).train(1).end("failed")
    TimeLedger.objects.create(attempt=fetch_run().attempt, last=job.now, state=b"\x09")
    evaluate_due(job.now)
    assert Alert.objects.get().rule == "crash"
    assert "Could not update goodput" in caplog.text


BEATS = st.builds(
    Beat,
    st.sampled_from(MSG_TYPES),
    st.integers(0, 12),
    st.floats(0, 500),
    progress=st.booleans(),
    phase=st.sampled_from(["", "", "eval", "checkpoint"]),
    phase_limit=st.sampled_from([None, 5.0]),
    status=st.sampled_from(["", "running"]),
)


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1), BEATS), min_size=1, max_size=40), st.booleans())
def test_whatever_is_sent_the_parts_add_up_to_the_time_that_passed(sent, in_order):
    ledgers, timelines = {}, [Timeline(), Timeline()]
    for attempt, rank, beat in sorted(sent, key=lambda item: item[2].time) if in_order else sent:
        update = timelines[attempt].advance(Batch(1, attempt, rank, "", 0, [beat], backfill=True))
        ledgers.setdefault(attempt, Ledger()).see(update)
    entries = [
        AttemptLedger(AttemptFacts(number, 1, number, "", "failed", 1, None, None, None), ledger, None)
        for number, ledger in ledgers.items()
    ]
    for period in periods(entries, 0):
        whole, early = period.between(0, 500), period.between(0, 250)
        assert len(whole) == len(PARTS) and min(*early, *(whole - early)) > -1e-6
        assert whole.sum() == pytest.approx(period.marks[-1, 0] - period.marks[0, 0], abs=1e-6)
