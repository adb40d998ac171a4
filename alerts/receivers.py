"""What delivery listens for."""

from alerts import incidents
from alerts.delivery import notices
from heartbeat import signals

signals.batches_taken.connect(notices.queue_notices)
signals.run_changed.connect(incidents.note_stop)
