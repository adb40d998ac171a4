import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Attempt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("number", models.IntegerField()),
                ("world_size", models.IntegerField(default=1)),
                ("started", models.FloatField()),
                ("first_time", models.FloatField()),
                ("ended", models.FloatField(null=True)),
                ("status", models.CharField(blank=True, max_length=16)),
                ("step", models.BigIntegerField(null=True)),
                ("first_step", models.BigIntegerField(null=True)),
                ("last_seen", models.FloatField(null=True)),
                ("last_progress", models.FloatField(null=True)),
                ("rules", models.JSONField(default=dict)),
                ("stop_requested", models.FloatField(null=True)),
                ("stop_reason", models.TextField(blank=True)),
            ],
        ),
        migrations.CreateModel(
            name="Cluster",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=256, unique=True)),
            ],
        ),
        migrations.CreateModel(
            name="LoginTry",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("account", models.CharField(max_length=64)),
                ("address", models.CharField(max_length=64)),
                ("at", models.FloatField(db_index=True)),
            ],
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=256)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("expected", "Expected"),
                            ("running", "Running"),
                            ("stalled", "Stalled"),
                            ("lost", "Lost"),
                            ("finished", "Finished"),
                            ("failed", "Failed"),
                            ("stopped", "Stopped"),
                            ("terminated", "Terminated"),
                        ],
                        default="running",
                        max_length=16,
                    ),
                ),
                ("created", models.FloatField()),
                ("attempt_count", models.IntegerField(default=0)),
                ("expected_by", models.FloatField(null=True)),
                ("experiment", models.CharField(blank=True, db_index=True, max_length=256)),
                ("owner", models.CharField(blank=True, max_length=256)),
                ("job_id", models.CharField(blank=True, max_length=256)),
                ("world_size", models.IntegerField(default=1)),
                ("labels", models.JSONField(default=dict)),
                ("commit", models.CharField(blank=True, max_length=256)),
                ("config_hash", models.CharField(blank=True, max_length=256)),
                ("config", models.JSONField(default=dict)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "cluster",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="runs",
                        to="heartbeat.cluster",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Tally",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rows", models.BigIntegerField(default=0)),
                ("points", models.BigIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Vital",
            fields=[
                ("name", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("at", models.FloatField()),
                ("since", models.FloatField()),
            ],
        ),
        migrations.CreateModel(
            name="MlperfLog",
            fields=[
                (
                    "attempt",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="mlperf",
                        serialize=False,
                        to="heartbeat.attempt",
                    ),
                ),
                ("opening", models.BigIntegerField(null=True)),
                ("lines", models.IntegerField(default=0)),
                ("record", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="TimeLedger",
            fields=[
                (
                    "attempt",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="heartbeat.attempt",
                    ),
                ),
                ("last", models.FloatField()),
                ("state", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="TimeMarks",
            fields=[
                (
                    "attempt",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="heartbeat.attempt",
                    ),
                ),
                ("data", models.BinaryField()),
            ],
        ),
        migrations.CreateModel(
            name="MlperfBlock",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rank", models.IntegerField()),
                ("data", models.BinaryField()),
                (
                    "attempt",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="heartbeat.attempt"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Profile",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "role",
                    models.CharField(
                        choices=[("viewer", "Viewer"), ("operator", "Operator"), ("admin", "Admin")],
                        default="viewer",
                        max_length=8,
                    ),
                ),
                ("feishu_id", models.CharField(blank=True, max_length=64)),
                (
                    "user",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE, related_name="profile", to=settings.AUTH_USER_MODEL
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.UUIDField(unique=True)),
                ("created", models.FloatField(db_index=True)),
                (
                    "attempt",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="heartbeat.attempt"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="RankSummary",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rank", models.IntegerField()),
                ("host", models.CharField(blank=True, max_length=256)),
                ("stages", models.JSONField(default=dict)),
                (
                    "attempt",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Metric",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("msg_type", models.CharField(max_length=16)),
                ("name", models.CharField(max_length=256)),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="metrics",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Inbox",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rank", models.IntegerField()),
                ("host", models.CharField(max_length=256)),
                ("received", models.FloatField()),
                ("backfill", models.BooleanField()),
                ("wrapper", models.BooleanField()),
                ("points", models.IntegerField()),
                ("kinds", models.SmallIntegerField()),
                ("evaluated", models.BooleanField(default=False)),
                ("payload", models.BinaryField()),
                (
                    "attempt",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="DeviceSummary",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("host", models.CharField(blank=True, max_length=256)),
                ("device", models.CharField(max_length=256)),
                ("seen", models.FloatField()),
                ("cpu_percent", models.FloatField(null=True)),
                ("cpu_vm_percent", models.FloatField(null=True)),
                ("gpu_percent", models.FloatField(null=True)),
                ("gpu_memory_used_bytes", models.FloatField(null=True)),
                ("gpu_memory_total_bytes", models.FloatField(null=True)),
                ("gpu_power_watts", models.FloatField(null=True)),
                ("gpu_temperature_celsius", models.FloatField(null=True)),
                (
                    "attempt",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="devices",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.AddField(
            model_name="attempt",
            name="run",
            field=models.ForeignKey(
                db_index=False, on_delete=django.db.models.deletion.CASCADE, related_name="attempts", to="heartbeat.run"
            ),
        ),
        migrations.CreateModel(
            name="Sender",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("process", models.CharField(blank=True, max_length=256)),
                ("rank", models.IntegerField(default=0)),
                ("host", models.CharField(blank=True, max_length=256)),
                ("wrapper", models.BooleanField(default=False)),
                ("step", models.BigIntegerField(null=True)),
                ("last_seen", models.FloatField(null=True)),
                ("last_ping", models.FloatField(null=True)),
                ("phase", models.CharField(blank=True, max_length=256)),
                ("phase_limit", models.FloatField(null=True)),
                ("stack", models.TextField(blank=True)),
                ("dropped", models.BigIntegerField(default=0)),
                ("status", models.CharField(blank=True, max_length=16)),
                ("message", models.TextField(blank=True)),
                ("end_time", models.FloatField(null=True)),
                ("seqs", models.JSONField(default=list)),
                ("recent", models.JSONField(default=list)),
                ("metrics_step", models.BigIntegerField(null=True)),
                ("metrics_time", models.FloatField(null=True)),
                ("usual_gap", models.FloatField(default=0)),
                (
                    "attempt",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="senders",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="senders",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Token",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=256)),
                ("digest", models.CharField(max_length=64, unique=True)),
                ("hint", models.CharField(blank=True, max_length=8)),
                (
                    "scope",
                    models.CharField(
                        choices=[("ingest", "Ingest"), ("read", "Read"), ("admin", "Admin")], max_length=8
                    ),
                ),
                ("created", models.FloatField()),
                ("revoked", models.FloatField(null=True)),
                (
                    "cluster",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="heartbeat.cluster",
                    ),
                ),
                (
                    "user",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="tokens",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Chunk",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rank", models.IntegerField()),
                ("host", models.CharField(max_length=256)),
                ("device", models.CharField(max_length=256)),
                ("count", models.IntegerField()),
                ("first_step", models.BigIntegerField()),
                ("last_step", models.BigIntegerField()),
                ("received", models.FloatField()),
                ("coarse", models.BinaryField()),
                ("fine", models.BinaryField()),
                ("data", models.BinaryField()),
                (
                    "attempt",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "metric",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="heartbeat.metric"
                    ),
                ),
            ],
            options={
                "indexes": [
                    models.Index(condition=models.Q(("count__lt", 4096)), fields=["attempt", "rank"], name="chunk_tail")
                ],
            },
        ),
        migrations.CreateModel(
            name="RunSummary",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="summary",
                        serialize=False,
                        to="heartbeat.run",
                    ),
                ),
                ("rank", models.IntegerField(null=True)),
                ("loss_name", models.CharField(blank=True, max_length=256)),
                ("last_step", models.BigIntegerField(null=True)),
                ("last_loss", models.FloatField(null=True)),
                ("best_step", models.BigIntegerField(null=True)),
                ("best_loss", models.FloatField(null=True)),
                ("sparkline", models.BinaryField(default=b"")),
                ("eval_name", models.CharField(blank=True, max_length=256)),
                ("best_eval_step", models.BigIntegerField(null=True)),
                ("best_eval", models.FloatField(null=True)),
                ("speed", models.FloatField(null=True)),
                ("speed_seconds", models.FloatField(default=0)),
                ("speed_step", models.BigIntegerField(null=True)),
                ("speed_time", models.FloatField(default=0)),
                (
                    "attempt",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
            ],
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["state"], name="run_state"),
        ),
        migrations.AddConstraint(
            model_name="run",
            constraint=models.UniqueConstraint(fields=("cluster", "name"), name="run_name_in_cluster"),
        ),
        migrations.AddConstraint(
            model_name="ranksummary",
            constraint=models.UniqueConstraint(fields=("run", "rank"), name="summary_of_rank"),
        ),
        migrations.AddConstraint(
            model_name="metric",
            constraint=models.UniqueConstraint(fields=("run", "msg_type", "name"), name="metric_name_in_run"),
        ),
        migrations.AddIndex(
            model_name="inbox",
            index=models.Index(condition=models.Q(("evaluated", False)), fields=["run", "id"], name="inbox_pending"),
        ),
        migrations.AddConstraint(
            model_name="devicesummary",
            constraint=models.UniqueConstraint(fields=("run", "host", "device"), name="summary_of_device"),
        ),
        migrations.AddConstraint(
            model_name="attempt",
            constraint=models.UniqueConstraint(fields=("run", "number"), name="attempt_number_in_run"),
        ),
        migrations.AddIndex(
            model_name="sender",
            index=models.Index(fields=["run", "process"], name="sender_process"),
        ),
        migrations.AddIndex(
            model_name="sender",
            index=models.Index(fields=["attempt", "rank"], name="sender_rank"),
        ),
    ]
