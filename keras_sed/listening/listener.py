"""Streaming detection on an `AudioSource`, with UTC timestamps and gap reports."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime

from keras_sed.audio.io import resample_blocks
from keras_sed.events import Event
from keras_sed.inference.decoding import Onset
from keras_sed.inference.detector import Detector
from keras_sed.listening.clip_store import ClipStore
from keras_sed.listening.health import HealthMonitor
from keras_sed.listening.messages import Gap, Message, Notice
from keras_sed.listening.sources import AudioSource, Block, Discontinuity, StreamItem
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

CLOCK_TOLERANCE_SECONDS = 0.5
DRIFT_CHECK_INTERVAL_SECONDS = 30.0


def listen(
    detector: Detector,
    feed: AudioSource,
    report: Callable[[Message], None],
    *,
    clips: ClipStore | None = None,
    heartbeat_seconds: float = 60.0,
    report_starts: bool = False,
) -> None:
    """Run streaming detection until `feed` ends or its `stop` method is called.

    A gap or the end of the stream closes the open events, as the end of a file does.

    Args:
        detector: A `Detector` from `keras_sed.load`. Its `channel` selects the input's channel.
        feed: A `Microphone`, a `NetworkStream` or a `Pipe`.
        report: Called with each `Notice`, `Gap` and `Heartbeat`.
        clips: A `ClipStore` that saves each event's audio. By default, none is saved.
        heartbeat_seconds: The interval between heartbeats, in seconds.
        report_starts: Also report the start of each event, as a causal model always does.

    Raises:
        InputError: If the input cannot be opened, or has invalid samples.

    Example:
        ```python
        detector = keras_sed.load("edge")
        listen(detector, Microphone(), lambda message: print(to_json(message)))
        ```
    """
    features = detector.description.front_end
    feed.select_channel(detector.channel, allow_mono=detector.channel == detector.training_channel)
    with closing(feed.read_items()) as items:
        reader = _SegmentReader(feed, items, report, HealthMonitor(feed, report, heartbeat_seconds))
        while first_block := reader.wait_for_segment():
            input_rate = first_block.sample_rate
            if input_rate < features.sample_rate and not first_block.start:
                logger.warning(
                    "The input's sample rate, %d Hz, is below the model's %d Hz, so "
                    "high-frequency events may be missed",
                    input_rate,
                    features.sample_rate,
                )
            blocks = resample_blocks(
                reader.read_segment(first_block), input_rate, features.sample_rate
            )
            if clips:
                blocks = clips.buffer_blocks(blocks, features)
            for detection in detector.follow(blocks):
                if isinstance(detection, Event) or features.causal or report_starts:
                    report(_create_notice(detection, first_block.start, reader.clock, clips))
    if feed.dropped_seconds:
        logger.warning("In all, %.1f s of audio were dropped", feed.dropped_seconds)
    if reader.error:
        raise reader.error


class StreamClock:
    """Converts stream seconds to UTC, from an anchor that moves when the clocks disagree.

    The anchor is on the monotonic clock, because a Pi boots without the time and sets it later.
    """

    def __init__(self) -> None:
        self._anchor = math.nan
        self._epoch = time.time() - time.monotonic()
        self._min_lag, self._last_check_seconds = math.inf, 0.0

    def set_anchor(self, block: Block) -> None:
        """Take the last sample of `block` to have been captured at its arrival time."""
        self._anchor = block.arrival_time - block.end
        self._min_lag, self._last_check_seconds = math.inf, block.end

    def correct_drift(self, block: Block) -> None:
        """Compensate for a sound card that drifts, or a source that silently loses audio.

        Blocks are often late and never early, so the minimum lag of many is the clock's error.
        """
        self._min_lag = min(self._min_lag, block.arrival_time - block.end - self._anchor)
        if block.end - self._last_check_seconds < DRIFT_CHECK_INTERVAL_SECONDS:
            return
        lag = self._min_lag
        if abs(lag) > CLOCK_TOLERANCE_SECONDS:
            direction = "behind" if lag > 0 else "ahead of"
            logger.warning(
                "The audio is %.1f s %s the clock. Correcting the timestamps", abs(lag), direction
            )
            self._anchor += lag
        self._min_lag, self._last_check_seconds = math.inf, block.end

    def to_utc(self, stream_seconds: float) -> datetime:
        clock_step = time.time() - time.monotonic() - self._epoch
        if abs(clock_step) > CLOCK_TOLERANCE_SECONDS:
            logger.warning(
                "The system clock changed by %.1f s. Timestamps now use the new time", clock_step
            )
            self._epoch += clock_step
        return datetime.fromtimestamp(self._epoch + self._anchor + stream_seconds, UTC)


def _create_notice(
    detection: Onset | Event, segment_start: float, clock: StreamClock, clips: ClipStore | None
) -> Notice:
    """Convert `detection`, whose times are relative to `segment_start`, to stream and UTC times."""
    onset, score = round(segment_start + detection.onset, 6), round(detection.score or 0, 4)
    onset_utc = clock.to_utc(onset)
    if isinstance(detection, Onset):
        return Notice(detection.label, score, onset, None, onset_utc, None)
    offset = round(segment_start + detection.offset, 6)
    clip_path = clips.save_clip(detection, onset_utc) if clips else None
    return Notice(detection.label, score, onset, offset, onset_utc, clock.to_utc(offset), clip_path)


class _SegmentReader:
    """Splits a source's items into contiguous segments, and reports the gaps between them."""

    def __init__(
        self,
        source: AudioSource,
        items: Iterator[StreamItem],
        report: Callable[[Gap], None],
        health: HealthMonitor,
    ) -> None:
        self.clock = StreamClock()
        self.error: Exception | None = None
        self._source, self._items, self._report, self._health = source, items, report, health
        self._last_block: Block | None = None
        self._pending_item: StreamItem | None = None

    def wait_for_segment(self) -> Block | None:
        """Return the first block of the next segment, or `None` at the end of the stream."""
        item = self._pending_item or self._read_item()
        self._pending_item = None
        last_block, cause = self._last_block, ""
        while isinstance(item, Discontinuity):
            if not cause:
                cause = item.cause
                last_seconds = last_block.end if last_block else 0
                logger.warning("No audio from %.1f s on: %s", last_seconds, cause)
            if item.is_outage:
                self._health.report_outage()
            item = self._read_item()
        if item and (cause or not last_block):
            self.clock.set_anchor(item)
        if item and cause and last_block:
            idle_seconds = item.arrival_time - (item.end - item.start) - last_block.arrival_time
            gap_seconds = round(max(item.start - last_block.end, idle_seconds), 3)
            logger.warning("Audio resumed after a gap of %.1f s", gap_seconds)
            self._report(Gap(self.clock.to_utc(item.start), gap_seconds, cause))
        return item

    def read_segment(self, first_block: Block) -> Iterator[FloatArray]:
        """Yield samples until a discontinuity, a change of sample rate or the end of the stream."""
        item: StreamItem | None = first_block
        while isinstance(item, Block) and item.sample_rate == first_block.sample_rate:
            self._last_block = item
            if not self._source.is_recorded:
                self.clock.correct_drift(item)
            self._health.update_levels(item.samples)
            yield item.samples
            item = self._read_item()
        self._pending_item = item

    def _read_item(self) -> StreamItem | None:
        """Return the next item. Defer an exception to `error`, so that open events close first."""
        try:
            return next(self._items, None)
        except Exception as error:
            self.error = error
            return None
