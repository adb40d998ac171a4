import time

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from alerts.diagnoses import diagnose_due
from heartbeat import lifecycle
from heartbeat.access import role_of
from heartbeat.beats import Beat
from heartbeat.models import Profile
from tests.dashboard.conftest import HOSTILE, job, losses, text_of
from tests.support.jobs import fetch_run

END = {"msg_type": "end", "status": "finished"}
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"


def ending(status, message=""):
    return {"msg_type": "end", "status": status, "message": message}


def happened(client, headers=None, **query):
    items = client.get("/recap", query, headers=headers).context["recap"].items
    return {kind: [item.run.name for item in found] for kind, found in items.items() if found}


def night(prefix="", ago=3600):
    job(*losses(3, 2, 1), ending("failed", OOM), name=f"{prefix}oom", process="a", ago=ago)
    diagnose_due(time.time() - ago + 30)
    job(*losses(2, 1, 0.5, first=2), name=f"{prefix}oom", process="b", rules={"stall": False}, ago=ago - 60)
    job(*losses(2, "NaN", "NaN", "NaN", "NaN"), END, name=f"{prefix}nan", ago=ago)
    job(*losses(2), ending("terminated"), name=f"{prefix}preempted", ago=ago)
    for number in range(5):
        beats = [{"step": 1, "loss": number, "reward": number / 10}, END]
        job(*beats, name=f"{prefix}lr-{number}", experiment=f"{prefix}sweep", owner="ada", ago=ago - 100 - number)


def test_it_shows_what_crashed_and_why_what_resumed_collapsed_and_finished(admin):
    job(END, name="last week's", ago=7 * 86_400)
    job(*losses(2), END, name="uploaded", backfill=True)
    night()
    assert happened(admin) == {
        "crashed": ["oom"],
        "collapsed": ["nan"],
        "resumed": ["oom"],
        "stopped": ["preempted"],
        "finished": [*(f"lr-{number}" for number in range(4, -1, -1)), "nan"],
    }
    page = text_of(admin.get("/recap"))
    said = (
        "ran out of GPU memory",
        "From step 2, and it reached 4.",
        "loss is NaN",
        "Winner:",
        ">lr-4</a> · reward 0.4",
    )
    assert [text for text in said if text not in page] == [] and "lr-3" not in page
    assert "last week's" in happened(admin, hours=200)["finished"]
    assert "自上次查看以来" in text_of(admin.get("/recap", headers={"Accept-Language": "zh-CN"}))


def test_a_fold_is_no_stop_and_no_resume_and_a_killed_job_is_one_crash(admin):
    folds = job(name="folds", process="p", ago=30)
    lifecycle.rewind(folds, folds.attempt, Beat("train_metrics", 1, time.time()), time.time())
    lifecycle.open_attempt(folds, folds.attempt)
    assert fetch_run("folds").attempt_count == 2
    killed = job(name=HOSTILE, process="p", ago=8000)
    job(END, name="other", ago=10)
    lifecycle.mark_lost(killed.attempt, time.time(), time.time())
    assert happened(admin) == happened(admin, hours=1) == {"crashed": [HOSTILE], "finished": ["other"]}
    assert "<img src=x" not in text_of(admin.get("/recap"))


def test_the_period_begins_at_the_last_look_which_a_reload_or_a_refresh_does_not_move(admin):
    def wait(seconds):
        Profile.objects.update(looked_at=F("looked_at") - seconds, looked_before=F("looked_before") - seconds)

    job(END, name="before", ago=9 * 3600)
    assert happened(admin) == happened(admin) == {"finished": ["before"]}
    wait(4 * 3600)
    assert happened(admin, {"HX-Request": "true"}) == happened(admin, hours=12) == {"finished": ["before"]}
    wait(4 * 3600)
    job(END, name="overnight", ago=6 * 3600)
    assert happened(admin) == happened(admin) == {"finished": ["overnight"]}

    job(END, name="after the page was drawn", ago=1)
    admin.post("/recap/seen", {"until_ms": round(time.time() * 1000) - 60_000})
    assert happened(admin) == {"finished": ["after the page was drawn"]}


def test_looking_does_not_change_the_role_of_a_user_with_no_profile(client, db):
    user = User.objects.create_superuser("root")
    client.force_login(user)
    assert "No run has crashed" in text_of(client.get("/recap")) and role_of(user) == "admin"


@pytest.mark.once
@pytest.mark.parametrize("path", ["/recap", "/", "/alerts?state=all", "/cluster/goodput", "/settings/silences"])
def test_a_pages_queries_do_not_grow_with_its_runs(admin, path):
    def queries():
        with CaptureQueriesContext(connection) as captured:
            text_of(admin.get(path))
        return len(captured)

    night()
    few = queries()
    for prefix in "ab":
        night(prefix)
    assert queries() == few
