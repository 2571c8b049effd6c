"""Random access to the samples of a corpus, in bounded memory."""

from collections.abc import Iterable

from keras_sed.audio import read_audio
from keras_sed.data.corpus import Recording
from keras_sed.types import FloatArray

CACHE_BYTES = 1 << 28
_BYTES_PER_SAMPLE = 4


class AudioCache:
    """Caches the shortest recordings decoded, up to `cache_bytes`, and seeks in the others."""

    def __init__(
        self, recordings: Iterable[Recording], sample_rate: int, cache_bytes: int = CACHE_BYTES
    ) -> None:
        self.sample_rate = sample_rate
        self._cache_bytes = cache_bytes
        # The keys are the recordings that fit. Each is decoded on its first read.
        self._cached_samples: dict[Recording, FloatArray | None] = {}
        self.set_recordings(recordings)

    def set_recordings(self, recordings: Iterable[Recording]) -> None:
        """Select which of `recordings` to cache. Those that are already decoded stay decoded."""
        cached_samples, total_bytes = {}, 0
        for recording in sorted(recordings, key=lambda recording: recording.seconds):
            total_bytes += _BYTES_PER_SAMPLE * self.get_sample_count(recording)
            if total_bytes <= self._cache_bytes:
                cached_samples[recording] = self._cached_samples.get(recording)
        self._cached_samples = cached_samples

    def get_sample_count(self, recording: Recording) -> int:
        """Return the length of `recording` at `sample_rate`, which is at least 1."""
        return max(round(recording.seconds * self.sample_rate), 1)

    def read_samples(
        self, recording: Recording, start_sample: int, sample_count: int
    ) -> FloatArray:
        """Read up to `sample_count` samples, from `start_sample` after `recording.start`.

        The result can be a view of the cache, so the caller must not modify it.
        """
        if recording not in self._cached_samples:
            start = recording.start + start_sample / self.sample_rate
            end = min(start + sample_count / self.sample_rate, recording.end)
            return self._decode_span(recording, start, end)[:sample_count]
        samples = self._cached_samples.get(recording)
        if samples is None:
            samples = self._decode_span(recording, recording.start, recording.end)
            self._cached_samples[recording] = samples
        return samples[start_sample : start_sample + sample_count]

    def _decode_span(self, recording: Recording, start: float, end: float) -> FloatArray:
        return read_audio(
            recording.path, self.sample_rate, start=start, end=end, channel=recording.channel
        )
