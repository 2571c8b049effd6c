"""The audio around an event, encoded for a page. `snippets.js` draws and plays it."""

import io
from base64 import b64encode
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile
import soxr

from keras_sed.audio import read_audio, read_sample_rate
from keras_sed.errors import InputError
from keras_sed.events import Event
from keras_sed.types import FloatArray

MAX_PLAYBACK_SECONDS = 20.0
MAX_PLAYBACK_RATE = 48_000
_MIN_PLAYBACK_RATE = 16_000
_CONTEXT_SECONDS = 2.0
_PEAK_AMPLITUDE = 0.7
_ULTRASOUND_SLOWDOWN = 10
# libsndfile 1.2's Vorbis encoder allocates each write on the stack.
_WRITE_SAMPLES = 1 << 14


class AudioOptions(NamedTuple):
    """How recordings are read.

    Attributes:
        sample_rate: The rate to resample to, in Hz; or None for each recording's own.
        channel: The audio channel, from 1; or 0 for the mean.
        allow_mono: Accept a mono recording whatever `channel` is.
    """

    sample_rate: int | None = None
    channel: int = 0
    allow_mono: bool = False

    def read_samples(self, path: Path, sample_rate: int, start: float, end: float) -> FloatArray:
        return read_audio(
            path,
            sample_rate,
            start=start,
            end=end,
            channel=self.channel,
            allow_mono=self.allow_mono,
        )


def get_slowdown_factor(sample_rate: int) -> int:
    """Return the factor by which playback is slowed, which makes ultrasound audible."""
    return _ULTRASOUND_SLOWDOWN if sample_rate > MAX_PLAYBACK_RATE else 1


def create_snippet(
    path: Path, event: Event, options: AudioOptions, context_seconds: float = _CONTEXT_SECONDS
) -> dict[str, Any]:
    """Encode `event`, with up to `context_seconds` on each side. A long event is truncated.

    Returns:
        The argument of `Snippet` in `snippets.js`. `start` and `end` are seconds of the recording,
        and `audio` is Ogg Vorbis at `playbackRate`, in Base64.

    Raises:
        InputError: If `path` cannot be read, or ends before `event`.
    """
    sample_rate = options.sample_rate or read_sample_rate(path)
    slowdown_factor = get_slowdown_factor(sample_rate)
    max_seconds = MAX_PLAYBACK_SECONDS / slowdown_factor
    margin = min(context_seconds, max_seconds / 4)
    start = max(event.onset - margin, 0)
    end = min(event.offset + margin, start + max_seconds)
    samples = options.read_samples(path, sample_rate, start, end)
    end = start + len(samples) / sample_rate
    if not len(samples) or end < event.onset:
        raise InputError(f"{path} ends before its event at {event.onset:g} s")
    slowed_rate = sample_rate / slowdown_factor
    playback_rate = min(max(round(slowed_rate), _MIN_PLAYBACK_RATE), MAX_PLAYBACK_RATE)
    if playback_rate != slowed_rate:
        samples = soxr.resample(samples, slowed_rate, playback_rate)
    return {
        "start": start,
        "end": end,
        "audio": b64encode(_encode_vorbis(samples, playback_rate)).decode(),
        "playbackRate": playback_rate,
        "slowdownFactor": slowdown_factor,
        "maxFrequencyHz": min(sample_rate, playback_rate * slowdown_factor) / 2,
    }


def compute_gain(samples: FloatArray) -> float:
    """Return the gain that normalises the peak of `samples`, bounded for near-silence."""
    return float(_PEAK_AMPLITUDE / max(np.abs(samples).max(initial=0), 1e-4))


def _encode_vorbis(samples: FloatArray, sample_rate: int) -> bytes:
    """Unlike MP3, Vorbis has no decoder delay, and it encodes in under half of the time."""
    # The highest levels at which libvorbis applies no low-pass filter.
    compression_level = 0.6 if sample_rate <= 32_000 else 0.4
    normalised_samples, buffer = samples * compute_gain(samples), io.BytesIO()
    with soundfile.SoundFile(
        buffer, "w", sample_rate, 1, "VORBIS", format="OGG", compression_level=compression_level
    ) as file:
        for start in range(0, len(samples), _WRITE_SAMPLES):
            file.write(normalised_samples[start : start + _WRITE_SAMPLES])
    return buffer.getvalue()
