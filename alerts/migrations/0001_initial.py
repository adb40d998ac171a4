import django.core.validators
import django.db.models.deletion
import uuid
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        ("heartbeat", "0001_initial"),
    ]

    operations = [
        migrations.CreateModel(
            name="Bot",
            fields=[
                ("digest", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("posts", models.JSONField(default=list)),
            ],
        ),
        migrations.CreateModel(
            name="Channel",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=64, unique=True)),
                (
                    "kind",
                    models.CharField(
                        choices=[("feishu", "Feishu or Lark"), ("webhook", "JSON webhook"), ("apprise", "Apprise")],
                        default="feishu",
                        max_length=16,
                    ),
                ),
                ("url", models.CharField(max_length=2000)),
                ("secret", models.CharField(blank=True, max_length=256)),
                ("keyword", models.CharField(blank=True, max_length=64)),
                ("language", models.CharField(choices=[("en", "English"), ("zh", "中文")], default="en", max_length=8)),
                ("declared", models.BooleanField(default=False)),
                ("lease", models.CharField(blank=True, editable=False, max_length=32)),
                ("leased_until", models.FloatField(default=0, editable=False)),
                ("failures", models.IntegerField(default=0, editable=False)),
                ("retry_at", models.FloatField(default=0, editable=False)),
                ("failing_since", models.FloatField(editable=False, null=True)),
                ("broken_since", models.FloatField(editable=False, null=True)),
                ("last_error", models.TextField(blank=True, editable=False)),
                ("last_sent", models.FloatField(editable=False, null=True)),
            ],
        ),
        migrations.CreateModel(
            name="Alert",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("rule", models.CharField(max_length=256)),
                ("type", models.CharField(max_length=32)),
                (
                    "severity",
                    models.CharField(
                        choices=[("critical", "Critical"), ("warning", "Warning"), ("info", "Info")], max_length=8
                    ),
                ),
                (
                    "state",
                    models.CharField(
                        choices=[("firing", "Firing"), ("resolved", "Resolved")], default="firing", max_length=8
                    ),
                ),
                ("cause", models.CharField(blank=True, max_length=32)),
                ("summary", models.TextField()),
                ("summary_zh", models.TextField(blank=True)),
                ("detail", models.TextField(blank=True)),
                ("step", models.BigIntegerField(null=True)),
                ("hosts", models.JSONField(default=list)),
                ("since", models.FloatField()),
                ("opened", models.FloatField()),
                ("resolved", models.FloatField(null=True)),
                ("resolution", models.CharField(blank=True, max_length=16)),
                ("acknowledged_at", models.FloatField(null=True)),
                ("acknowledged_by", models.CharField(blank=True, max_length=300)),
                (
                    "attempt",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="alerts",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="alerts", to="heartbeat.run"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("uid", models.UUIDField(default=uuid.uuid4)),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("alert", "Alert"),
                            ("escalation", "Escalation"),
                            ("broken", "Broken"),
                            ("reminder", "Reminder"),
                            ("recovery", "Recovery"),
                            ("started", "Started"),
                            ("finished", "Finished"),
                        ],
                        max_length=16,
                    ),
                ),
                ("mention", models.JSONField(default=list)),
                ("delay", models.FloatField(default=0)),
                ("remind_after", models.FloatField(default=0)),
                (
                    "state",
                    models.CharField(
                        choices=[
                            ("pending", "Pending"),
                            ("sent", "Sent"),
                            ("failed", "Failed"),
                            ("dropped", "Dropped"),
                        ],
                        default="pending",
                        max_length=8,
                    ),
                ),
                ("reason", models.TextField(blank=True)),
                ("due", models.FloatField(null=True)),
                ("tries", models.IntegerField(default=0)),
                ("first_tried", models.FloatField(null=True)),
                ("message", models.BigIntegerField(db_index=True, null=True)),
                ("group", models.CharField(blank=True, max_length=320)),
                ("sent", models.FloatField(null=True)),
                ("told_over", models.BooleanField(default=False)),
                (
                    "about",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="+", to="alerts.channel"
                    ),
                ),
                (
                    "alert",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="alerts.alert",
                    ),
                ),
                (
                    "attempt",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to="heartbeat.attempt",
                    ),
                ),
                (
                    "channel",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="deliveries",
                        to="alerts.channel",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Destination",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "channel",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.PROTECT, related_name="+", to="alerts.channel"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("at", models.FloatField()),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("opened", "Opened"),
                            ("changed", "Changed"),
                            ("sent", "Sent"),
                            ("reminded", "Reminded"),
                            ("escalated", "Escalated"),
                            ("failed", "Failed"),
                            ("held", "Held"),
                            ("unsent", "Unsent"),
                            ("acknowledged", "Acknowledged"),
                            ("silenced", "Silenced"),
                            ("stop_requested", "Stop Requested"),
                            ("resolved", "Resolved"),
                        ],
                        max_length=16,
                    ),
                ),
                ("actor", models.CharField(blank=True, max_length=300)),
                ("text", models.TextField(blank=True)),
                (
                    "alert",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="events", to="alerts.alert"
                    ),
                ),
            ],
            options={
                "ordering": ["id"],
            },
        ),
        migrations.CreateModel(
            name="Recheck",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "run",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE, related_name="+", to="heartbeat.run"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Route",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=64, unique=True)),
                (
                    "position",
                    models.IntegerField(
                        default=1000,
                        validators=[
                            django.core.validators.MinValueValidator(0),
                            django.core.validators.MaxValueValidator(1000000),
                        ],
                    ),
                ),
                ("match", models.JSONField(blank=True, default=dict)),
                ("mention", models.JSONField(blank=True, default=list)),
                ("mention_owner", models.BooleanField(default=True)),
                ("remind_after", models.FloatField(blank=True, null=True)),
                (
                    "escalate_after",
                    models.FloatField(default=900, validators=[django.core.validators.MinValueValidator(0)]),
                ),
                ("notices", models.JSONField(blank=True, default=list)),
                ("keep_going", models.BooleanField(default=False)),
                ("declared", models.BooleanField(default=False)),
                (
                    "channels",
                    models.ManyToManyField(related_name="routes", through="alerts.Destination", to="alerts.channel"),
                ),
                (
                    "escalate_to",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="+",
                        to="alerts.channel",
                    ),
                ),
            ],
            options={
                "ordering": ["position", "id"],
            },
        ),
        migrations.AddField(
            model_name="destination",
            name="route",
            field=models.ForeignKey(on_delete=django.db.models.deletion.CASCADE, related_name="+", to="alerts.route"),
        ),
        migrations.CreateModel(
            name="Rule",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("name", models.CharField(max_length=64)),
                ("params", models.JSONField(default=dict)),
                (
                    "cluster",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="rules",
                        to="heartbeat.cluster",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        null=True, on_delete=django.db.models.deletion.CASCADE, related_name="rules", to="heartbeat.run"
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Silence",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("cluster", models.CharField(blank=True, max_length=256)),
                ("match", models.JSONField(blank=True, default=dict)),
                ("starts", models.FloatField()),
                ("ends", models.FloatField(db_index=True)),
                ("comment", models.CharField(blank=True, max_length=1000)),
                ("created_by", models.CharField(blank=True, max_length=300)),
                (
                    "run",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="silences",
                        to="heartbeat.run",
                    ),
                ),
            ],
        ),
        migrations.CreateModel(
            name="Watch",
            fields=[
                (
                    "run",
                    models.OneToOneField(
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="watch",
                        serialize=False,
                        to="heartbeat.run",
                    ),
                ),
                ("memory", models.BinaryField(default=b"")),
                ("due", models.FloatField(null=True)),
            ],
            options={
                "indexes": [models.Index(condition=models.Q(("due__isnull", False)), fields=["due"], name="watch_due")],
            },
        ),
        migrations.AddIndex(
            model_name="alert",
            index=models.Index(condition=models.Q(("state", "firing")), fields=["id"], name="alert_firing"),
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                condition=models.Q(("state", "firing")), fields=("attempt", "rule"), name="one_open_alert"
            ),
        ),
        migrations.AddConstraint(
            model_name="alert",
            constraint=models.UniqueConstraint(
                condition=models.Q(("attempt", None), ("state", "firing")),
                fields=("run", "rule"),
                name="one_open_alert_of_run",
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(
                condition=models.Q(("due__isnull", False)), fields=["channel", "due"], name="delivery_due"
            ),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(fields=["channel", "sent"], name="delivery_sent"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(condition=models.Q(("state", "failed")), fields=["state"], name="delivery_failed"),
        ),
        migrations.AddConstraint(
            model_name="delivery",
            constraint=models.UniqueConstraint(fields=("attempt", "kind", "channel"), name="one_notice"),
        ),
        migrations.AddConstraint(
            model_name="destination",
            constraint=models.UniqueConstraint(fields=("route", "channel"), name="channel_once_in_route"),
        ),
        migrations.AddConstraint(
            model_name="rule",
            constraint=models.UniqueConstraint(
                condition=models.Q(("cluster", None), ("run", None)), fields=("name",), name="rule_of_server"
            ),
        ),
        migrations.AddConstraint(
            model_name="rule",
            constraint=models.UniqueConstraint(fields=("cluster", "name"), name="rule_of_cluster"),
        ),
        migrations.AddConstraint(
            model_name="rule",
            constraint=models.UniqueConstraint(fields=("run", "name"), name="rule_of_run"),
        ),
        migrations.AddConstraint(
            model_name="rule",
            constraint=models.CheckConstraint(
                condition=models.Q(("cluster", None), ("run", None), _connector="OR"), name="rule_has_one_scope"
            ),
        ),
    ]
