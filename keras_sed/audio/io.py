"""Reads files, arrays and pipes as blocks of finite, mono, float32 samples at a given rate.

Every input passes through the same three stages: decoding, downmixing and resampling.
"""

import math
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile
import soxr
from numpy.typing import ArrayLike

from keras_sed.audio import ffmpeg, formats
from keras_sed.audio.fingerprint import Fingerprinter
from keras_sed.audio.formats import report_damage
from keras_sed.audio.pcm import MAX_CHANNELS, PcmFormat, convert_to_float, read_stream_parts
from keras_sed.errors import InputError
from keras_sed.types import FloatArray

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 1_000_000
BLOCK_SAMPLES = 1 << 17
_PREFETCH_BLOCKS = 8
_MAX_HEADER_BYTES = 1 << 16
_TRIGGERED_RECORDING_NAME = re.compile(r"(.*_\d{6}|\d{6}|[\dA-F]{8})T\.WAV", re.IGNORECASE)

# Audio counts as clipped if more than `MAX_CLIPPED_FRACTION` of its samples reach `FULL_SCALE`.
FULL_SCALE = 0.99
MAX_CLIPPED_FRACTION = 0.001

# Cancellation is measured on fixed segments, so that block sizes do not change the result.
_SEGMENT_SECONDS, _MAX_SEGMENT_VALUES = 0.025, 1 << 18
_SEGMENT_DECAY = 0.975  # A time constant of 1 s.
_LOOK_AHEAD_SEGMENTS = 10
_MEASURED_SAMPLES_PER_SEGMENT = 128
_TIE_RATIO = 0.8
# The energy of the channels' sum over the sum of their energies: 1 if they are uncorrelated.
CANCELLATION_ONSET_RATIO, _CANCELLATION_OFFSET_RATIO = 0.2, 0.7


class Levels(NamedTuple):
    """Statistics of a recording's mono samples. Only `fingerprint` covers all channels."""

    seconds: float
    peak: float
    energy: float
    clipped_fraction: float
    fingerprint: str = ""


def read_file_blocks(
    path: Path,
    sample_rate: int,
    *,
    start: float = 0.0,
    end: float | None = None,
    channel: int = 0,
    allow_mono: bool = False,
) -> Iterator[FloatArray]:
    """Yield a file from `start` to `end` seconds, in mono blocks at `sample_rate`.

    `channel` counts from 1, and 0 mixes the channels. `allow_mono` accepts a mono file for any.
    """
    with open_audio(path, start, end) as (file_rate, blocks):
        mono_blocks = downmix_blocks(blocks, file_rate, str(path), channel, allow_mono=allow_mono)
        yield from resample_blocks(mono_blocks, file_rate, sample_rate)


def read_array_blocks(
    audio: ArrayLike,
    audio_rate: int,
    sample_rate: int,
    channel: int = 0,
    *,
    allow_mono: bool = False,
) -> Iterator[FloatArray]:
    """Convert `audio`, sampled at `audio_rate`, to mono blocks at `sample_rate`.

    `audio` is shaped `(samples,)` or `(samples, channels)`. Integers are scaled to [-1, 1).
    """
    array = np.asarray(audio)
    if array.dtype.kind not in "fiu" or (array.dtype.kind != "f" and array.itemsize > 4):
        raise InputError(f"audio must be floats, or integers of up to 32 bits; got {array.dtype}")
    if array.ndim == 1:
        array = array[:, None]
    if array.ndim != 2 or not 0 < array.shape[1] <= MAX_CHANNELS:
        raise InputError(
            f"audio must be shaped (samples,) or (samples, channels); got {np.shape(audio)}"
        )
    block_samples = _get_block_samples(array.shape[1])
    blocks = (
        convert_to_float(array[start : start + block_samples])
        for start in range(0, len(array), block_samples)
    )
    mono_blocks = downmix_blocks(blocks, audio_rate, "the array", channel, allow_mono=allow_mono)
    return resample_blocks(mono_blocks, audio_rate, sample_rate)


def read_audio(
    path: Path,
    sample_rate: int,
    *,
    start: float = 0.0,
    end: float | None = None,
    channel: int = 0,
    allow_mono: bool = False,
) -> FloatArray:
    """Return `read_file_blocks` as one array."""
    blocks = read_file_blocks(
        path, sample_rate, start=start, end=end, channel=channel, allow_mono=allow_mono
    )
    return np.concatenate([np.zeros(0, np.float32), *blocks])


def measure_levels(path: Path, channel: int = 0, *, allow_mono: bool = False) -> Levels:
    """Decode all of a file, which finds damage anywhere in it, and return its levels."""
    sample_count, clipped_count, peak, energy = 0, 0, 0.0, 0.0
    fingerprinter = Fingerprinter()
    with open_audio(path) as (sample_rate, blocks):
        blocks = fingerprinter.hash_blocks(blocks)
        for block in downmix_blocks(blocks, sample_rate, str(path), channel, allow_mono=allow_mono):
            sample_count += len(block)
            block_peak = float(max(block.max(), -block.min()))
            peak = max(peak, block_peak)
            energy += float(np.einsum("i,i", block, block))
            if block_peak >= FULL_SCALE:
                clipped_count += int(np.count_nonzero(np.abs(block) >= FULL_SCALE))
    seconds, clipped_fraction = sample_count / sample_rate, clipped_count / max(sample_count, 1)
    return Levels(seconds, peak, energy, clipped_fraction, fingerprinter.get_fingerprint())


def read_stream_blocks(
    stream: BinaryIO, raw_format: PcmFormat | None, channel: int = 0, allow_mono: bool = False
) -> Iterator[tuple[FloatArray, int]]:
    """Yield mono blocks with their sample rate. `raw_format` applies without a WAV header."""
    for pcm_format, blocks in read_stream_parts(stream, raw_format):
        sample_rate = pcm_format.sample_rate
        for block in downmix_blocks(
            blocks, sample_rate, "the stream", channel, allow_mono=allow_mono, causal=True
        ):
            yield block, sample_rate


def read_sample_rate(path: Path) -> int:
    """Return the native sample rate of `path`, in Hz."""
    with open_audio(path) as (sample_rate, _):
        return sample_rate


def count_samples(path: Path) -> tuple[int, int]:
    """Return the number of samples per channel that `path` decodes to, and its sample rate.

    It is decoded only if it needs ffmpeg, or if the last sample that its header states is missing.
    """
    with open_audio(path) as (sample_rate, blocks):
        if path.is_file() and not _needs_ffmpeg(path):
            with (
                suppress(soundfile.LibsndfileError),
                _open_file(path) as header,
                formats.check_container(path, header) as file,
            ):
                if file.seek(max(file.frames - 1, 0)) == file.frames - 1 and len(file.read(1)):
                    return file.frames, sample_rate
        return sum(map(len, blocks)), sample_rate


def downmix_blocks(
    blocks: Iterable[FloatArray],
    sample_rate: int,
    source: str,
    channel: int = 0,
    *,
    allow_mono: bool = False,
    causal: bool = False,
) -> Iterator[FloatArray]:
    """Yield one mono block for each block shaped `(samples, channels)`. See `Downmixer`."""
    downmixer = Downmixer(sample_rate, source, channel, allow_mono=allow_mono, causal=causal)
    for block in blocks:
        yield from downmixer.process(block)
    yield from downmixer.flush()


def resample_blocks(
    blocks: Iterable[FloatArray], source_rate: int, target_rate: int
) -> Iterator[FloatArray]:
    """Resample mono `blocks` to `target_rate`. Block sizes do not change the result."""
    if source_rate == target_rate:
        yield from blocks
        return
    stream = soxr.ResampleStream(source_rate, target_rate, 1)
    # Upsampling whole blocks from 1 kHz to 384 kHz would take 200 MB for each.
    max_input_samples = 4 * BLOCK_SAMPLES * source_rate // target_rate
    for block in blocks:
        for start in range(0, max(len(block), 1), max_input_samples):
            yield stream.resample_chunk(block[start : start + max_input_samples])
    yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def prefetch_blocks(blocks: Iterator[FloatArray]) -> Iterator[FloatArray]:
    """Yield `blocks` unchanged. After the first batch, a background thread reads the next one."""

    def read_batch() -> list[FloatArray]:
        return list(islice(blocks, _PREFETCH_BLOCKS))

    batch, context = read_batch(), copy_context()
    with ThreadPoolExecutor(1) as executor:
        while len(batch) == _PREFETCH_BLOCKS:
            next_batch = executor.submit(context.run, read_batch)
            yield from batch
            batch = next_batch.result()
    yield from batch


class Downmixer:
    """Converts blocks shaped `(samples, channels)` to mono, and checks that they are finite.

    Args:
        sample_rate: The rate of the blocks, in Hz.
        source: The name of the audio in error messages.
        channel: The channel to use, from 1. With 0, the output is the mean of all channels, except
            where they cancel, as with inverted polarity: there it is the strongest channel.
        allow_mono: Accept mono audio whatever `channel` is.
        causal: Return each block at once. Otherwise blocks are delayed by 0.25 s, which lets the
            switch to one channel precede the cancellation.
    """

    def __init__(
        self,
        sample_rate: int,
        source: str,
        channel: int = 0,
        *,
        allow_mono: bool = False,
        causal: bool = False,
    ) -> None:
        if not MIN_SAMPLE_RATE <= sample_rate <= MAX_SAMPLE_RATE:
            raise InputError(
                f"{source}: the sample rate must be {MIN_SAMPLE_RATE} to {MAX_SAMPLE_RATE} Hz; "
                f"got {sample_rate}"
            )
        self._sample_rate, self._source, self._channel = sample_rate, source, channel
        self._allow_mono, self._causal = allow_mono, causal
        self._position = 0
        self._tracker: _CancellationTracker | None = None
        self._pending: deque[_PendingBlock] = deque()

    def process(self, block: FloatArray) -> list[FloatArray]:
        """Take the next block, and return the mono blocks that are final."""
        channel_count, position = block.shape[1], self._position
        channel = self._channel
        if self._allow_mono and channel_count == 1:
            channel = min(channel, 1)
        if not 0 <= channel <= channel_count:
            raise InputError(
                f"{self._source}: has {channel_count} channels, so no channel {channel}. "
                f"Set channel (--channel) to 1 to {channel_count}, or to 0 for their mean"
            )
        if channel or channel_count == 1:
            samples = np.ascontiguousarray(block[:, max(channel - 1, 0)])
            self._check_finite(samples)
            return [samples]
        # A matrix product is many times faster than mean() over so short an axis.
        mean = block @ np.full(channel_count, 1 / channel_count, np.float32)
        self._check_finite(mean)
        if self._tracker is None:
            self._tracker = _CancellationTracker(self._sample_rate, channel_count, self._causal)
        self._tracker.update(block)
        self._pending.append(_PendingBlock(position, block, mean))
        return self._pop_blocks(self._tracker, self._position - self._tracker.look_ahead_samples)

    def flush(self) -> list[FloatArray]:
        """Return the delayed blocks, at the end of the audio."""
        if self._tracker is None:
            return []
        self._tracker.finish()
        return self._pop_blocks(self._tracker, self._position)

    def _check_finite(self, samples: FloatArray) -> None:
        is_finite = np.isfinite(samples)
        if not is_finite.all():
            seconds = (self._position + is_finite.argmin()) / self._sample_rate
            raise InputError(
                f"{self._source}: holds NaN or infinite samples, first at {seconds:.3f} s"
            )
        self._position += len(samples)

    def _pop_blocks(self, tracker: "_CancellationTracker", end: int) -> list[FloatArray]:
        mono_blocks = []
        while self._pending and self._pending[0].position + len(self._pending[0].mean) <= end:
            position, block, mean = self._pending.popleft()
            mono_blocks.append(tracker.replace_cancelled(position, block, mean))
        return mono_blocks


class _PendingBlock(NamedTuple):
    position: int
    block: FloatArray
    mean: FloatArray


@dataclass
class _CancelledSpan:
    channel_index: int
    start: int
    end: float = math.inf


class _CancellationTracker:
    """Finds the spans in which the mean of the channels loses most of their energy.

    Such a span uses one channel, and not a sign flip, which would cancel in-phase sounds instead.
    """

    def __init__(self, sample_rate: int, channel_count: int, causal: bool) -> None:
        self._segment_samples = min(
            round(_SEGMENT_SECONDS * sample_rate), _MAX_SEGMENT_VALUES // channel_count
        )
        # One more segment, for the cross-fade.
        self.look_ahead_samples = (
            0 if causal else (_LOOK_AHEAD_SEGMENTS + 1) * self._segment_samples
        )
        # A subset is enough, and faster. A regular stride would alias some tones to DC.
        offsets = np.random.default_rng(0).permutation(self._segment_samples)
        self._measured_offsets = np.sort(offsets[:_MEASURED_SAMPLES_PER_SEGMENT])
        self._remainder = np.zeros((0, channel_count), np.float32)
        self._segment_count = 0
        self._sum_energy = self._total_energy = self._peak_energy = 0.0
        self._strongest_channel = 0
        self._spans: deque[_CancelledSpan] = deque()

    def update(self, block: FloatArray) -> None:
        """Measure the segments that `block` completes."""
        size = self._segment_samples
        if len(self._remainder):  # Completed separately, which avoids a copy of the whole block.
            missing_samples = size - len(self._remainder)
            self._remainder = np.concatenate([self._remainder, block[:missing_samples]])
            if len(self._remainder) < size:
                return
            self._measure_segments(self._remainder[None, self._measured_offsets])
            block = block[missing_samples:]
        length = len(block) - len(block) % size
        self._remainder = block[length:].copy()
        if length:
            segments = block[:length].reshape(-1, size, block.shape[1])
            self._measure_segments(segments.take(self._measured_offsets, axis=1))

    def finish(self) -> None:
        """Decide on audio that is shorter than the look-ahead."""
        if self._segment_count < _LOOK_AHEAD_SEGMENTS:
            if len(self._remainder):
                self._measure_segments(self._remainder[None])
            self._update_spans()

    def replace_cancelled(self, position: int, block: FloatArray, mean: FloatArray) -> FloatArray:
        """Cross-fade `mean`, which starts at sample `position`, to one channel in each span."""
        fade_samples = self._segment_samples
        while self._spans and self._spans[0].end + fade_samples <= position:
            self._spans.popleft()
        for span in self._spans:
            start = max(span.start - position, 0)
            end = int(min(span.end + fade_samples - position, len(block)))
            if start >= end:
                continue
            channel_samples = block[start:end, span.channel_index]
            if span.start + fade_samples <= position and position + end <= span.end:
                mean[start:end] = channel_samples
                continue
            indices = np.arange(position + start, position + end)
            distance = np.minimum(indices - span.start, span.end + fade_samples - indices)
            gain = np.minimum(distance / fade_samples, 1)
            mean[start:end] = gain * channel_samples + (1 - gain) * mean[start:end]
        return mean

    def _measure_segments(self, segments: FloatArray) -> None:
        """Update the energies with `segments`, shaped `(segments, samples, channels)`."""
        segments = segments.transpose(2, 0, 1).copy()
        segments -= segments.mean(2, keepdims=True)  # DC offsets are not sound.
        channel_sum = segments.sum(0)
        channel_energies = np.einsum("cst,cst->sc", segments, segments)
        # Near ties go to the first channel, so that all spans of a recording use the same one.
        is_strongest = channel_energies >= _TIE_RATIO * channel_energies.max(1, keepdims=True)
        for sum_energy, total_energy, strongest_channel in zip(
            np.einsum("st,st->s", channel_sum, channel_sum).tolist(),
            channel_energies.sum(1).tolist(),
            is_strongest.argmax(1).tolist(),
            strict=True,
        ):
            self._segment_count += 1
            self._sum_energy = _SEGMENT_DECAY * self._sum_energy + sum_energy
            self._total_energy = _SEGMENT_DECAY * self._total_energy + total_energy
            self._peak_energy *= _SEGMENT_DECAY
            if total_energy > self._peak_energy:
                self._peak_energy, self._strongest_channel = total_energy, strongest_channel
            if self._segment_count >= _LOOK_AHEAD_SEGMENTS:
                self._update_spans()

    def _update_spans(self) -> None:
        position = self._segment_count * self._segment_samples
        if self._spans and self._spans[-1].end == math.inf:
            if self._sum_energy > _CANCELLATION_OFFSET_RATIO * self._total_energy:
                self._spans[-1].end = position
        elif self._sum_energy < CANCELLATION_ONSET_RATIO * self._total_energy:
            start = position - self.look_ahead_samples
            self._spans.append(_CancelledSpan(self._strongest_channel, start))


class _SequentialFile(soundfile.SoundFile):
    """Disables soundfile 0.13's seek after each read, which fails at the end of a streamed FLAC."""

    def seekable(self) -> bool:
        return False


def _get_block_samples(channel_count: int) -> int:
    return BLOCK_SAMPLES // max(channel_count // 8, 1)


@contextmanager
def open_audio(
    path: Path, start: float = 0.0, end: float | None = None
) -> Iterator[tuple[int, Iterator[FloatArray]]]:
    """Yield a file's sample rate, and its blocks with all their channels."""
    if _TRIGGERED_RECORDING_NAME.fullmatch(path.name):
        raise InputError(
            f"{path}: is an AudioMoth's triggered recording, which leaves out its silences, so its "
            "times would be wrong. Expand it with the AudioMoth Configuration App"
        )
    try:
        status = path.stat()
        is_pipe = stat.S_ISFIFO(status.st_mode)
        has_ffmpeg_suffix = path.suffix.lower() in ffmpeg.SUFFIXES
        if not stat.S_ISREG(status.st_mode) and (has_ffmpeg_suffix or not is_pipe):
            raise InputError(f"{path}: cannot be read as audio. It is not a regular file.")
        if not is_pipe and _needs_ffmpeg(path):
            with ffmpeg.open_audio(path, start, end) as (sample_rate, blocks):
                yield sample_rate, blocks
            return
        with (
            _open_pipe(path) if is_pipe else _open_file(path) as header,
            nullcontext(header) if is_pipe else formats.check_container(path, header) as file,
        ):
            if not file.frames and status.st_size > _MAX_HEADER_BYTES:
                raise InputError(f"{path}: its header was never finished, and states no samples")
            start_sample = round(start * file.samplerate)
            end_sample = file.frames if end is None else round(end * file.samplerate)
            if start_sample:
                file.seek(start_sample)
            yield file.samplerate, _read_blocks(path, file, start_sample, end_sample)
    except soundfile.LibsndfileError as error:
        raise InputError(f"{path}: cannot be read as audio. {error.error_string}") from error
    except FileNotFoundError as error:
        raise InputError(f"{path}: cannot be read as audio. No such file.") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read. {error.strerror}") from error


def _needs_ffmpeg(path: Path) -> bool:
    return path.suffix.lower() in ffmpeg.SUFFIXES or formats.exceeds_stated_length(path)


def _open_file(path: Path) -> soundfile.SoundFile:
    # soundfile 0.14 encodes a str strictly, which fails for a POSIX name that is not UTF-8.
    return _SequentialFile(path if sys.platform == "win32" else os.fsencode(path))


def _open_pipe(path: Path) -> soundfile.SoundFile:
    """Open a FIFO without waiting for a writer. If it has none, it reads as empty."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    try:
        return _SequentialFile(descriptor)  # libsndfile closes the descriptor, also on failure.
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"{path}: is a pipe, not a regular file, and no program writes audio to it. "
            f"{error.error_string}"
        ) from error


def _read_blocks(
    path: Path, file: soundfile.SoundFile, start_sample: int, end_sample: int
) -> Iterator[FloatArray]:
    """Yield `(samples, channels)` blocks from `file`, which is positioned at `start_sample`.

    Stop at `end_sample`, or with a warning where the file is truncated. A FLAC file that is damaged
    in the middle raises `InputError`.
    """
    # SoundFile.blocks trusts the header's length, and repeats old samples when a file is shorter.
    block_samples, position = _get_block_samples(file.channels), start_sample
    # libsndfile 1.2 converts 16-bit samples to floats several times slower than NumPy does.
    dtype = np.int16 if file.subtype == "PCM_16" else np.float32
    while position < end_sample:
        buffer = np.empty((min(block_samples, end_sample - position), file.channels), dtype)
        try:
            block = file.read(out=buffer)
        except soundfile.LibsndfileError:
            if file.format != "FLAC" or (error_sample := file.tell()) <= start_sample:
                raise
            seconds = error_sample / file.samplerate
            later_samples = error_sample + file.samplerate, file.frames - 1
            if any(_can_read(path, sample_index) for sample_index in later_samples):
                raise InputError(
                    f"{path}: is damaged at {seconds:.1f} s, and has more audio after that. "
                    "Repair it with flac --decode-through-errors"
                ) from None
            report_damage(path, f"is truncated: only {seconds:.1f} s are read")
            if error_sample > position:
                yield convert_to_float(buffer[: error_sample - position])
            return
        if not len(block):
            if path.is_file():
                formats.check_decoded_length(path, file, position)
            return
        position += len(block)
        yield convert_to_float(block)


def _can_read(path: Path, sample_index: int) -> bool:
    with suppress(soundfile.LibsndfileError), _open_file(path) as file:
        file.seek(sample_index)
        return len(file.read(1)) > 0
    return False
