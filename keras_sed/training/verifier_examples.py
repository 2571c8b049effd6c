"""The verifier's training examples: a pretrained model's features of a corpus's sounds."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import soxr
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import uniform_filter1d

from keras_sed.data.audio_cache import AudioCache
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.data.mixing import Mixer
from keras_sed.data.mixing_domains import WaveformDomain
from keras_sed.data.synthesis import NoiseGenerator
from keras_sed.events import Event
from keras_sed.inference.saving import ModelFiles, pack_arrays
from keras_sed.inference.verifier import SpanEncoder, SpanFeatures, create_array_reader
from keras_sed.labels.partial import is_explicit_negative
from keras_sed.pretrained import PretrainedModel
from keras_sed.recipes import Recipe
from keras_sed.types import FloatArray

EXAMPLES_FILE = "verifier_examples.npz"

_CACHE_BYTES = 1 << 26
# At most this much of an isolated sound is used, and of a recording is searched for its peak.
_MAX_EXCERPT_SECONDS, _MAX_SEARCH_SECONDS = 10.0, 60.0
_BACKGROUND_SECONDS = 1.5  # Added to the length of a sound, for its mixture.
_PEAK_SPAN_SECONDS = 1.0
_POSITIVES_PER_NEGATIVE = 4
_MIN_NEGATIVE_COUNT = 32
# Cross-validation treats the parts of a long recording as separate groups of this length.
_GROUP_SECONDS = 20.0
# A span contains an event if it covers half of the event, of itself, or of this duration.
_MAX_REQUIRED_SECONDS = 2.0


class Example(NamedTuple):
    """A span's features, the classes that sound in it, and its group for cross-validation."""

    features: SpanFeatures
    labels: frozenset[str]
    group: str


@dataclass(frozen=True)
class ExampleSet:
    """Examples as arrays, one row each. A trained model stores them, for fine-tuning.

    Attributes:
        profiles: See `SpanFeatures`.
        embeddings: See `SpanFeatures`.
        targets: `(examples, classes)`, true where a class sounds.
        groups: Equal integers mark examples that share audio.
    """

    profiles: FloatArray
    embeddings: FloatArray
    targets: NDArray[np.bool_]
    groups: NDArray[np.intp]

    @classmethod
    def from_examples(
        cls, examples: Sequence[Example], classes: Sequence[str], model: PretrainedModel
    ) -> "ExampleSet":
        def stack_rows(rows: list[FloatArray], size: int) -> FloatArray:
            return np.array(rows, np.float32).reshape(len(rows), size)

        features = [example.features for example in examples]
        targets = [[label in example.labels for label in classes] for example in examples]
        return cls(
            stack_rows(
                [row.profile for row in features], model.class_count or model.embedding_size
            ),
            stack_rows([row.embedding for row in features], model.embedding_size),
            np.array(targets, bool).reshape(len(examples), len(classes)),
            np.unique([example.group for example in examples], return_inverse=True)[1],
        )

    @classmethod
    def from_files(cls, files: ModelFiles, class_count: int) -> "ExampleSet":
        """Read a base model's examples. They are negatives for the classes that it lacks."""
        arrays = files.load_arrays(EXAMPLES_FILE)
        targets = arrays["targets"]
        return cls(
            arrays["profiles"].astype(np.float32),
            arrays["embeddings"].astype(np.float32),
            np.pad(targets, ((0, 0), (0, class_count - targets.shape[1]))),
            arrays["groups"],
        )

    def to_bytes(self) -> bytes:
        limit = np.finfo(np.float16).max
        return pack_arrays(
            profiles=self.profiles.clip(-limit, limit).astype(np.float16),
            embeddings=self.embeddings.clip(-limit, limit).astype(np.float16),
            targets=self.targets,
            groups=self.groups,
        )

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, indices: NDArray[np.bool_] | NDArray[np.intp]) -> "ExampleSet":
        return ExampleSet(*(array[indices] for array in vars(self).values()))

    def concatenate(self, other: "ExampleSet") -> "ExampleSet":
        """Return these examples followed by those of `other`, in groups of their own."""
        other = replace(other, groups=other.groups + self.groups.max(initial=-1) + 1)
        array_pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return ExampleSet(*map(np.concatenate, array_pairs))


class ExampleEncoder:
    """Selects the examples of a corpus, and runs the pretrained model on them.

    An isolated sound is used as it is, and in three mixtures, one of them with half the bandwidth.
    A tag is represented by the loudest part of its recording. Negatives come from backgrounds,
    from completely labelled recordings, and from rejected review marks.
    """

    def __init__(self, corpus: Corpus, recipe: Recipe, model: PretrainedModel) -> None:
        self._corpus, self._model = corpus, model
        self._sample_rate = recipe.features.sample_rate
        self._rng: Generator = np.random.default_rng(recipe.training.split_seed)
        self._audio_cache = AudioCache(corpus, self._sample_rate, _CACHE_BYTES)
        self._mixing = replace(recipe.mixing.disable_augmentation(), events_per_minute=1)
        noise_generator = NoiseGenerator(corpus, self._mixing, self._audio_cache)
        self._domain = WaveformDomain(self._audio_cache, self._mixing, noise_generator)
        self._encoders: dict[Recording, SpanEncoder] = {}

    def generate_examples(self) -> Iterator[Example]:
        """Yield distinct examples. The classes take turns, so that any prefix is balanced."""
        jobs_by_class = self._list_positive_jobs()
        positive_count = sum(map(len, jobs_by_class.values()))
        negative_jobs = iter(self._list_negative_jobs(positive_count))
        negatives_per_round = math.ceil(max(len(jobs_by_class), 1) / _POSITIVES_PER_NEGATIVE)
        queues = [iter(jobs) for jobs in jobs_by_class.values()]
        queues += [negative_jobs] * negatives_per_round
        seen_ids = set()
        while jobs := [job for queue in queues for job in islice(queue, 1)]:
            for example in filter(None, (job() for job in jobs)):
                # Nearby events that share a window give equal examples.
                example_id = example.group, example.labels, example.features.embedding.tobytes()
                if hash(example_id) not in seen_ids:
                    seen_ids.add(hash(example_id))
                    yield example

    def get_span_encoder(self, recording: Recording) -> SpanEncoder:
        """Return the encoder of `recording`, whose times count from `recording.start`."""

        def read_samples(start_sample: int, sample_count: int) -> FloatArray:
            if start_sample >= self._audio_cache.get_sample_count(recording):
                return np.zeros(0, np.float32)
            return self._audio_cache.read_samples(recording, start_sample, sample_count)

        if recording not in self._encoders:
            self._encoders[recording] = SpanEncoder(self._model, read_samples, self._sample_rate)
        return self._encoders[recording]

    def _list_positive_jobs(self) -> dict[str, list[Callable[[], Example | None]]]:
        corpus = self._corpus
        labelled_jobs: list[tuple[str, Callable[[], Example | None]]] = [
            (event.label, partial(self._encode_labelled_span, recording, event.onset, event.offset))
            for recording in corpus.recordings
            for event in recording.events
        ]
        labelled_jobs += [
            (recording.events[0].label, partial(self._encode_loudest_span, recording))
            for recording in corpus.weak
        ]
        for sound in corpus.sounds:
            encode_mixture = partial(self._encode_mixture, sound)
            jobs: list[Callable[[], Example | None]] = [
                partial(self._encode_sound, sound),
                encode_mixture,
                encode_mixture,
                partial(encode_mixture, is_narrowband=True),
            ]
            labelled_jobs += [(sound.events[0].label, job) for job in jobs]
        jobs_by_class = defaultdict(list)
        for index in self._rng.permutation(len(labelled_jobs)):
            label, job = labelled_jobs[index]
            jobs_by_class[label].append(job)
        return jobs_by_class

    def _list_negative_jobs(self, positive_count: int) -> list[Callable[[], Example | None]]:
        """List the negatives that the user chose, and then random spans of other audio."""
        corpus = self._corpus
        jobs: list[Callable[[], Example | None]] = [
            partial(self._encode_labelled_span, recording, region.onset, region.offset)
            for recording in corpus.recordings
            for region in recording.checked or ()
            if is_explicit_negative(region)
        ]
        negatives = [recording for recording in corpus.recordings if recording.is_negative]
        jobs += [partial(self._encode_loudest_span, recording) for recording in negatives]
        jobs = [jobs[index] for index in self._rng.permutation(len(jobs))]
        sources = [recording for recording in corpus.recordings if recording.checked is None]
        sources += corpus.backgrounds
        weights = np.sqrt([recording.seconds for recording in sources])
        # Negatives last as long as events, or the zeros around a span would reveal its label.
        durations = [*chain(*corpus.list_event_seconds().values())] or [_PEAK_SPAN_SECONDS]
        count = max(positive_count // _POSITIVES_PER_NEGATIVE, _MIN_NEGATIVE_COUNT)
        for seconds in np.minimum(self._rng.choice(durations, count), _MAX_EXCERPT_SECONDS):
            if sources:
                recording = sources[self._rng.choice(len(sources), p=weights / weights.sum())]
                onset = recording.start + self._rng.uniform(0, max(recording.seconds - seconds, 0))
                jobs.append(partial(self._encode_labelled_span, recording, onset, onset + seconds))
            elif corpus.sounds:
                jobs.append(partial(self._encode_noise, seconds, f"noise {len(jobs)}"))
        return jobs

    def _encode_labelled_span(
        self, recording: Recording, onset: float, offset: float
    ) -> Example | None:
        """Encode a span that is timed like `recording.events`, and label it from those."""
        start = recording.start
        onset, offset = max(onset, start) - start, min(offset, recording.end) - start
        if offset < onset:
            return None
        features = self.get_span_encoder(recording).encode_span(onset, offset)
        excerpt = recording.crop(start + features.start - 1e-6, start + features.end)
        labels = frozenset(event.label for event in excerpt.events if _contains(excerpt, event))
        return Example(features, labels, f"{recording.group} {features.start // _GROUP_SECONDS}")

    def _encode_loudest_span(self, recording: Recording) -> Example | None:
        sample_count = round(_MAX_SEARCH_SECONDS * self._sample_rate)
        samples = self._audio_cache.read_samples(recording, 0, sample_count)
        if not samples.any():
            return None
        energy = uniform_filter1d(np.square(samples), self._sample_rate // 2, mode="constant")
        onset = recording.start + int(energy.argmax()) / self._sample_rate - _PEAK_SPAN_SECONDS / 2
        return self._encode_labelled_span(recording, onset, onset + _PEAK_SPAN_SECONDS)

    def _encode_sound(self, sound: Recording) -> Example:
        seconds = min(sound.seconds, _MAX_EXCERPT_SECONDS)
        features = self.get_span_encoder(sound).encode_span(0, seconds)
        return Example(features, frozenset({sound.events[0].label}), sound.group)

    def _encode_mixture(self, sound: Recording, is_narrowband: bool = False) -> Example | None:
        rate, config = self._sample_rate, replace(self._mixing, event_share=1.0)
        seconds = min(sound.seconds, _MAX_EXCERPT_SECONDS) + _BACKGROUND_SECONDS
        mixer = Mixer(replace(self._corpus, sounds=(sound,)), config, self._domain)
        sample_count = round(max(seconds, self._model.window_seconds) * rate)
        samples, events = mixer.create_mixture(sample_count, self._rng)
        if not events:
            return None
        if is_narrowband:
            samples = soxr.resample(soxr.resample(samples, 2, 1), 1, 2)
        encoder = SpanEncoder(self._model, create_array_reader(samples), rate)
        features = encoder.encode_span(events[0].onset, events[0].offset)
        return Example(features, frozenset({events[0].label}), sound.group)

    def _encode_noise(self, seconds: float, group: str) -> Example:
        samples = self._domain.sample_noise(round(seconds * self._sample_rate), self._rng)
        encoder = SpanEncoder(self._model, create_array_reader(samples), self._sample_rate)
        return Example(encoder.encode_span(0, seconds), frozenset(), group)


def _contains(excerpt: Recording, event: Event) -> bool:
    overlap = min(event.offset, excerpt.end) - max(event.onset, excerpt.start)
    return 2 * overlap >= min(event.offset - event.onset, excerpt.seconds, _MAX_REQUIRED_SECONDS)
