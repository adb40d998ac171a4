"""With evidence that a job hangs, the stall rule does not wait for its warm-up. Healthy pauses give none."""

import pytest

from alerts.models import Alert
from tests.support.flight import IDLE, WAITING, summary
from tests.support.hosts import Job, end, ping
from tests.support.launches import alerts_at

pytestmark = [pytest.mark.django_db, pytest.mark.once]

STILL = {"seconds": 10, "cpu_seconds": 0.05, "read_bytes": 0, "write_bytes": 0, "children_cpu_seconds": 0}
SPINNING = STILL | {"cpu_seconds": 10}
IN_COLLECTIVE = {"stack": "train.py:9 in main\nc10d.py:9 in f", "flight": WAITING, "process_usage": SPINNING}
ABSENT = {"stack": "train.py:5 in main", "flight": IDLE, "process_usage": STILL}


class Training:
    """The ranks of one host, with one-second steps and a request every 10 s."""

    def __init__(self, now=0, **details):
        self.job, self.now, self.step = Job(hosts=1, **details), now, 0
        self.job.post_all(now, ping())

    def train(self, seconds):
        for _ in range(seconds // 10):
            self.now, self.step = self.now + 10, self.step + 10
            self.job.post_all(self.now, {"step": self.step, "loss": 1}, ping(self.step))
            alerts_at(self.now)
        return self

    def pause(self, seconds, odd=None, **shared):
        """`odd` has the pings of the ranks that do not wait, or functions of the time that give them.

        Returns how long it took until a stall fired, or None.
        """
        for waited in range(10, seconds + 1, 10):
            self.now += 10
            said = dict.fromkeys(self.job.ranks(0), IN_COLLECTIVE) | ({2: ABSENT} if odd is None else odd)
            pings = {rank: (one(waited) if callable(one) else one) | shared for rank, one in said.items()}
            self.job.send(self.now, [self.job.batch(self.now, rank, ping(self.step, **pings[rank])) for rank in pings])
            if (self.job.run.name, "stall", "firing") in alerts_at(self.now):
                return waited
        return None


def test_a_rank_that_stands_still_while_others_wait_is_paged_for_in_a_minute_until_the_job_goes_on():
    training = Training().train(20)
    assert training.pause(90) == 60
    alert = Alert.objects.get()
    assert "over 60 s (the others wait for rank 2 on n0, where nothing is running)" in alert.summary
    assert (alert.cause, alert.hosts) == ("hung", ["n0"])
    assert training.pause(10, {2: ABSENT | {"process_usage": SPINNING}}) == 10  # only progress ends it
    training.train(10)
    assert alerts_at(training.now) == [("llama", "stall", "recovered")]


@pytest.mark.parametrize(
    ("odd", "why"),
    [
        ({2: ABSENT | {"flight": None}}, "wait for rank 2"),  # it holds the GIL
        ({2: ABSENT, 0: IN_COLLECTIVE | {"flight": IDLE | {"blocked": True}}}, "wait for rank 2"),  # 0 is in `recv`
        ({2: ABSENT, 0: lambda at: IN_COLLECTIVE | {"stack": f"poll.py:{at} in f"}}, "wait for rank 2"),
        ({2: IN_COLLECTIVE | {"flight": summary((6, "barrier", "queued"))}}, "different collectives"),
    ],
)
def test_other_hangs_with_evidence(odd, why):
    assert Training().train(20).pause(90, odd) == 60
    assert why in Alert.objects.get().summary


def using(**usage):
    return {0: ABSENT | {"process_usage": STILL | usage}}


HEALTHY = {
    "writes a checkpoint": using(write_bytes=4096),
    "a child writes it": using(children_write_bytes=4096),
    "waits for a network file system": using(threads_in_io=1),
    "reads": using(read_bytes=10**6),
    "downloads": using(network_bytes=10**5),
    "computes": using(cpu_seconds=2),
    "its compilers or loaders compute": using(children_cpu_seconds=8),
    "evaluates on its GPU": using(gpu_percent=80),
    "writes now and then": {0: lambda at: using(write_bytes=4096 * (at % 40 == 0))[0]},
    "its stack changes": {0: lambda at: ABSENT | {"stack": f"train.py:{at} in main"}},
    "has no monitor": {0: ABSENT | {"process_usage": None}},
    "waits on a lock for a busy rank": using(cpu_seconds=9) | {1: ABSENT},
    "all rest, and none waits": dict.fromkeys(range(4), ABSENT),
    "all have entered": {},
}


@pytest.mark.parametrize("pause", HEALTHY)
def test_without_evidence_the_warm_up_keeps_its_patience(pause):
    assert Training().train(20).pause(100, HEALTHY[pause]) is None


def test_a_limit_that_somebody_has_given_is_kept():
    assert Training().train(20).pause(100, phase="eval") is None
    assert Training(run="fixed", launch="k", rules={"stall": {"after": 120}}).train(20).pause(200) == 120


def test_a_rank_that_has_finished_its_run_may_still_be_saving():
    training = Training().train(20)
    training.job.send(20, [training.job.batch(20, 0, end("finished"))])
    assert training.pause(100, {0: {}}) is None


def test_start_up_gets_five_minutes():
    assert 300 <= Training().pause(400) <= 310


def test_a_pause_that_the_run_has_shown_is_allowed():
    training = Training().train(20)
    assert training.pause(90, using(cpu_seconds=9)) is None
    assert training.train(10).pause(300) == 1.5 * 100 + 30


def warm(**details):
    """Once a job has declared a phase, its warm-up takes five minutes."""
    training = Training(**details).train(20)
    training.pause(10, phase="eval")
    training.train(20).pause(90, using(cpu_seconds=9))
    return training.train(220)


def test_after_the_warm_up_a_checkpoint_may_take_longer_than_the_limit_for_as_long_as_it_is_written():
    training = warm()
    assert training.pause(300, using(write_bytes=10**7)) is None
    assert training.pause(90, using(cpu_seconds=9)) == 30


@pytest.mark.twice
def test_a_new_run_of_the_same_experiment_and_config_starts_from_the_limits_of_the_last(api):
    same = {"experiment": "sweep", "config_hash": "abc"}
    now = warm(**same).now

    def limit(name, **details):
        training = Training(now, run=name, launch=name, **details).train(20)
        return api.get(f"/api/v1/runs/{training.job.run.pk}/rules").json()["stall_limit"]["seconds"]

    assert limit("second", **same) == limit("third", **same) == 1.5 * 100 + 30
    for number, other in enumerate(({"config_hash": "def"}, {"experiment": "other"}, {"world_size": 8})):
        assert limit(f"other-{number}", **same | other) == 1200
