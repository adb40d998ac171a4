import csv
import gzip
import io
import json
import math

import pytest
from django.contrib.auth.models import User
from django.core.management import CommandError, call_command
from django.db import OperationalError
from rest_framework.test import APIClient

from heartbeat import limits
from heartbeat.models import Token
from tests.support.jobs import compact_everything, send

INGEST = "/api/v1/heartbeats"


def post_raw(api, body, **headers):
    return api.generic("POST", INGEST, body, content_type="application/json", **headers)


def strict_json(reply):
    return json.loads(reply.content, parse_constant=pytest.fail)


@pytest.mark.parametrize("slash", ["", "/"])
def test_the_first_heartbeat_makes_the_run(api, slash):
    body = {"run": "llama", "step": 120, "loss": 2.31, "experiment": "e", "labels": {"tier": "prod"}}
    reply = api.post(INGEST + slash, body).json()
    run = api.get(f"/api/v1/runs/{reply['run_id']}{slash}").json()
    assert reply == {"accepted": 1, "rejected": [], "run_id": run["id"], "run_url": run["url"], "stop": None}
    wanted = {"cluster": "default", "name": "llama", "step": 120, "attempts": 1, "state": "running"}
    assert run.items() >= (wanted | {"experiment": "e", "labels": {"tier": "prod"}}).items()


@pytest.mark.parametrize("compacted", [False, True])
def test_non_finite_values_come_back_as_strings_in_valid_json(api, compacted):
    beats = [{"loss": value, "time": 1798000000.123} for value in (2.0, math.nan, math.inf, -math.inf, None)]
    run_id = post_raw(api, json.dumps({"run": "r", "heartbeats": beats})).json()["run_id"]
    if compacted:
        compact_everything()
    (series,) = strict_json(api.get(f"/api/v1/runs/{run_id}/series?name=loss"))["series"]
    assert series["value"] == [2.0, "NaN", "Infinity", "-Infinity", "NaN"]
    assert (series["step"], series["time"][0], series["count"]) == ([0, 1, 2, 3, 4], 1798000000.123, 5)


def test_a_gzip_body_is_read_and_a_broken_one_is_named(api):
    packed = gzip.compress(b'{"run": "r", ') + gzip.compress(b'"loss": 1}')
    assert post_raw(api, packed, HTTP_CONTENT_ENCODING="gzip").json()["accepted"] == 1
    assert "cut short" in post_raw(api, packed[:-9], HTTP_CONTENT_ENCODING="gzip").json()["detail"]
    assert "not valid gzip" in post_raw(api, packed[:10] + b"\xff" * 20).json()["detail"]
    assert post_raw(api, b"{}", HTTP_CONTENT_ENCODING="br").status_code == 400


def test_metric_names_past_the_limit_are_refused_alone_and_known_ones_go_on(api):
    api.post(INGEST, {"run": "r", "metrics": {f"m{number}": 1 for number in range(limits.RUN_METRIC_NAMES - 1)}})
    reply = api.post(INGEST, {"run": "r", "metrics": {"m0": 2, "last": 1, "extra": 1}}).json()
    assert (reply["accepted"], [item["field"] for item in reply["rejected"]]) == (1, ["extra"])
    found = api.get(f"/api/v1/runs/{reply['run_id']}/series?name=m0&name=last&name=extra").json()["series"]
    assert {series["name"]: series["value"] for series in found} == {"m0": [1, 2], "last": [1]}


def test_a_database_that_fails_gives_503_with_retry_after(api, monkeypatch):
    def fail(*arguments):
        raise OperationalError("database or disk is full")

    monkeypatch.setattr("heartbeat.storage.append", fail)
    reply = api.post(INGEST, {"run": "r", "loss": 1})
    assert (reply.status_code, reply["Retry-After"]) == (503, "5")
    assert api.get("/api/v1/runs").json()["results"] == []


def test_runs_are_filtered_and_paginated(api):
    for number in range(5):
        send({"loss": 1}, run=f"r{number}", cluster="ab"[number % 2], owner="ada")
    first = api.get("/api/v1/runs?cluster=a&owner=ada&state=running&limit=2").json()
    second = api.get(first["next"]).json()
    assert [run["name"] for run in first["results"] + second["results"]] == ["r4", "r2", "r0"]
    assert second["next"] is None


@pytest.mark.parametrize(
    "query", ["runs?state=asleep", "runs?name=%00", "runs/{}/series?max_points=100001", "runs/{}/series?rank=x"]
)
def test_a_bad_query_names_its_parameter(api, query):
    reply = api.get(f"/api/v1/{query.format(send({'loss': 1}).run_id)}")
    assert reply.status_code == 400
    assert reply.json()["detail"].startswith(query.partition("?")[2].partition("=")[0])


def test_the_export_has_every_point_and_no_formula(api):
    run_id = send({"step": 1, "time": 5.25, "=1+1": -2, 'a,"b"': math.nan}, host="@n1").run_id
    compact_everything()
    send({"step": 2, "time": 6, "=1+1": 0.1}, host="@n1")
    reply = api.get(f"/api/v1/runs/{run_id}/export.csv", HTTP_ACCEPT="text/csv")
    rows = list(csv.DictReader(io.StringIO(b"".join(reply.streaming_content).decode())))
    assert sorted((row["name"], row["host"], row["step"], row["time"], row["value"]) for row in rows) == [
        ("'=1+1", "'@n1", "1", "5.250", "-2.0"),
        ("'=1+1", "'@n1", "2", "6.000", "0.1"),
        ('a,"b"', "'@n1", "1", "5.250", "NaN"),
    ]


def test_a_stop_reaches_the_job_and_an_ended_run_cannot_be_stopped(api):
    stop = f"/api/v1/runs/{send({'loss': 1}).run_id}/stop"
    assert api.post(stop).status_code == 200
    assert send({"loss": 1}).stop == {"reason": "Stopped by token admin"}
    assert send({"msg_type": "end", "status": "stopped"}).stop is None
    assert api.post(stop).status_code == 409


def test_a_run_can_be_expected_and_the_expectation_cancelled(api):
    assert api.post("/api/v1/expect", {"run": "r", "within": "30m"}).json()["state"] == "expected"
    assert api.post("/api/v1/expect", {"run": "r", "cancel": True}).json()["state"] == "stopped"
    assert api.post("/api/v1/expect", {"run": "r", "cancel": True}).status_code == 404
    assert "duration" in api.post("/api/v1/expect", {"run": "r", "within": "soon"}).json()["detail"]


def test_a_token_bound_to_a_cluster_defaults_to_it_and_reaches_no_other(api_with):
    other = send({"loss": 1}, cluster="h100").run_id
    bound = api_with("admin", cluster="a100")
    assert bound.post(INGEST, {"run": "r", "loss": 1}).status_code == 200
    assert bound.post(INGEST, {"run": "r", "cluster": "h100", "loss": 1}).status_code == 403
    assert [run["cluster"] for run in bound.get("/api/v1/runs").json()["results"]] == ["a100"]
    assert bound.get(f"/api/v1/runs/{other}/series").status_code == 404


def test_a_users_token_makes_them_the_owner_and_dies_with_their_account(api, api_with):
    user = User.objects.create_user("ada")
    personal = api_with("ingest", user=user)
    run_id = personal.post(INGEST, {"run": "r", "owner": "someone-else", "loss": 1}).json()["run_id"]
    assert api.get(f"/api/v1/runs/{run_id}").json()["owner"] == "ada"
    colleague = api_with("ingest", user=User.objects.create_user("grace"))
    for route in (INGEST, "/api/v1/expect"):
        assert "belongs to ada" in colleague.post(route, {"run": "r", "loss": 1}).json()["detail"]
    log = ':::MLLOG {"time_ms": 1, "key": "run_start"}'
    assert "belongs to ada" in colleague.generic("POST", "/api/v1/mlperf?run=r", log).json()["detail"]
    User.objects.update(is_active=False)
    assert personal.post(INGEST, {"run": "r", "loss": 1}).status_code == 401


def test_the_token_command_prints_a_secret_that_is_stored_hashed_and_can_be_revoked(db):
    def token(*arguments):
        out = io.StringIO()
        call_command("token", *arguments, stdout=out)
        return out.getvalue()

    secret = token("create", "ci", "--cluster", "a100").removesuffix("\n")
    api = APIClient(HTTP_AUTHORIZATION=f"Bearer {secret}")
    assert api.get("/api/v1/whoami").json().items() >= {"scope": "ingest", "cluster": "a100"}.items()
    assert secret not in repr(list(Token.objects.values())) + token("list")
    token("revoke", "ci")
    assert api.get("/api/v1/whoami").status_code == 401
    with pytest.raises(CommandError, match="no user 'nobody'"):
        token("create", "x", "--user", "nobody")


def test_the_openapi_schema_is_valid_and_complete(tmp_path):
    call_command("spectacular", "--validate", "--fail-on-warn", "--file", tmp_path / "schema.yaml")
    assert "/api/v1/runs/{run_id}/series" in (tmp_path / "schema.yaml").read_text()
