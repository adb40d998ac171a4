"""One metric as a single curve, although several ranks may send it and batches may come late."""

from collections.abc import Iterator

import msgspec

from heartbeat.beats import Batch, Beat
from heartbeat.losses import NOT_A_LOSS, loss_order


class Curve(msgspec.Struct, omit_defaults=True):
    name: str = ""
    step: int = -1
    time: float = 0.0
    source: int = 0
    value: float = 0.0
    earlier: int = -1  # the highest step of the attempts before this one

    def carried_over(self) -> "Curve":
        return Curve(self.name, earlier=max(self.earlier, self.step))

    def points(self, metric: str | None, batch: Batch) -> Iterator[tuple[Beat, float]]:
        """The batch's new values of `metric`, or else of the training loss."""
        source, name = batch.source, metric or self.name
        for beat in batch.beats:
            value = beat.metrics.get(name)
            if value is None:
                # The name is settled for the attempt by its first value: HF's final `train_loss` is an average.
                if metric or self.step >= 0 or min(map(loss_order, beat.metrics), default=NOT_A_LOSS) == NOT_A_LOSS:
                    continue
                name = min(beat.metrics, key=loss_order)
                value = beat.metrics[name]
            # A step that does not rise is another rank's copy or a late batch, unless it is the same sender's next.
            if beat.step > self.step or (
                source == self.source and beat.time >= self.time and (beat.step, value) != (self.step, self.value)
            ):
                self.name, self.step, self.time, self.source, self.value = name, beat.step, beat.time, source, value
                yield beat, value
