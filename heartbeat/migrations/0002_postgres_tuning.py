from typing import Any

from django.db import migrations

STATEMENTS = [
    # Compressed already.
    "ALTER TABLE heartbeat_inbox ALTER payload SET STORAGE EXTERNAL",
    "ALTER TABLE heartbeat_chunk ALTER data SET STORAGE EXTERNAL",
    # Unfilled chunks are written again and again, and by default a fifth of the table may be dead before a vacuum.
    "ALTER TABLE heartbeat_chunk SET (autovacuum_vacuum_scale_factor = 0.02)",
    "ALTER TABLE heartbeat_chunk SET (toast.autovacuum_vacuum_scale_factor = 0.02)",
    # Every request updates these rows. Room on their pages lets it do so without touching an index.
    "ALTER TABLE heartbeat_sender SET (fillfactor = 70)",
    "ALTER TABLE heartbeat_attempt SET (fillfactor = 70)",
]


def tune(apps: Any, editor: Any) -> None:
    if editor.connection.vendor == "postgresql":
        for statement in STATEMENTS:
            editor.execute(statement)


class Migration(migrations.Migration):
    dependencies = [("heartbeat", "0001_initial")]
    operations = [migrations.RunPython(tune, migrations.RunPython.noop)]
