"""The keys under which a browser holds the marks of a page that version 0.1.0 wrote.

A key hashes that version's MP3 snippet, so every constant here is part of a stored format.
"""

import hashlib
import io
import json
from base64 import b64encode
from pathlib import Path

import soundfile
import soxr

from keras_sed.events import Event
from keras_sed.inference.detector import Detector
from keras_sed.reviewing.snippets import compute_gain

_MP3_SAMPLE_RATES = (16_000, 32_000, 48_000)


def compute_legacy_id(detector: Detector, path: Path, event: Event) -> str:
    """Return the ID that version 0.1.0 gave to the card of `event`."""
    sample_rate, hop_seconds = detector.description.front_end.sample_rate, detector.hop_seconds
    slowdown_factor = 10 if sample_rate > _MP3_SAMPLE_RATES[-1] else 1
    margin = min(max((event.offset - event.onset) / 2, 50 * hop_seconds), 150 * hop_seconds)
    max_seconds = 20.0 / slowdown_factor
    start = max(event.onset - min(margin, max_seconds / 4), 0)
    end = min(event.offset + margin, start + max_seconds)
    samples = detector.read_audio(path, sample_rate, start=start, end=end)

    playback_rate = sample_rate / slowdown_factor
    mp3_rate = next(
        (rate for rate in _MP3_SAMPLE_RATES if rate >= playback_rate), _MP3_SAMPLE_RATES[-1]
    )
    resampled = soxr.resample(samples, playback_rate, mp3_rate)
    buffer = io.BytesIO()
    soundfile.write(buffer, resampled * compute_gain(samples), mp3_rate, format="MP3")
    audio_url = f"data:audio/mpeg;base64,{b64encode(buffer.getvalue()).decode()}"
    identity = json.dumps([event.filename, event.onset, event.offset, event.label, audio_url])
    return hashlib.sha256(identity.encode()).hexdigest()[:20]
