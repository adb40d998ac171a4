"""A run counts once in its set, however often and in whatever form its log arrives."""

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile
from importlib import import_module

import pytest
import zstandard
from django.apps import apps
from django.contrib.auth.models import User
from django.core.files.uploadedfile import SimpleUploadedFile

from heartbeat import limits
from heartbeat.ingest import sections, unpack
from heartbeat.models import Attempt, MlperfLog, Run
from tests.heartbeat.mlperf.logs import heartbeats, launch, line
from tests.heartbeat.mlperf.test_upload import post
from tests.support.jobs import send

pytestmark = pytest.mark.once
PACES = (40, 45, 50, 70, 245)  # a run takes two blocks and 20 s of eval
SCORE = 130


def logs(later=0, slower=0, benchmark="resnet"):
    return [
        launch(later + 1000 * place, benchmark, (0.5, 0.76), pace=pace + slower) for place, pace in enumerate(PACES)
    ]


def files(folder="", **options):
    return {f"{folder}result_{n}.txt": "\n".join(log).encode() + b"\n" for n, log in enumerate(logs(**options))}


def tar_of(members, **options):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", **options) as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return packed.getvalue()


def put(api, body, query="experiment=set"):
    reply = post(api, body, f"cluster=a100&{query}")
    assert reply.status_code == 200, reply.content
    return reply.json()


def score(api, experiment="set", **query):
    return api.get("/api/v1/mlperf/score", {"experiment": experiment, **query}).json()


def outcome(api, experiment="set", **query):
    found = score(api, experiment, **query)
    return found["score_s"], len(found["runs"]), found["reason"]


WHOLE = (SCORE, 5, None)


def watch(log, run, **envelope):
    send(*heartbeats(log), run=run, **{"experiment": "set", "process": "p1", **envelope})


@pytest.mark.parametrize("name", ["", "resnet-0"])
def test_a_log_uploaded_under_another_experiment_stays_in_its_first_set_too(api, name):
    first = put(api, logs()[0], f"experiment=set&run={name}")
    put(api, tar_of(files()))
    second = put(api, logs()[0], f"experiment=other&run={name}")
    assert second["runs"][0]["name"] == first["runs"][0]["name"] + "~2"
    assert (outcome(api), [run["run_id"] for run in score(api, "other")["runs"]]) == (WHOLE, [second["run_id"]])
    again = put(api, logs()[0], f"experiment=other&run={name}")
    assert (again["run_id"], again["added"]) == (second["run_id"], 0)


def test_another_sets_logs_under_the_same_run_names_leave_the_first_set_alone(api):
    for experiment, its_logs in (("set", logs()), ("other", logs(later=9000, slower=10))):
        for number, log in enumerate(its_logs):
            put(api, log, f"experiment={experiment}&run=result_{number}")
    assert (outcome(api), outcome(api, "other")) == (WHOLE, (SCORE + 20, 5, None))


def test_a_run_without_an_experiment_can_be_given_one_and_keeps_it(api):
    ids = {put(api, logs()[0], query)["run_id"] for query in ("", "experiment=set", "")}
    assert (len(ids), Run.objects.get().experiment) == (1, "set")


@pytest.mark.parametrize("experiment", [{}, {"experiment": None}])
@pytest.mark.twice
def test_a_run_watched_live_and_then_uploaded_is_one_run(api, experiment):
    for number, log in enumerate(logs()):
        watch(log, f"seed{number}", **experiment)
    assert put(api, zip_of(files()))["added"] == 0
    assert (outcome(api), Run.objects.count(), Attempt.objects.count()) == (WHOLE, 5, 5)


@pytest.mark.once
@pytest.mark.parametrize("name", ["", "seed2", "other-name"])
@pytest.mark.parametrize("seen", [slice(0, 5), slice(0, 12), slice(8, None), slice(None)], ids=str)
@pytest.mark.parametrize("live_first", [True, False])
def test_a_run_counts_once_whatever_part_of_it_was_watched_and_whichever_came_first(api, name, seen, live_first):
    for log in (*logs()[:2], *logs()[3:]):
        put(api, log)
    ways = [lambda: watch(logs()[2][seen], "seed2"), lambda: put(api, logs()[2], f"experiment=set&run={name}")]
    for way in ways if live_first else ways[::-1]:
        way()
    assert outcome(api) == WHOLE


def test_the_same_log_under_another_name_is_listed_as_a_duplicate_until_the_first_is_deleted(api):
    first = put(api, tar_of(files()))["runs"][2]
    another_rank = launch(2000.3, "resnet", (0.5, 0.76), pace=50, prefix="1: ")
    put(api, another_rank, "experiment=set&run=again")
    [duplicate] = score(api)["duplicates"]
    assert (outcome(api), duplicate["name"], duplicate["counted"]) == (WHOLE, "again", False)
    assert first["name"] in duplicate["reason"]["en"]
    api.delete(f"/api/v1/runs/{first['run_id']}")
    assert (outcome(api), score(api)["duplicates"]) == (WHOLE, [])


@pytest.mark.twice
def test_duplicates_that_were_stored_before_logs_had_their_times_in_columns_are_found(api):
    put(api, tar_of(files()))
    put(api, logs()[0], "experiment=set&run=again")
    MlperfLog.objects.update(start=None, stop=None)
    import_module("heartbeat.migrations.0011_mlperf_log_times").fill_in(apps, None)
    assert outcome(api) == WHOLE


@pytest.mark.twice
def test_runs_that_were_launched_together_are_no_duplicates(api):
    for number in range(3):
        put(api, launch(number / 10, "resnet", (0.5, 0.76 + number / 100)))
        put(api, launch(5000 + number / 10, "resnet", (), status=None))
    assert (len(score(api)["runs"]), score(api)["duplicates"]) == (6, [])


def test_different_logs_that_begin_alike_are_different_runs(api):
    put(api, tar_of({f"{pace}.txt": "\n".join(launch(0, "resnet", (0.5, 0.76), pace=pace)).encode() for pace in PACES}))
    assert outcome(api) == WHOLE


@pytest.mark.parametrize("log", [launch()[:12], [*launch(at=-1000, status="aborted"), *launch()]], ids=len)
def test_an_early_copy_or_an_earlier_launch_does_not_replace_the_result_that_was_watched(api, log):
    watch(launch(), "llama")
    run_id = put(api, log, "run=llama")["run_id"]
    assert [(run["status"], run["time_to_train_s"]) for run in score(api)["runs"]] == [("success", 220)]
    assert api.get(f"/api/v1/runs/{run_id}/mlperf").json()["status"] == "success"


@pytest.mark.twice
def test_a_user_who_uploads_anothers_log_leaves_that_run_alone(api, api_with):
    ada, bo = (api_with("ingest", user=User.objects.create(username=name)) for name in ("ada", "bo"))
    put(ada, tar_of(files()))
    put(bo, tar_of(files()), "experiment=set&target=0.9")
    assert (outcome(api), Run.objects.filter(owner="ada", labels={}).count()) == (WHOLE, 5)


@pytest.mark.twice
def test_two_clusters_sets_with_one_name_each_have_their_own_score(api, client):
    put(api, tar_of(files()))
    post(api, tar_of(files(later=9000, slower=10)), "cluster=h100&experiment=set")
    found = score(api)
    assert (found["score_s"], found["reason"]["key"]) == (None, "mixed_clusters")
    assert [(one["cluster"], one["score_s"]) for one in found["clusters"]] == [("a100", SCORE), ("h100", SCORE + 20)]
    assert outcome(api, cluster="a100") == WHOLE
    client.force_login(User.objects.create(username="ada"))
    page = client.get("/experiment?name=set").content.decode()
    assert "130.000 s" in page and "150.000 s" in page and "140.000 s" not in page


FORMS = {
    "tar": tar_of,
    "gnu tar": lambda members: tar_of(members, format=tarfile.GNU_FORMAT),
    "tar.gz": lambda members: gzip.compress(tar_of(members)),
    "tar.bz2": lambda members: bz2.compress(tar_of(members)),
    "tar.xz": lambda members: lzma.compress(tar_of(members)),
    "tar.zst": lambda members: zstandard.compress(tar_of(members)),
    "zst frames": lambda members: b"".join(map(zstandard.compress, tar_of(members).partition(b"run_stop"))),
    "zip": zip_of,
    "stored zip": lambda members: zip_of(members, zipfile.ZIP_STORED),
    "tar of gzips": lambda members: tar_of({f"{name}.gz": gzip.compress(data) for name, data in members.items()}),
    "tar.gz in a zip": lambda members: zip_of({"artifact.tar.gz": gzip.compress(tar_of(members))}),
    "a folder a run": lambda members: zip_of({f"{name}/log.txt": data for name, data in members.items()}),
}


@pytest.mark.once
@pytest.mark.parametrize("pack", FORMS.values(), ids=FORMS)
def test_an_archive_of_a_set_becomes_its_runs_once(api, pack):
    others = {"set/scaling.json": b"{}", "set/._result_0.txt": b"\0\5\x16\7", "set/x.py": b'print(":::MLLOG")'}
    body = pack(files("set/resnet/") | others)
    reply = put(api, body)
    assert (reply["attempts"], reply["accepted"], len(reply["runs"]), len(reply["ignored"])) == (5, 90, 5, 3)
    assert (reply["rejected"], reply["noise"], outcome(api)) == ([], 0, WHOLE)
    assert [put(api, again)["added"] for again in (body, *logs())] == [0] * 6
    assert (Run.objects.count(), Attempt.objects.count()) == (5, 5)


def test_an_archive_of_several_sets_has_an_experiment_for_each_folder(api):
    members = files("./acme/results/small/resnet/") | files("./acme/results/large/resnet/", later=9000, slower=10)
    put(api, tar_of(members))
    assert (outcome(api, "set/small/resnet"), outcome(api, "set/large/resnet")) == (WHOLE, (SCORE + 20, 5, None))


def test_an_archives_runs_are_named_after_run_and_their_files(api):
    reply = put(api, tar_of(files("a/b/")), "experiment=set&run=v3")
    assert [run["name"] for run in reply["runs"]] == [f"v3/result_{number}.txt" for number in range(5)]
    assert put(api, tar_of({"log.txt": files(later=9000)["result_0.txt"]}), "run=one")["runs"][0]["name"] == "one"


@pytest.mark.parametrize("folder", ["/tmp/", "../../", "a\\b\\", "损失/", "\udcff/", "x" * 400 + "/"], ids=ascii)
@pytest.mark.twice
def test_odd_paths_in_an_archive_are_only_labels(api, folder):
    members = files(folder)
    members["result_4.txt"] = members.pop(f"{folder}result_4.txt")
    put(api, tar_of(members), "experiment=set&run=" + "n" * 250)
    assert outcome(api) == WHOLE


def test_a_set_that_is_stored_as_one_run_with_five_attempts_is_mended_by_uploading_it_again(api):
    put(api, [text for log in logs() for text in log])
    put(api, gzip.compress(tar_of(files())))
    assert outcome(api) == WHOLE


def test_a_bad_line_in_an_archive_is_named_with_its_file(api):
    members = files()
    members["result_3.txt"] += line("train_loss")[:40].encode()
    assert [item["reason"] for item in put(api, zip_of(members))["rejected"]] == [
        "result_3.txt:19: its JSON is cut short or malformed"
    ]


def with_password(packed):
    flags = packed.index(b"PK\1\2") + 8
    return packed[:flags] + b"\1" + packed[flags + 1 :]


BAD = {
    "cut in a file": (tar_of(files())[:5000], "cannot be read"),
    "cut between files": (tar_of(files())[: 512 + -(-len(files()["result_0.txt"]) // 512) * 512], "cannot be read"),
    "cut zip": (zip_of(files())[:-30], "cannot be read"),
    "cut xz": (lzma.compress(tar_of(files()))[:-30], "cannot be read"),
    "cut zst": (zstandard.compress(files()["result_0.txt"] * 99)[:-9], "cannot be read"),
    "damaged member": (tar_of(files() | {"z.gz": gzip.compress(b"x" * 99)[:-9]}), "z.gz"),
    "password": (with_password(zip_of(files())), "password"),
    "7z": (b"7z\xbc\xaf\x27\x1c" + files()["result_0.txt"], "Use zip or tar"),
    "no logs": (zip_of({"README": b"hello"}), "no MLPerf events"),
}


@pytest.mark.parametrize(("body", "cause"), BAD.values(), ids=BAD)
@pytest.mark.twice
def test_an_archive_that_cannot_be_used_says_why_and_leaves_nothing(api, body, cause):
    reply = post(api, body)
    assert (reply.status_code, Run.objects.count()) == (400, 0)
    assert cause in reply.json()["detail"]


@pytest.mark.parametrize("pack", [zip_of, lambda members: zip_of({"a.zip": zip_of({"b.tar": tar_of(members)})})])
@pytest.mark.parametrize(
    "limit",
    [(limits, "LOG_BYTES", 10_000), (unpack, "MAX_MEMBERS", 4), (sections, "MAX_RUNS", 4), (unpack, "MAX_LAYERS", 0)],
)
def test_the_limits_hold_for_an_archive_as_a_whole(api, monkeypatch, pack, limit):
    monkeypatch.setattr(*limit)
    assert (post(api, pack(files())).status_code, Run.objects.count()) == (413, 0)


def test_an_archive_uploaded_from_the_browser_leads_to_its_score(client, db):
    client.force_login(User.objects.create(username="ada"))
    form = {"logs": SimpleUploadedFile("set.zip", zip_of(files())), "cluster": "a100", "experiment": "set"}
    assert client.post("/mlperf", form, follow=True).context["score"].score_s == SCORE
