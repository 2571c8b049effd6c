"""Health monitoring: heartbeats with the input's level and state, and systemd notifications."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np

from keras_sed.audio.io import FULL_SCALE, MAX_CLIPPED_FRACTION
from keras_sed.listening.messages import Heartbeat, InputState
from keras_sed.listening.sources import AudioSource
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

_FIRST_HEARTBEAT_SECONDS = 5.0  # Early, to report a muted microphone at start-up.
_WATCHDOG_INTERVAL_SECONDS = 5.0
_FLAT_RANGE = 1e-5  # Less than one quantisation step of 16-bit audio.
_BUFFER_SAMPLES = 1 << 16
_WARNINGS_BY_STATE = {
    "flat": "The input is flat. Is the microphone muted?",
    "clipped": "The input is clipped. Reduce its gain",
}


class HealthMonitor:
    """Measures every block, and reports a `Heartbeat` every `interval_seconds`."""

    def __init__(
        self, source: AudioSource, report: Callable[[Heartbeat], None], interval_seconds: float
    ) -> None:
        self._source, self._report, self._interval_seconds = source, report, interval_seconds
        self._next_watchdog_time = time.monotonic()
        self._next_heartbeat_time = time.monotonic() + min(
            interval_seconds, _FIRST_HEARTBEAT_SECONDS
        )
        self._state, self._overflow_count = "ok", 0
        self._level_meter = _LevelMeter()
        self._is_ready = self._is_in_outage = False

    def update_levels(self, samples: FloatArray) -> None:
        """Measure `samples`, and send the systemd notifications and the heartbeat that are due."""
        if not len(samples):
            return
        if not self._is_ready:
            self._is_ready = True
            notify_systemd("READY=1")  # systemd takes this to mean that the service works.
        self._is_in_outage = False
        self._level_meter.add_samples(samples)
        now = time.monotonic()
        if self._state == "stalled":
            self._next_heartbeat_time = min(
                self._next_heartbeat_time, now + _FIRST_HEARTBEAT_SECONDS
            )
        if now >= self._next_watchdog_time:
            self._next_watchdog_time = now + _WATCHDOG_INTERVAL_SECONDS
            notify_systemd("WATCHDOG=1")  # Without audio, systemd restarts the service.
        if now >= self._next_heartbeat_time:
            self.emit_heartbeat()

    def report_outage(self) -> None:
        """Report a "stalled" `Heartbeat` when an outage begins, and then whenever one is due."""
        if self._source.reconnects:
            notify_systemd("WATCHDOG=1")  # A restart would only lose the gap and the MQTT queue.
        if not self._is_in_outage:
            self._is_in_outage = True
            self._level_meter, self._next_heartbeat_time = _LevelMeter(), -math.inf
        self.emit_heartbeat()

    def emit_heartbeat(self) -> None:
        """Report a `Heartbeat` if one is due."""
        if (now := time.monotonic()) < self._next_heartbeat_time:
            return
        self._next_heartbeat_time = now + self._interval_seconds
        state, level_db = self._level_meter.summarize_input()
        source = self._source
        if state != self._state and state in _WARNINGS_BY_STATE:
            logger.warning(_WARNINGS_BY_STATE[state])
        if source.overflow_count > self._overflow_count:
            logger.warning(
                "The sound card has overflowed %d times, losing audio", source.overflow_count
            )
        self._state, self._overflow_count = state, source.overflow_count
        dropped_seconds = round(source.dropped_seconds, 3)
        self._report(
            Heartbeat(datetime.now(UTC), state, level_db, dropped_seconds, source.overflow_count)
        )
        self._level_meter = _LevelMeter()


class _LevelMeter:
    """Level statistics. Small blocks are buffered and measured together, which is faster."""

    def __init__(self) -> None:
        self._buffer: list[FloatArray] = []
        self._sample_count = self._measured_count = self._clipped_count = 0
        self._energy, self._minimum, self._maximum = 0.0, math.inf, -math.inf

    def add_samples(self, samples: FloatArray) -> None:
        self._buffer.append(samples)
        self._sample_count += len(samples)
        if self._sample_count - self._measured_count >= _BUFFER_SAMPLES:
            self._measure_buffer()

    def summarize_input(self) -> tuple[InputState, float | None]:
        """Return the state of the input, and its RMS level in decibels of full scale."""
        if not self._sample_count:
            return "stalled", None
        self._measure_buffer()
        mean_power = self._energy / self._sample_count
        level_db = round(10 * math.log10(mean_power), 1) if mean_power else None
        if self._maximum - self._minimum < _FLAT_RANGE:
            return "flat", level_db
        is_clipped = self._clipped_count > MAX_CLIPPED_FRACTION * self._sample_count
        return "clipped" if is_clipped else "ok", level_db

    def _measure_buffer(self) -> None:
        if self._sample_count > self._measured_count:
            samples = np.concatenate(self._buffer)
            minimum, maximum = float(samples.min()), float(samples.max())
            self._minimum, self._maximum = min(self._minimum, minimum), max(self._maximum, maximum)
            self._energy += float(np.einsum("i,i", samples, samples))
            if max(maximum, -minimum) >= FULL_SCALE:
                self._clipped_count += int(np.count_nonzero(np.abs(samples) >= FULL_SCALE))
        self._buffer, self._measured_count = [], self._sample_count


def notify_systemd(state: str) -> None:
    """Send `state` to `NOTIFY_SOCKET` if it is set, as sd_notify does."""
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender, suppress(OSError):
            sender.setblocking(False)
            sender.sendto(state.encode(), "\0" + address[1:] if address[0] == "@" else address)
