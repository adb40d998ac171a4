"""Tell a Trainbeat server how a training job is doing, without slowing or breaking the job."""

from trainbeat._current import init, send_heartbeat
from trainbeat._run import Run
from trainbeat._version import __version__

__all__ = ["Run", "__version__", "init", "send_heartbeat"]
