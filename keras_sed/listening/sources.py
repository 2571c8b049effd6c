"""Sources of live audio: a bounded queue between threads, a microphone and a pipe."""

import logging
import math
import re
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from types import ModuleType
from typing import Any, BinaryIO, NamedTuple, TypeAlias

from keras_sed.audio.io import Downmixer, read_stream_blocks
from keras_sed.audio.pcm import Encoding, PcmFormat
from keras_sed.errors import InputError, MissingExtraError, explain_missing_extra, format_list
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

MAX_BACKLOG_SECONDS = 30.0
STALL_SECONDS = 5.0
# Audio counts as recorded while it gains this lead on the clock within each window.
_RECORDED_LEAD_SECONDS, _PACE_WINDOW_SECONDS = 10.0, 30.0
_DRAIN_TIMEOUT_SECONDS = 5.0
_MICROPHONE_BLOCK_SECONDS = 0.04


class Block(NamedTuple):
    """Mono samples from `start` seconds of the stream. `arrival_time` is on the monotonic clock."""

    samples: FloatArray
    sample_rate: int
    start: float
    arrival_time: float

    @property
    def end(self) -> float:
        return self.start + len(self.samples) / self.sample_rate


class Discontinuity(NamedTuple):
    """Marks that audio is missing between the blocks before and after it.

    `is_outage` is false if the input still works, and its audio was dropped.
    """

    cause: str
    is_outage: bool = True


StreamItem: TypeAlias = Block | Discontinuity


class AudioSource:
    """A bounded queue. A subclass's `open` starts a thread that calls `put_samples`.

    When inference falls behind, live audio is dropped and counted in `dropped_seconds`. Audio that
    arrives faster than real time sets `is_recorded`, and blocks its producer instead.
    """

    reconnects = False  # Whether the source recovers from any outage without a process restart.

    def __init__(self, stall_seconds: float = STALL_SECONDS) -> None:
        self.is_recorded = self.is_stopped = False
        self.dropped_seconds, self.overflow_count = 0.0, 0
        self._channel, self._allow_mono = 0, False
        self._stall_seconds = stall_seconds
        self._queue: SimpleQueue[StreamItem | Exception | None] = SimpleQueue()
        # Each of these totals has one writer thread, so they need no lock.
        self._received_seconds = self._queued_seconds = self._consumed_seconds = 0.0
        self._pace_origin: tuple[float, float] | None = None  # Stream time, monotonic time.
        self._drain_deadline = math.inf
        self._is_dropping = False

    def select_channel(self, channel: int, *, allow_mono: bool) -> None:
        """Before `open`, select `channel`, from 1, or with 0 the mix of all channels.

        With `allow_mono`, a mono input is accepted whatever `channel` is.
        """
        self._channel, self._allow_mono = channel, allow_mono

    def open(self) -> None:
        """Start receiving audio."""

    def reopen(self) -> None:
        """Try to recover an input that has stalled."""

    def close(self) -> None:
        """Stop receiving audio."""

    def stop(self) -> None:
        """End the stream, draining the queue for a few seconds. Thread-safe and signal-safe."""
        self._drain_deadline = time.monotonic() + _DRAIN_TIMEOUT_SECONDS
        self.end_stream()

    def end_stream(self, error: Exception | None = None) -> None:
        """End the input. `read_items` raises `error` after the audio that precedes it."""
        self.is_stopped = True
        self._queue.put(error)

    def put_discontinuity(self, cause: str) -> None:
        """Mark an outage after the samples that have been enqueued."""
        self._pace_origin = None
        self._queue.put(Discontinuity(cause))

    def put_samples(
        self, samples: FloatArray, sample_rate: int, arrival_time: float | None = None
    ) -> None:
        """Enqueue mono `samples`, or drop them if they are live and the backlog is too long."""
        arrival_time = time.monotonic() if arrival_time is None else arrival_time
        block = Block(samples, sample_rate, self._received_seconds, arrival_time)
        self._received_seconds = block.end
        self._update_pace(block)
        while (
            self.is_recorded and self._backlog_seconds > MAX_BACKLOG_SECONDS and not self.is_stopped
        ):
            time.sleep(0.002)
            self._pace_origin = block.end, time.monotonic()
        if self.is_stopped:
            return
        # Dropping until the queue is empty gives a few long segments instead of many short ones.
        max_backlog_seconds = 0 if self._is_dropping else MAX_BACKLOG_SECONDS
        if not self.is_recorded and self._backlog_seconds > max_backlog_seconds:
            self._drop_block(block)
            return
        self._is_dropping = False
        self._queued_seconds += block.end - block.start
        self._queue.put(block)

    def read_items(self) -> Generator[StreamItem, None, None]:
        """Yield the stream's blocks, and a `Discontinuity` for each `stall_seconds` without one."""
        self.open()
        try:
            while True:
                try:
                    item = self._queue.get(timeout=self._stall_seconds)
                except Empty:
                    yield Discontinuity("the input stalled")
                    self.reopen()
                    continue
                if item is None:
                    return
                if isinstance(item, Exception):
                    raise item
                if time.monotonic() > self._drain_deadline:
                    self.dropped_seconds += self._backlog_seconds
                    return
                if isinstance(item, Block):
                    self._consumed_seconds += item.end - item.start
                yield item
        finally:
            self.is_stopped = True
            self.close()

    @property
    def _backlog_seconds(self) -> float:
        return self._queued_seconds - self._consumed_seconds

    def _update_pace(self, block: Block) -> None:
        """Set `is_recorded` from how far the stream has run ahead of the clock."""
        self._pace_origin = self._pace_origin or (block.end, block.arrival_time)
        stream_seconds = block.end - self._pace_origin[0]
        elapsed_seconds = block.arrival_time - self._pace_origin[1]
        is_ahead = stream_seconds - elapsed_seconds > _RECORDED_LEAD_SECONDS
        if is_ahead or elapsed_seconds > _PACE_WINDOW_SECONDS:
            self.is_recorded = is_ahead
            self._pace_origin = block.end, block.arrival_time

    def _drop_block(self, block: Block) -> None:
        if not self._is_dropping:
            logger.warning(
                "Inference is %.0f s behind, so audio is being dropped", self._backlog_seconds
            )
            self._queue.put(Discontinuity("this device is too slow for the model", is_outage=False))
        self._is_dropping = True
        self.dropped_seconds += block.end - block.start


class Pipe(AudioSource):
    """An input for `listen` that reads WAV or raw PCM from a binary stream.

    If the stream stalls, `listen` reports a gap and keeps waiting.

    Args:
        stream: A readable binary stream, such as `sys.stdin.buffer`.
        sample_rate: The sample rate of raw PCM, in Hz. With `None`, the stream must be WAV.
        channels: The number of interleaved channels in raw PCM.
        encoding: The sample format of raw PCM, such as "s16le" or "f32le".
        stall_seconds: The time without audio after which the input counts as stalled.

    Example:
        ```python
        listen(detector, Pipe(sys.stdin.buffer, sample_rate=16_000), print)
        ```
    """

    def __init__(
        self,
        stream: BinaryIO,
        *,
        sample_rate: int | None = None,
        channels: int = 1,
        encoding: Encoding = "s16le",
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        super().__init__(stall_seconds)
        self._stream = stream
        self._raw_format = (
            None if sample_rate is None else PcmFormat(sample_rate, channels, encoding)
        )

    def open(self) -> None:
        threading.Thread(target=self._read_stream, daemon=True).start()

    def _read_stream(self) -> None:
        try:
            blocks = read_stream_blocks(
                self._stream, self._raw_format, self._channel, self._allow_mono
            )
            for samples, sample_rate in blocks:
                self.put_samples(samples, sample_rate)
                if self.is_stopped:
                    break
        except Exception as error:
            self.end_stream(error)
        else:
            self.end_stream()


class Microphone(AudioSource):
    """A PortAudio input for `listen`, which is reopened whenever it stalls or is unplugged.

    Args:
        device: Its index or part of its name. `None` is the system's default.
        sample_rate: In Hz. By default the device's own, which avoids the system's resampler.
        least_rate: A sample rate in Hz, such as the model's, that replaces a lower default rate if
            the device supports it.
        channels: How many to record and mix. More are recorded if the detector's channel needs it.
        stall_seconds: The time without audio after which the device is reopened.

    Raises:
        InputError: If `device` matches no input, or several.

    Example:
        ```python
        listen(detector, Microphone("USB"), print)
        ```
    """

    def __init__(
        self,
        device: int | str | None = None,
        *,
        sample_rate: int | None = None,
        least_rate: int = 0,
        channels: int = 1,
        stall_seconds: float = STALL_SECONDS,
    ) -> None:
        super().__init__(stall_seconds)
        self._sounddevice = sounddevice = _import_sounddevice()
        self._stream: Any = None
        self._channel_count = channels
        try:
            device_info = sounddevice.query_devices(device, "input")
        except (ValueError, sounddevice.PortAudioError) as error:
            cause = "there is no default input" if device is None else str(error).splitlines()[0]
            devices = format_list(input_devices()) or " none"
            raise InputError(f"{cause.rstrip(':')}. Inputs:{devices}") from error
        self._device, self._name = device, device_info["name"]
        self._max_channel_count = device_info["max_input_channels"]
        self._host_api = sounddevice.query_hostapis(device_info["hostapi"])["name"]
        self._sample_rate = sample_rate or round(device_info["default_samplerate"])
        if sample_rate is None and self._sample_rate < least_rate:
            with suppress(sounddevice.PortAudioError):
                sounddevice.check_input_settings(device, channels, samplerate=least_rate)
                self._sample_rate = least_rate

    def open(self) -> None:
        if self._channel:
            # Asked for one channel, a sound server would deliver the mix instead of the first.
            required_count = min(max(self._channel, 2), self._max_channel_count)
            self._channel_count = max(self._channel_count, required_count)
        try:
            self._start_stream(self._device)
        except self._sounddevice.PortAudioError as error:
            raise InputError(
                f"{self._name} cannot record {self._channel_count} channels at "
                f"{self._sample_rate} Hz: {error.args[0]}. Check that it is not in use, or set "
                "sample_rate (--rate) and channels (--channels)"
            ) from error
        logger.info("Listening to %s at %d Hz", self._name, self._sample_rate)

    def reopen(self) -> None:
        self.close()
        sounddevice = self._sounddevice
        # After replugging, a device may have another index, and be another ALSA card.
        names = (self._name, re.sub(r" \(hw:\d+,\d+\)$", "", self._name))
        # sounddevice takes the first two forms as exact names, and the last as search terms.
        suffixes = f", {self._host_api}", "", f" {self._host_api}"
        queries = [name + suffix for name in names for suffix in suffixes]
        with suppress(sounddevice.PortAudioError):
            sounddevice._terminate()  # PortAudio enumerates devices only at initialization.
        for device in [None] if self._device is None else queries:
            with suppress(ValueError, sounddevice.PortAudioError):
                if not sounddevice._initialized:
                    sounddevice._initialize()
                self._start_stream(device)
                return

    def close(self) -> None:
        if self._stream is not None:
            self._stream.close(ignore_errors=True)
            self._stream = None

    def _start_stream(self, device: int | str | None) -> None:
        self.close()
        self._downmixer = Downmixer(
            self._sample_rate, self._name, self._channel, allow_mono=self._allow_mono, causal=True
        )
        self._stream = self._sounddevice.InputStream(
            self._sample_rate,
            round(_MICROPHONE_BLOCK_SECONDS * self._sample_rate),
            device,
            self._channel_count,
            callback=self._handle_samples,
        )
        self._stream.start()

    def _handle_samples(
        self, samples: FloatArray, frame_count: int, timestamps: object, flags: Any
    ) -> None:
        self.overflow_count += flags.input_overflow
        try:
            # PortAudio reuses the buffer of `samples` after this callback returns.
            for mono_samples in self._downmixer.process(samples.copy()):
                self.put_samples(mono_samples, self._sample_rate)
        except InputError as error:
            self.end_stream(error)


def input_devices() -> list[str]:
    """List the audio input devices.

    Returns:
        One line per device, with the index and the name that `Microphone` accepts.

    Example:
        ```python
        for description in input_devices():
            print(description)
        ```
    """
    sounddevice = _import_sounddevice()
    descriptions = []
    for device in sounddevice.query_devices():
        if device["max_input_channels"]:
            host_api = sounddevice.query_hostapis(device["hostapi"])["name"]
            suffix = ", the default" if device["index"] == sounddevice.default.device[0] else ""
            descriptions.append(
                f"{device['index']}: {device['name']} ({host_api}, {device['max_input_channels']} "
                f"channels, {device['default_samplerate']:.0f} Hz){suffix}"
            )
    return descriptions


def _import_sounddevice() -> ModuleType:
    try:
        with explain_missing_extra():
            import sounddevice
    except OSError as error:
        raise MissingExtraError("this needs PortAudio: install libportaudio2") from error
    return sounddevice
