"""Whether Trainbeat itself works: /healthz, /readyz, and /pulse, to which each web worker posts every second."""

import time

from django import db
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare, salted_hmac
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from diagnosis import schedule
from heartbeat import database, pulse
from server import clock

SCHEDULER, RULES, DELIVERY, COMPACTION = "scheduler", "rules", "delivery", "compaction"
DIAGNOSIS = schedule.COMPONENT
PULSE_HEADER = "X-Trainbeat-Pulse"
MAX_OVERLOAD_SECONDS = 120  # a shorter one passes by itself, as when thousands of runs start at once
# How many seconds each component may go without a success, and what it means if it does.
COMPONENTS = {
    pulse.INGEST: (30, "ingest has not answered our own pulse"),
    SCHEDULER: (30, "no scheduled task has reached a worker; check beat, the worker and Redis"),
    RULES: (30, "the rules have not been evaluated"),
    DELIVERY: (60, "the outbox has not been worked through"),
    DIAGNOSIS: (120, "no worker has served the diagnosis queue"),
    COMPACTION: (120, "the inbox has not been compacted"),
}


def problems(now: float) -> dict[str, str]:
    try:
        ages, refused, is_read_only = pulse.ages(now), pulse.last_found_full(), database.is_read_only()
        overloaded = pulse.seconds_overloaded(now)
    except db.Error:
        return {"database": "does not answer"}
    if is_read_only:
        return {"database": "is read-only"}
    is_full = database.found_full.is_set() or abs(now - refused) < pulse.FULL_SECONDS
    found = {"database": "its disk is full"} if is_full else {}
    if overloaded > MAX_OVERLOAD_SECONDS:
        found[pulse.INGEST] = f"too busy to hear some runs for {overloaded:.0f} s, so their stalls are not judged"
    for name, (limit, meaning) in COMPONENTS.items():
        if name not in ages:
            found[name] = meaning
        elif ages[name] > limit:
            found[name] = f"{meaning} (last {ages[name]:.0f} s ago)"
        elif ages[name] < -pulse.SKEW_SECONDS:
            found[name] = f"last worked {-ages[name]:.0f} s in the future; a clock has stepped back, or clocks disagree"
    return found


def healthz(request: HttpRequest) -> JsonResponse:
    return JsonResponse({"status": "ok"})


def readyz(request: HttpRequest) -> JsonResponse:
    if found := problems(time.time()):
        detail = "; ".join(f"{name}: {meaning}" for name, meaning in found.items())
        return JsonResponse({"status": "failing", "detail": detail}, status=503)
    return JsonResponse({"status": "ok"})


def pulse_secret() -> str:
    return salted_hmac("trainbeat.pulse", "", algorithm="sha256").hexdigest()


@csrf_exempt
@require_POST
def receive_pulse(request: HttpRequest) -> HttpResponse:
    if not constant_time_compare(request.headers.get(PULSE_HEADER, ""), pulse_secret()):
        return HttpResponse(status=403)
    pulse.record(pulse.INGEST, clock.now())
    return HttpResponse(status=204)
