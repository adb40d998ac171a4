"""Importing and replaying the files that real TensorBoard writers make."""

import json
import math
import shutil
import sys
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.summary.writer.record_writer import RecordWriter
from tensorboardX import SummaryWriter

from tests.moving_in.conftest import curve

pytestmark = pytest.mark.once
T0 = 1_600_000_000


def write(folder, steps, loss=lambda step: 1 / 2 ** (step % 8), at=0, name="loss", **options):
    """One start of a job. Returns its file."""
    with SummaryWriter(str(folder), filename_suffix=f".{at}", **options) as writer:
        for place, step in enumerate(steps):
            writer.add_scalar(name, loss(step), step, walltime=T0 + at + place)
            writer.add_scalar("lr", 0.5, step, walltime=T0 + at + place)
    return next(folder.glob(f"*.{at}"))


def test_both_encodings_keep_their_values_and_times_and_media_are_passed_over(run_import, reader, tmp_path):
    with SummaryWriter(str(tmp_path / "runs/simple")) as writer:
        writer.add_text("remark", "hello", 0)
        for step, value in enumerate([0.5, math.nan, -math.inf]):
            writer.add_scalar("train/loss", value, step, walltime=T0 + step + 0.25)
            writer.add_histogram("weights", [1.0, 2.0], step)
    (tmp_path / "runs/tensors").mkdir()
    with open(tmp_path / "runs/tensors/events.out.tfevents.1.host.v2", "wb") as file:
        for step, value in enumerate([0.5, math.nan, -math.inf]):
            summary = scalar_pb("train/loss", value)
            if step:
                summary.value[0].ClearField("metadata")
            RecordWriter(file).write(Event(wall_time=T0 + step + 0.25, step=step, summary=summary).SerializeToString())
    run_import("runs")
    for name in ("simple", "tensors"):
        run = reader.run(name)
        assert str(run.history().values.tolist()) == str(
            [[0.0, T0 + 0.25, 0.5], [1.0, T0 + 1.25, math.nan], [2.0, T0 + 2.25, -math.inf]]
        )
        assert (run.state, run.step, run.created[:19]) == ("finished", 2, "2020-09-13T12:26:40")


@pytest.mark.parametrize("library", ["tensorboardX", pytest.param("torch.utils.tensorboard", marks=pytest.mark.slow)])
def test_a_writers_own_sub_folders_belong_to_its_run(run_import, reader, tmp_path, library):
    with __import__(library, fromlist=["SummaryWriter"]).SummaryWriter(str(tmp_path / "exp")) as writer:
        for step in range(5):
            writer.add_scalar("loss", 8 - step, step)
            writer.add_scalars("acc/top", {"one": step, "five": 2 * step}, step)
        writer.add_hparams({"lr": 0.5, "layers": 4, "opt": "adam"}, {"hparam/acc": 0.75})
    write(tmp_path / "exp/other", range(3))
    run_import("exp")
    run = reader.run("exp")
    assert run.summary == {"loss": 4, "acc/top/one": 4, "acc/top/five": 8, "hparam/acc": 0.75}
    assert (run.config, run.attempts) == ({"lr": 0.5, "layers": 4, "opt": "adam"}, 1)
    assert len(run.history(["loss", "acc/top/one"]).dropna()) == 5
    assert {run.name for run in reader.runs()} == {"other", "exp"}


@pytest.mark.twice
def test_train_and_validation_folders_are_one_run_and_lightnings_versions_are_not(run_import, reader, tmp_path):
    write(tmp_path / "all/keras/train", range(4))
    write(tmp_path / "all/keras/validation", [1, 3], at=1)
    for version in (0, 1):
        write(tmp_path / f"all/vit/lightning_logs/version_{version}", range(3), at=version)
    (tmp_path / "all/vit/lightning_logs/version_0/hparams.yaml").write_text("lr: 0.1\nsize: !!python/tuple [2, 3]\n")
    run_import("all")
    assert sorted(reader.run("keras").summary) == ["train/loss", "train/lr", "validation/loss", "validation/lr"]
    assert reader.run("vit/lightning_logs/version_0").config == {"lr": 0.1, "size": [2, 3]}
    assert "nothing new for vit/lightning_logs/version_1" in run_import("all/vit/lightning_logs/version_1")
    assert len(reader.runs()) == 3


@pytest.mark.parametrize(
    ("purge_step", "first", "kept"),
    [(None, 6, range(6)), (6, 6, range(6)), (4, 6, range(4)), (None, 9, range(9)), (None, 10, range(10))],
)
def test_a_restart_is_an_attempt_that_replaces_the_steps_that_it_does_again(
    run_import, reader, tmp_path, purge_step, first, kept
):
    write(tmp_path / "job", range(10), lambda step: 1)
    write(tmp_path / "job", range(first, 15), lambda step: 2, at=100, purge_step=purge_step)
    run_import("job")
    run = reader.run("job")
    assert curve(run, "loss") == [(step, 1) for step in kept] + [(step, 2) for step in range(first, 15)]
    attempts = [(one["began"], one["status"], one["ended"][11:19]) for one in run.attempt_history]
    assert attempts[0] == ("first", "stopped", "12:26:49") and attempts[1][:2] == ("restart", "finished")
    assert "nothing new" in run_import("job")


def test_a_later_eval_and_another_ranks_file_are_no_restart(run_import, reader, tmp_path):
    write(tmp_path / "job", range(10), lambda step: 1)
    write(tmp_path / "job", range(10), lambda step: 2, at=1)
    write(tmp_path / "job", [2, 4], at=500, name="eval/acc")
    run_import("job")
    history = (run := reader.run("job")).history(["loss"])
    assert run.attempts == 1 and len(curve(run, "eval/acc")) == 2
    assert history.groupby("rank")["loss"].sum().to_dict() == {0: 10, 1: 20}


def test_a_writer_for_each_epoch_is_no_restart(run_import, reader, tmp_path):
    for epoch in range(3):
        file = write(tmp_path / "job", range(5 * epoch, 5 * epoch + 5), at=10 * epoch)
        file.rename(file.with_name(f"events.out.tfevents.{T0 + epoch}.node7.4242.{epoch}"))
    run_import("job")
    assert (reader.run("job").attempts, len(curve(reader.run("job"), "loss"))) == (1, 15)


def test_a_cut_file_then_its_rest_then_a_restart_each_add_only_what_is_new(run_import, reader, tmp_path):
    whole = (file := write(tmp_path / "job", range(10))).read_bytes()
    file.write_bytes(whole[:-3])
    said = run_import("job")
    assert "cut short" in said and "added 19 values" in said and reader.run("job").state == "stopped"
    file.write_bytes(whole)
    assert "added 1 value " in run_import("job") and reader.run("job").state == "finished"
    shutil.move(tmp_path / "job", tmp_path / "moved")
    write(tmp_path / "moved", range(8, 12), at=100)
    assert "added 8 values to job" in run_import("moved")
    [run] = reader.runs()
    assert run.history()["step"].tolist() == list(range(12)) and run.attempts == 2


def test_damaged_and_foreign_files_are_named_and_the_rest_is_imported(run_import, reader, tmp_path):
    write(tmp_path / "runs/good", range(10))
    data = (damaged := write(tmp_path / "runs/damaged", range(10))).read_bytes()
    damaged.write_bytes(data[:500] + b"XXXX" + data[504:])
    (tmp_path / "runs/good/events.out.tfevents.0.foreign").write_text("This is no event file at all.")
    said = run_import("runs", "missing", fails=True)
    assert f"{damaged.name}: is damaged at byte" in said and "missing: does not exist" in said
    assert "events.out.tfevents.0.foreign: is no TensorBoard event file" in said
    assert len(curve(reader.run("good"), "loss")) == 10 and 0 < len(curve(reader.run("damaged"), "loss")) < 10
    assert run_import("runs", fails=True).count("nothing new") == 2


def test_a_missing_reader_is_named_and_tables_are_still_imported(run_import, reader, tmp_path, monkeypatch):
    write(tmp_path / "runs/events", range(3))
    (tmp_path / "runs/run-1.wandb").write_bytes(b"")
    (tmp_path / "runs/metrics.csv").write_text("step,loss\n1,2\n")
    for name in ("tensorboard", "wandb"):
        monkeypatch.setitem(sys.modules, name, None)
    said = run_import("runs", fails=True)
    assert "pip install -U tensorboard" in said and "pip install -U wandb" in said and len(reader.runs()) == 1


def test_replay_reads_the_same_folders(tmp_path):
    write(tmp_path / "runs/bad", range(40), lambda step: 2 - step / 100 if step < 30 else math.nan)
    write(tmp_path / "runs/good", range(40), lambda step: 2 - step / 100)
    (tmp_path / "runs/table").mkdir()
    (tmp_path / "runs/table/metrics.csv").write_text("step,loss\n1,2\n2,nan\n")
    (tmp_path / "runs/table/events.out.tfevents.1").write_text("This is no event file at all.")
    out, errors = StringIO(), StringIO()
    with pytest.raises(CommandError, match="could not be read"):
        call_command("replay", "--json", str(tmp_path / "runs"), stdout=out, stderr=errors)
    found = [
        (one["file"], one["rule"], one["step"], one["time"]) for one in map(json.loads, out.getvalue().splitlines())
    ]
    assert found == [
        (f"{tmp_path}/runs/bad", "nan", 30, T0 + 30),
        (f"{tmp_path}/runs/table/metrics.csv", "nan", 2, None),
    ]
    assert "runs/table/events.out.tfevents.1: is no TensorBoard event file" in errors.getvalue()
