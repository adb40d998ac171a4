"""Small logs for the tests."""

import json

T0 = 1_700_000_000_000


def line(key, at=0, value=None, prefix="", **metadata):
    """`at` is seconds into the log, or None for an event without a time."""
    time = {} if at is None else {"time_ms": T0 + round(at * 1000)}
    fields = {"namespace": "", **time, "event_type": "POINT_IN_TIME", "key": key, "value": value}
    return f"{prefix}:::MLLOG " + json.dumps(fields | {"metadata": {"file": "train.py", "lineno": 1, **metadata}})


def launch(at=0, benchmark="llama31_8b", evals=(4.0, 3.2), status="success", pace=100, prefix=""):
    """Ten seconds of start-up, then blocks of `pace` seconds, each with ten more of eval."""
    events = [
        ("submission_benchmark", 0, benchmark, {}),
        ("init_start", 0, None, {}),
        ("global_batch_size", 1, 32, {}),
        ("init_stop", 10, None, {}),
        ("run_start", 10, None, {}),
    ]
    time = 10
    for count, value in enumerate(evals, 1):
        done = {"samples_count": count * 1000}
        events += [
            ("block_start", time, None, {"samples_count": (count - 1) * 1000}),
            ("train_loss", time + pace, 5 - count / 10, done),
            ("block_stop", time + pace, None, done),
            ("eval_start", time + pace, None, done),
            ("eval_accuracy", time + pace + 10, value, done),
            ("eval_stop", time + pace + 10, None, done),
        ]
        time += pace + 10
    if status:
        events.append(("run_stop", time, None, {"status": status}))
    return [line(key, at + time, value, prefix, **metadata) for key, time, value, metadata in events]


def heartbeats(lines):
    return [{"msg_type": "mlperf", "line": text} for text in lines]
