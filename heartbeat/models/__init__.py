"""Every time in these models is Unix seconds, on the server's clock unless a comment says otherwise."""

from heartbeat.models.access import Profile, Role, Scope, Token
from heartbeat.models.annotations import Annotation
from heartbeat.models.console import BlockState, ConsoleBlock, ConsoleLog
from heartbeat.models.goodput import TimeLedger, TimeMarks
from heartbeat.models.health import ComponentHealth, WaitingPing
from heartbeat.models.imports import ImportedFile
from heartbeat.models.mlperf import MlperfBlock, MlperfLog
from heartbeat.models.runs import (
    Attempt,
    Began,
    Cluster,
    DeletedRun,
    Experiment,
    FlightSummary,
    Receipt,
    Run,
    Sender,
    Stack,
    State,
    Visitor,
)
from heartbeat.models.samples import SampleSet
from heartbeat.models.series import Chunk, Inbox, IngestCounter, Metric, MetricSource
from heartbeat.models.summary import (
    AttemptSummary,
    DeviceSummary,
    MetricSummary,
    RankSummary,
    RunSummary,
    TimelineState,
)

__all__ = [
    "Annotation",
    "Attempt",
    "AttemptSummary",
    "Began",
    "BlockState",
    "Chunk",
    "Cluster",
    "ConsoleBlock",
    "ConsoleLog",
    "DeletedRun",
    "FlightSummary",
    "DeviceSummary",
    "Experiment",
    "ImportedFile",
    "Inbox",
    "Metric",
    "MetricSource",
    "MetricSummary",
    "MlperfBlock",
    "MlperfLog",
    "Profile",
    "RankSummary",
    "Receipt",
    "Role",
    "Run",
    "RunSummary",
    "SampleSet",
    "Scope",
    "Sender",
    "Stack",
    "State",
    "TimeLedger",
    "TimeMarks",
    "TimelineState",
    "IngestCounter",
    "Token",
    "Visitor",
    "WaitingPing",
    "ComponentHealth",
]
