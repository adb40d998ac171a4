import json

import numpy as np
import pytest

from heartbeat import storage
from heartbeat.beats import Batch, Beat
from heartbeat.models import Inbox
from tests.dashboard.conftest import job, losses
from tests.support.jobs import compact_everything, fetch_run, send

pytestmark = pytest.mark.once


def get_charts(client, run, **query):
    return json.loads(client.get(f"/runs/{run.pk}/charts", query).content, parse_constant=pytest.fail)


def charts(client, run, **query):
    return {chart["id"]: chart for chart in get_charts(client, run, **query)["charts"]}


def long_run(values, evals=()):
    send({"step": 0, "loss": values[0]}, {"step": 0, "eval_loss": 9.0} if evals else {"msg_type": "ping"})
    run = fetch_run()
    for start in range(1, len(values), 100_000):
        beats = [
            Beat("train_metrics", step, 1e9 + step, {"loss": value} | ({"eval_loss": 3.0} if step in evals else {}))
            for step, value in enumerate(values[start : start + 100_000], start)
        ]
        storage.append(Batch(run.pk, run.attempt_id, 0, "", 0, beats))
        Inbox.objects.update(evaluated=True)
        compact_everything()
    return run


def test_one_spike_in_a_long_curve_shows_at_every_zoom_and_the_same_on_every_refresh(admin):
    values, spike = np.random.default_rng(0).normal(2, 0.05, 200_000).round(3).tolist(), 154_321
    values[spike] = 9.5
    run = long_run(values)
    for reach in (200_000, 50_000, 5000, 400, 3):
        zoom = {"from": max(0, spike - reach), "to": spike + reach}
        (line,) = charts(admin, run, **zoom)["loss"]["lines"]
        assert line["value"][line["step"].index(spike)] == 9.5 and len(line["step"]) <= 1000
        assert charts(admin, run, **zoom)["loss"]["lines"] == [line]
    assert line["step"] == list(range(spike - 3, spike + 4))


def test_ten_eval_points_among_a_hundred_thousand_are_all_drawn(admin):
    run = long_run([2.0] * 100_000, evals=range(10_000, 100_000, 10_000))
    train, evals = charts(admin, run)["loss"]["lines"]
    assert (train["count"], evals["label"]) == (100_000, "eval_loss")
    assert evals["step"] == list(range(0, 100_000, 10_000))


@pytest.mark.twice
def test_of_three_thousand_metrics_the_key_ones_come_at_once_and_the_rest_by_search(admin):
    layers = {f"layer{n}/weight norm": float(n) for n in range(2997)}
    run = job({"step": 1, "metrics": layers | {"train/loss": 2.0, "tgs": 4000, "lr": 3e-4}})
    assert list(charts(admin, run)) == ["loss", "throughput", "train_metrics:lr"]
    found = admin.get("/runs/metrics", {"run": run.pk, "q": "NORM layer123"}).json()
    assert (found["count"], found["metrics"][0]["name"]) == (11, "layer123/weight norm")
    added = get_charts(admin, run, metric="train_metrics:layer123/weight norm")["charts"][0]
    assert (added["title"], added["lines"][0]["value"]) == ("layer123/weight norm", [123])


def test_non_finite_values_are_named_rather_than_drawn_as_zero_or_taken_for_the_best(admin):
    run = job(*losses(2.0, "NaN", "Infinity", "-Infinity", None))
    assert charts(admin, run)["loss"]["lines"][0]["value"] == [2.0, "NaN", "Infinity", "-Infinity", "NaN"]
    marks = {mark["kind"]: mark["step"] for mark in get_charts(admin, run)["marks"]}
    assert marks["best"] == 1 and marks["critical"] >= 2


def test_every_attempt_is_kept_with_the_newest_in_front_and_its_start_marked(admin):
    for process, first in (("a", 1), ("b", 3), ("c", 3)):
        run = job(*losses(3.0, 2.0, 1.5, first=first), process=process)
    lines = charts(admin, run)["loss"]["lines"]
    assert [(line.get("discarded"), line["step"], line["colour"]) for line in lines] == [
        (True, [3], 0),
        (True, [3, 4, 5], 0),
        (None, [1, 2, 3, 4, 5], 0),
    ]
    assert [line.get("attempt") or line["attempts"] for line in lines] == [1, 2, [1, 1, 3, 3, 3]]
    assert [mark["step"] for mark in get_charts(admin, run)["marks"] if mark["kind"] == "restart"] == [3, 3]


def test_a_stack_counts_no_time_twice_and_keeps_a_rare_stage_at_its_own_step(admin):
    stages = {"msg_type": "stage_time", "fwd_time": 1, "bwd_time": 2, "fwd_bwd_time": 3, "step_time": 3.5}
    run = job(*({"step": n, **stages, **({"save_time": 60} if n == 2 else {})} for n in range(5)))
    lines = {line["label"]: line for line in charts(admin, run)["stages"]["lines"]}
    assert [name for name, line in lines.items() if line.get("stacked")] == ["fwd_time", "bwd_time", "save_time"]
    assert lines["save_time"]["value"] == [0, 0, 60, 0, 0] and lines["step_time"]["value"] == [3.5] * 5


def test_throughput_is_worked_out_for_a_job_that_logs_none(admin):
    run = job(*({"step": 10 * n, "time": 1e9 + 2 * n, "loss": 2} for n in range(4)))
    assert charts(admin, run)["throughput"]["lines"][0]["value"] == [5, 5, 5]


def test_the_totals_that_transformers_logs_at_the_end_do_not_replace_the_throughput(admin):
    totals = {"step": 30, "time": 1e9 + 6, "train_runtime": 6, "train_samples_per_second": 40}
    run = job(*({"step": 10 * n, "time": 1e9 + 2 * n, "loss": 2} for n in range(4)), totals)
    found = charts(admin, run)
    assert list(found) == ["loss", "throughput"] and found["throughput"]["lines"][0]["value"] == [5, 5, 5]


def test_throughput_counts_the_steps_that_share_a_time(admin):
    run = job(*({"step": n, "time": 1e9 + n // 4, "loss": 2} for n in range(14)))
    assert charts(admin, run)["throughput"]["lines"][0]["value"] == [4, 4, 4]


@pytest.mark.twice
def test_devices_are_shown_for_all_hosts_or_one_and_start_up_in_order(admin):
    for rank, host in enumerate(("n1", "n2")):
        gpu = {"msg_type": "device_stats", "device": "gpu0", "gpu_percent": 90 + rank, "gpu_memory_used_bytes": 2**31}
        start = [{"msg_type": "init_time", "time": 1e9 + at, name: at} for name, at in (("data", 5), ("import", 2))]
        run = job(gpu, *start, rank=rank, host=host, process=host)
    assert get_charts(admin, run)["hosts"] == ["n1", "n2"]
    drawn = [charts(admin, run, **query)["gpu"]["lines"] for query in ({}, {"host": "n2"})]
    assert [[(line["label"], line["value"]) for line in lines] for lines in drawn] == [
        [("n1 gpu0", [90]), ("n2 gpu0", [91])],
        [("gpu0", [91])],
    ]
    assert charts(admin, run)["gpu-memory"]["lines"][0]["value"] == [2]
    cells = charts(admin, run)["startup"]["cells"]
    assert (cells["labels"], cells["values"]) == (["import", "data"], [2, 5])


@pytest.mark.twice
def test_among_many_hosts_those_with_an_idle_lost_or_hot_gpu_are_drawn_first(admin):
    odd = {5: {"gpu_percent": 0}, 7: {"gpu_lost": 1}, 9: {"gpu_temperature_celsius": 95}}
    for rank in range(10):
        gpu = {"msg_type": "device_stats", "device": "gpu1", "gpu_percent": 90, "gpu_temperature_celsius": 60}
        run = job(gpu | odd.get(rank, {}), rank=rank, host=f"n{rank}", process=f"p{rank}", world_size=10)
    chart = charts(admin, run)["gpu"]
    assert [line["legend"] for line in chart["lines"]] == ["n0", "n5", "n7", "n9"]
    assert chart["note"] == "1 idle GPU: n5 gpu1"
    assert get_charts(admin, run)["host_labels"] == {"n5": "n5 (1 idle)", "n7": "n7 (1 lost)"}


def test_a_lost_gpu_gets_a_chart_before_the_other_device_charts(admin):
    gpu = {"msg_type": "device_stats", "device": "gpu3"}
    assert "gpu-lost" not in charts(admin, job(gpu | {"gpu_percent": 90, "time": 1e9}))
    found = charts(admin, job(gpu | {"gpu_lost": 1, "time": 1e9 + 10}))
    assert [name for name in found if name.startswith("gpu")] == ["gpu-lost", "gpu"]
    assert [(line["label"], line["value"]) for line in found["gpu-lost"]["lines"]] == [("gpu3", [1])]


def test_the_heat_map_finds_one_straggler_among_128_ranks_whose_steps_are_all_alike(admin):
    for rank in range(128):
        forward = 1.9 if rank == 117 else 1.0
        stages = {"msg_type": "stage_time", "step": 5, "fwd_time": forward, "step_time": 4.0}
        send(stages, rank=rank, host=f"n{rank // 8}", process=f"p{rank}", world_size=128)
    compact_everything()
    found = charts(admin, fetch_run())
    cells = found["ranks"]["cells"]
    assert (cells["stage"], cells["slowest"], len(cells["values"])) == ("fwd_time", 117, 128)
    assert "rank 117 on n14: 1.9×" in found["ranks"]["note"]
    assert charts(admin, fetch_run(), rank=117)["stages"]["lines"][0]["value"] == [1.9]
    assert "none stands out" in charts(admin, fetch_run(), stage="step_time")["ranks"]["note"]


def test_a_comparison_shares_charts_between_names_for_the_loss_and_stops_at_twenty(admin):
    runs = [job({"step": 1, ("loss", "train/loss")[n % 2]: n}, name=f"run{n}") for n in range(21)][::-1]
    (loss,) = admin.get("/compare/charts", {"run": [run.pk for run in runs]}).json()["charts"]
    assert [(line["label"], line["value"]) for line in loss["lines"]] == [(f"run{n}", [n]) for n in range(20, 0, -1)]
    assert b"Only the first 20" in admin.get("/compare", {"run": [run.pk for run in runs]}).content


def test_a_comparison_leaves_out_steps_that_were_done_again(admin):
    job(*losses(5.0, 4.0, 9.0), process="a")
    run = job(*losses(3.0, 2.0, first=3), process="b")
    assert admin.get("/compare/charts", {"run": run.pk}).json()["charts"][0]["lines"][0]["value"] == [5, 4, 3, 2]
