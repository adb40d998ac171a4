from typing import Any

from django.conf import settings
from django.db import models

from heartbeat.limits import NAME_CHARACTERS
from heartbeat.values import normalize


class NameField(models.CharField):
    """A name that is stored and looked up in one Unicode form, so that `é` is one name however it is spelled."""

    def get_prep_value(self, value: Any) -> Any:
        value = super().get_prep_value(value)
        return value and normalize(value)

    def deconstruct(self) -> Any:
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.CharField", args, kwargs  # the column is no different


class State(models.TextChoices):
    EXPECTED = "expected"
    RUNNING = "running"
    STALLED = "stalled"
    LOST = "lost"
    FINISHED = "finished"
    FAILED = "failed"
    STOPPED = "stopped"
    TERMINATED = "terminated"


WATCHED_STATES = (State.EXPECTED, State.RUNNING, State.STALLED)  # those of a run that is not over


class Began(models.TextChoices):
    """How an attempt began."""

    FIRST = "first"
    RESTART = "restart"  # the attempt before it failed, was terminated or was lost
    RERUN = "rerun"  # the attempt before it finished, or was stopped
    REWIND = "rewind"  # the same processes went back in their steps, as for a fold or a rollback


class Cluster(models.Model):
    name = NameField(max_length=NAME_CHARACTERS, unique=True)

    def __str__(self) -> str:
        return self.name


class Experiment(models.Model):
    """What people have set for the runs of an experiment in one cluster. It has no row until they do."""

    # The row with no cluster holds the goal for each cluster that has no row of its own.
    cluster = models.ForeignKey(Cluster, models.CASCADE, null=True, related_name="experiments", db_index=False)
    name = NameField(max_length=NAME_CHARACTERS)
    goal = models.JSONField(default=dict)  # `metric` and `mode`
    baseline = models.ForeignKey("Run", models.SET_NULL, null=True, related_name="+")  # drawn behind its runs

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["name", "cluster"], name="experiment_name_in_cluster"),
            models.UniqueConstraint(fields=["name"], condition=models.Q(cluster=None), name="experiment_elsewhere"),
        ]

    def __str__(self) -> str:
        return self.name


class Details(models.Model):
    """What a job says about itself. An attempt has its own launch's, and a run has all of them, the newest on top."""

    experiment = NameField(max_length=NAME_CHARACTERS, blank=True)
    owner = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    job_id = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    job_name = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    world_size = models.IntegerField(default=1)
    labels = models.JSONField(default=dict)
    commit = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    config_hash = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    config = models.JSONField(default=dict)
    goal = models.JSONField(default=dict)  # `metric` and `mode`
    total_steps = models.BigIntegerField(null=True)
    checkpoint = models.JSONField(default=dict)  # the latest: its `step`, and its `time` on the sender's clock

    class Meta:
        abstract = True


class Run(Details):
    """One training run, over all of its restarts. What changes with each heartbeat is on `attempt`."""

    cluster = models.ForeignKey(Cluster, models.CASCADE, related_name="runs", db_index=False)
    name = NameField(max_length=NAME_CHARACTERS)
    state = models.CharField(max_length=16, choices=State, default=State.RUNNING)
    created = models.FloatField()
    # The attempt that the state describes; none while an expected run has not started.
    attempt = models.ForeignKey("Attempt", models.SET_NULL, null=True, related_name="+")
    attempt_count = models.IntegerField(default=0)
    expected_by = models.FloatField(null=True)
    token_id = models.BigIntegerField(null=True)  # the first that sent to it; the worker lets tokens take turns

    # The name that its job sends, if another job was using that name and so this run was given another.
    sent_name = NameField(max_length=NAME_CHARACTERS, blank=True)
    # It was given that other name because a personal token was refused the first. No other token's launch goes here.
    is_personal = models.BooleanField(default=False)
    # The run of an earlier scheduler job, which this one's job has resumed from.
    continues = models.ForeignKey("self", models.SET_NULL, null=True, related_name="continued_by")

    experiment = NameField(max_length=NAME_CHARACTERS, blank=True, db_index=True)
    chosen_goal = models.JSONField(default=dict)  # a person's, which goes before the job's `goal`

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="run_name_in_cluster")]
        indexes = [
            models.Index(fields=["state"], name="run_state"),
            models.Index(fields=["cluster", "sent_name"], name="run_sent_name"),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def url(self) -> str:
        return f"{settings.PUBLIC_URL}/runs/{self.pk}"


class Attempt(Details):
    """One launch of a run, from its first heartbeat until every rank has ended or is lost, or until it rewinds."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="attempts", db_index=False)
    number = models.IntegerField()  # from 1
    began = models.CharField(max_length=16, choices=Began, default=Began.FIRST)
    launch = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # its ranks' key, if they send one
    pod_uid = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # of the first of its pods to be heard
    started = models.FloatField()
    first_time = models.FloatField()  # the time of its first heartbeat, on the sender's clock
    ended = models.FloatField(null=True)
    status = models.CharField(max_length=16, blank=True)  # "" while open, else an end status or "lost"

    step = models.BigIntegerField(null=True)  # the highest that any rank has sent
    first_step = models.BigIntegerField(null=True)  # the step of its first train_metrics
    train_metric = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # one that its training loop logs
    # Both stay empty for an attempt that is known from backfill alone.
    last_seen = models.FloatField(null=True)
    last_progress = models.FloatField(null=True)

    # What it has logged so far, while it may still turn out to be an evaluator: a heartbeat.ingest.roles.Evidence.
    evidence = models.JSONField(default=dict)
    # The attempt before it was still being heard, and may be again. Until this time the worker waits to see.
    provisional_until = models.FloatField(null=True)
    # The run's `expected_by` when it began. The run gets that back if the attempt is withdrawn.
    expected_by = models.FloatField(null=True)

    rules = models.JSONField(default=dict)  # overrides that the job sent
    stop_requested = models.FloatField(null=True)
    stop_reason = models.TextField(blank=True)
    stop_reason_zh = models.TextField(blank=True)
    stop_withdrawn = models.FloatField(null=True)  # the alerts that were open by then do not ask again

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "number"], name="attempt_number_in_run")]

    @property
    def is_open(self) -> bool:
        return not self.status

    @property
    def is_history(self) -> bool:
        return self.last_seen is None

    @property
    def is_stopping(self) -> bool:
        return self.stop_requested is not None and self.status in ("", State.LOST)


class Sender(models.Model):
    """A process that posts heartbeats: a rank, or a wrapper around the job."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="senders", db_index=False)
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="senders", db_index=False)
    process = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    rank = models.IntegerField(default=0)
    host = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # the machine: its `node`, or else its `host`
    pod = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # its `host`, where that differs from its `node`
    # Whether another pod on its node reported devices first. Empty until it reports some from a pod.
    shares_node = models.BooleanField(null=True)
    launch = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    wrapper = models.BooleanField(default=False)
    wrapped_by = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # the `process` of its wrapper

    step = models.BigIntegerField(null=True)  # the latest that it has sent
    last_seen = models.FloatField(null=True)
    last_ping = models.FloatField(null=True)
    stack_digest = models.BigIntegerField(null=True)  # names a Stack, while it is late
    stack_taken = models.FloatField(null=True)
    usage = models.JSONField(default=dict)  # the CPU time and I/O that came with the stack
    flight_digest = models.BigIntegerField(null=True)  # names a FlightSummary, while it is late or once it has failed
    still_since = models.FloatField(null=True)  # since then its stack is the same, and its process has done no work
    no_monitor = models.CharField(max_length=NAME_CHARACTERS, blank=True)  # why it sends for itself
    dropped = models.BigIntegerField(default=0)

    status = models.CharField(max_length=16, blank=True)  # "" while open, else an end status or "lost"
    message = models.TextField(blank=True)
    end_time = models.FloatField(null=True)  # on the sender's clock
    sigterm_at = models.FloatField(null=True)  # when it last said `terminated`; it may have worked on since

    # What ingest needs to recognise repeats, progress and restarts.
    seqs = models.JSONField(default=list)  # the `seq` numbers that are stored, as inclusive ranges
    recent = models.JSONField(default=list)  # checksums of its latest heartbeats, to tell new from repeated
    metrics_step = models.BigIntegerField(null=True)  # the step of its latest train_metrics
    metrics_time = models.FloatField(null=True)  # the time of that, on the sender's clock
    usual_gap = models.FloatField(default=0)  # the recent seconds between its steps
    rewind_state = models.BinaryField(default=b"")  # for heartbeat.timeline.rewinds

    class Meta:
        indexes = [
            models.Index(fields=["run", "process"], name="sender_process"),
            models.Index(fields=["attempt", "rank"], name="sender_rank"),
            models.Index(fields=["host", "run"], name="sender_host"),
            models.Index(fields=["wrapped_by", "run"], name="sender_wrapped_by"),
        ]


class Stack(models.Model):
    """A stack that some of an attempt's senders are in. When one rank hangs, thousands wait in the same place."""

    # No database constraint: its check would lock the attempt's row.
    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+", db_constraint=False, db_index=False)
    digest = models.BigIntegerField()
    text = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["attempt", "digest"], name="stack_in_attempt")]


class FlightSummary(models.Model):
    """What the flight recorders of some of an attempt's senders hold. It is stored as a Stack is."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+", db_constraint=False, db_index=False)
    digest = models.BigIntegerField()
    data = models.BinaryField()  # a heartbeat.flight.Summary

    class Meta:
        constraints = [models.UniqueConstraint(fields=["attempt", "digest"], name="flight_summary_in_attempt")]


class Visitor(models.Model):
    """A process that sends to a run without belonging to an attempt: an evaluator, or a job that is not yet known."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="visitors", db_index=False)
    launch = models.CharField(max_length=NAME_CHARACTERS, blank=True)
    process = models.CharField(max_length=NAME_CHARACTERS)
    rank = models.IntegerField()
    wrapper = models.BooleanField()
    wrapped_by = models.CharField(max_length=NAME_CHARACTERS, blank=True)

    first_seen = models.FloatField()
    step = models.BigIntegerField(null=True)  # the latest that it has sent
    seqs = models.JSONField(default=list)
    evidence = models.JSONField(default=dict)  # a heartbeat.ingest.roles.Evidence
    # What it has said about itself, and its rule overrides. They take effect only if it is given an attempt.
    details = models.JSONField(default=dict)
    rules = models.JSONField(default=dict)

    class Meta:
        indexes = [
            models.Index(fields=["run", "process"], name="visitor_process"),
            models.Index(fields=["run", "launch", "rank"], name="visitor_launch"),
        ]


class DeletedRun(models.Model):
    """What a live job had said of its run when that was deleted. It goes when the job is heard again, or in a day."""

    cluster = models.ForeignKey(Cluster, models.CASCADE, related_name="+", db_index=False)
    name = NameField(max_length=NAME_CHARACTERS)
    deleted = models.FloatField()
    processes = models.JSONField()  # the `process` of each sender; "" for those that named none
    step = models.BigIntegerField()
    run = models.JSONField()  # values by field name
    attempt = models.JSONField()
    rules = models.JSONField(default=dict)  # those that people had set for the run

    class Meta:
        constraints = [models.UniqueConstraint(fields=["cluster", "name"], name="deleted_run_name_in_cluster")]


class Receipt(models.Model):
    """A `batch_id` that has been stored."""

    attempt = models.ForeignKey(Attempt, models.CASCADE, related_name="+")
    key = models.UUIDField(unique=True)  # a digest of the run's id and the batch's
    created = models.FloatField(db_index=True)
