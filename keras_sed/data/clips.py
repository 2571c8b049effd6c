"""Fixed-length training examples with their targets: segments of recordings, and mixtures."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from keras_sed.audio.spectrum import MelPower
from keras_sed.data.audio_cache import AudioCache
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.data.mixing import Mixer, list_source_groups
from keras_sed.data.mixing_domains import MelDomain, WaveformDomain
from keras_sed.data.reviews import add_implied_negatives, has_only_marks
from keras_sed.data.synthesis import NoiseGenerator
from keras_sed.errors import InputError
from keras_sed.events import Event, encode_frame_targets
from keras_sed.labels.partial import AnnotatedRegions, compute_annotation_mask, is_explicit_negative
from keras_sed.models import LogMel
from keras_sed.models.losses import Targets
from keras_sed.recipes import Recipe
from keras_sed.recipes.config import CLIP_KINDS, ClipKind
from keras_sed.types import FloatArray

MAX_VALIDATION_SEGMENTS = 1024
# A weak recording that exceeds a clip by at most this fraction is truncated to one clip.
MAX_WEAK_OVERRUN = 0.05
# A longer one is a bag of clips, which share its tags and go in one batch. This bounds its size.
MAX_BAG_CLIPS = 16
# In clips. The overlap covers the random shift of `MelDomain.sample_segment`, leaving no gaps.
_BAG_STEP = 0.75
# Inference pads the end of a recording with silence, so this fraction of mixtures is padded too.
_SHORTENED_MIXTURE_FRACTION = 0.1
# With mixtures, this stops a few oversampled segments from filling half of an epoch.
_MAX_SEGMENT_REPEATS = 20
# Review marks are sparse, so their segments are oversampled to only this ratio to the mixtures.
_REVIEW_SEGMENTS_PER_MIXTURE = 1 / 3


@dataclass(frozen=True)
class Clip:
    """One training example.

    Attributes:
        signal: Zero-padded samples; or with `Mixing.spectral`, mel power shaped `(frames, mels)`.
        targets: Its targets, as NumPy arrays without the batch axis.
    """

    signal: FloatArray
    targets: Targets


class _LabelledSignal(NamedTuple):
    """A clip's signal before padding, with its labels timed from the start of the clip."""

    signal: FloatArray
    events: Sequence[Event] = ()
    annotated_regions: AnnotatedRegions = None


class _Segment(NamedTuple):
    """The position of a clip in a recording.

    Attributes:
        recording: The whole recording.
        start_sample: The start of the clip, from `recording.start`.
        kind: Whose share of a batch the clip counts towards.
        excerpt: `recording` cropped to the clip, before augmentation.
        recording_id: Above 0 for the clips of a bag.
    """

    recording: Recording
    start_sample: int
    kind: ClipKind
    excerpt: Recording
    recording_id: int = 0

    @property
    def has_explicit_negative(self) -> bool:
        return any(map(is_explicit_negative, self.excerpt.checked or ()))

    @property
    def has_annotated_region(self) -> bool:
        return self.excerpt.checked != ()


class ClipSampler:
    """The clips of one epoch, computed on demand: first the segments, then the mixtures.

    A weak recording that is longer than a clip is a multiple-instance *bag*: its absent classes
    are known in every clip, and its tags only for the clips together.

    Args:
        corpus: The recordings.
        recipe: The features, the mixing and the size of an epoch.
        training: Whether the clips are augmented and oversampled for training.
        previous: A sampler with the same `recipe` and `training`, whose cached audio and spectra
            this one takes over.

    Attributes:
        kinds: Each clip's kind, as an index into `CLIP_KINDS`.
    """

    def __init__(
        self,
        corpus: Corpus,
        recipe: Recipe,
        *,
        training: bool,
        previous: "ClipSampler | None" = None,
    ) -> None:
        config, features, mixing = recipe.training, recipe.features, recipe.mixing
        reviewed_paths = {recording.path for recording in filter(has_only_marks, corpus.recordings)}
        if training:
            corpus = add_implied_negatives(corpus, features.exact_hop_seconds, mixing.sustained)
        self._classes = corpus.classes
        self._features = features
        self._training = training
        self._seed = config.split_seed
        # Only this decoder interpolates between frames. The papers' recipes use the other.
        self._has_fractional_targets = recipe.calibration.decoder == "events"
        self._uses_fresh_mixtures = training and config.fresh_mixtures
        audio_cache = previous._audio_cache if previous else AudioCache((), features.sample_rate)
        audio_cache.set_recordings(corpus)
        self._audio_cache: AudioCache = audio_cache
        front_end = LogMel(features)
        self._mel_power = MelPower(features, front_end.window, front_end.filterbank)

        self._segments = self._list_segments(corpus, config.clip_step if training else 1.0)
        self._indices_by_recording: dict[int, list[int]] = {}
        for index, segment in enumerate(self._segments):
            if segment.recording_id:
                self._indices_by_recording.setdefault(segment.recording_id, []).append(index)

        mixture_count = config.mixtures_per_epoch if training else config.validation_mixtures
        if not training:
            event_share = config.validation_event_share
            mixing = replace(mixing.disable_augmentation(), event_share=event_share)
        noise_generator = NoiseGenerator(corpus, mixing, audio_cache)
        self._mel_domain: MelDomain | None = previous._mel_domain if previous else None
        if mixing.spectral:
            self._mel_domain = self._mel_domain or MelDomain(
                audio_cache, mixing, noise_generator, features, self._mel_power
            )
            review_segments: list[_Segment] = []
            if corpus.sounds:
                self._segments, review_segments = _partition_reviews(self._segments, reviewed_paths)
            self._segments = _balance_segments(
                self._segments, mixture_count, has_mixtures=bool(corpus.sounds)
            ) + _repeat_review_segments(review_segments, mixture_count)
        domain = self._mel_domain or WaveformDomain(audio_cache, mixing, noise_generator)
        self._mixer = Mixer(corpus, mixing, domain)
        self._steps_per_frame = 1 if mixing.spectral else features.hop_samples
        self._noise_probability = mixing.synthetic_share / 2

        kinds = [segment.kind for segment in self._segments]
        if corpus.sounds:
            kinds += ["strong"] * mixture_count
        if training and not kinds:
            raise InputError("the data has no labelled audio of these classes")
        self.kinds = np.array([CLIP_KINDS.index(kind) for kind in kinds], int)

    def __len__(self) -> int:
        return len(self.kinds)

    @property
    def has_bags(self) -> bool:
        """Whether any weak recording is longer than a clip."""
        return bool(self._indices_by_recording)

    def get_bag(self, index: int) -> list[int]:
        """Return the indices of all clips of the bag that clip `index` is in; or none."""
        return self._indices_by_recording.get(self._get_recording_id(index), [])

    def get_source(self, index: int) -> tuple[Recording, float] | None:
        """Return the recording of clip `index`, and its start in seconds from `recording.start`.

        The start is exact only without `Mixing.spectral`. A mixture has no source.
        """
        if index >= len(self._segments):
            return None
        segment = self._segments[index]
        return segment.recording, segment.start_sample / self._features.sample_rate

    def list_source_groups(self, index: int) -> list[str]:
        """Return the group of the audio that validation clip `index` has for each class."""
        if source := self.get_source(index):
            return [source[0].group] * len(self._classes)
        step_count = self._features.clip_frames * self._steps_per_frame
        mixture = self._create_mixture(step_count, self._create_rng(index, draw=0))
        return list_source_groups(mixture.events, self._classes)

    def get_example(self, index: int, draw: int) -> Clip:
        """Compute clip `index`.

        In training with `fresh_mixtures`, the random integer `draw` seeds its mixing and
        augmentation. Otherwise `draw` is ignored, and the clip is always the same.
        """
        rng = self._create_rng(index, draw)
        step_count = self._features.clip_frames * self._steps_per_frame
        if index < len(self._segments):
            example = self._read_segment(self._segments[index], rng)
        else:
            example = self._create_mixture(step_count, rng)
        padded_signal = np.zeros((step_count, *example.signal.shape[1:]), np.float32)
        padded_signal[: len(example.signal)] = example.signal
        kind = CLIP_KINDS[self.kinds[index]]
        targets = self._encode_targets(example, kind, self._get_recording_id(index))
        return Clip(padded_signal, targets)

    def compute_mel_power(self, signal: FloatArray) -> FloatArray:
        """Convert a `Clip.signal` to mel power, shaped `(frames, mels)`."""
        return signal if self._mel_domain else self._mel_power(signal)

    def _create_rng(self, index: int, draw: int) -> Generator:
        bag = self.get_bag(index)
        clip_seed = bag[0] if bag else index  # The clips of a bag get the same augmentation.
        draw_seed = abs(draw) if self._uses_fresh_mixtures else 0
        return np.random.default_rng([self._seed, self._training, clip_seed, draw_seed])

    def _get_recording_id(self, index: int) -> int:
        return self._segments[index].recording_id if index < len(self._segments) else 0

    def _encode_targets(
        self, example: _LabelledSignal, kind: ClipKind, recording_id: int
    ) -> Targets:
        """Return one clip's targets. A nonzero `recording_id` marks a clip of a bag.

        The tags of such a clip go in `recording_tags` instead of `weak`.
        """
        frame_count, hop_seconds = self._features.clip_frames, self._features.exact_hop_seconds
        unpadded_frame_count = len(example.signal) // self._steps_per_frame
        present = (np.arange(frame_count) < unpadded_frame_count).astype(np.float32)
        strong = present[:, None] * encode_frame_targets(
            example.events,
            self._classes,
            frame_count=frame_count,
            hop_seconds=hop_seconds,
            fractional=self._has_fractional_targets and kind != "weak",
        )
        tags = strong.max(0).round()
        if kind == "weak":  # Only the frames of its absent classes are known.
            class_mask = 1 - tags
        elif kind == "unlabelled":
            class_mask = np.zeros_like(tags)
        else:
            class_mask = np.ones_like(tags)
        mask = np.outer(present, class_mask)
        regions = example.annotated_regions
        if regions is not None:
            annotation_mask = compute_annotation_mask(
                regions, self._classes, frame_count=frame_count, hop_seconds=hop_seconds
            )
            mask *= np.maximum(annotation_mask, np.ceil(strong))
        return Targets(
            strong=strong * mask,
            mask=mask,
            weak=np.zeros_like(tags) if recording_id else tags,
            present=present,
            untimed=np.float32(kind == "weak"),
            recording_id=np.float32(recording_id),
            recording_tags=tags if recording_id else np.zeros_like(tags),
        )

    def _create_mixture(self, step_count: int, rng: Generator) -> _LabelledSignal:
        if self._training and rng.random() < _SHORTENED_MIXTURE_FRACTION:
            step_count = int(rng.integers(step_count // 8, step_count))
        signal, events = self._mixer.create_mixture(step_count, rng, crop_events=self._training)
        return _LabelledSignal(signal, events)

    def _read_segment(self, segment: _Segment, rng: Generator) -> _LabelledSignal:
        """Read `segment`, which is augmented only in the mel domain."""
        features, recording, start_sample = self._features, segment.recording, segment.start_sample
        if not self._mel_domain:
            samples = self._audio_cache.read_samples(recording, start_sample, features.clip_samples)
            return _attach_labels(samples, segment.excerpt)
        if rng.random() < self._noise_probability:  # Recordings rarely contain only hiss or hum.
            return _LabelledSignal(self._mel_domain.sample_noise(features.clip_frames, rng))
        sample_count = self._audio_cache.get_sample_count(recording)
        # `sample_segment` clamps these starts, which pins a bag's outer clips to the ends.
        if segment.recording_id and start_sample == 0:
            start_sample = -sample_count
        elif segment.recording_id and start_sample + features.clip_samples >= sample_count:
            start_sample = sample_count
        mel_segment = self._mel_domain.sample_segment(
            recording, start_sample, rng, keep_whole=segment.kind == "weak"
        )
        excerpt = self._crop_to_clip(recording, mel_segment.start_seconds, mel_segment.speed)
        return _attach_labels(mel_segment.power, excerpt, mel_segment.speed)

    def _crop_to_clip(
        self, recording: Recording, start_seconds: float, speed: float = 1.0
    ) -> Recording:
        """Crop `recording` to the span that one clip covers from `start_seconds`, at `speed`."""
        start = recording.start + start_seconds
        return recording.crop(start, start + speed * self._features.clip_seconds)

    def _list_segments(self, corpus: Corpus, step: float) -> list[_Segment]:
        """List the strong, negative, weak and unlabelled segments, `step` clips apart."""
        with_events = (recording for recording in corpus.recordings if recording.events)
        without_events = (recording for recording in corpus.recordings if not recording.events)
        strong_segments = [
            segment
            for segment in self._split_recordings(with_events, "strong", step)
            + self._split_recordings(without_events, "negative", step)
            if segment.excerpt.events or segment.has_annotated_region
        ]
        bags = [
            self._split_weak_recording(recording, recording_id)
            for recording_id, recording in enumerate(corpus.weak, 1)
        ]
        if not self._training:
            strong_segments = _subsample_segments(strong_segments, self._seed)
            bags = _subsample_bags(bags, self._seed)
        weak_segments = [segment for bag in bags for segment in bag]
        unlabelled_segments = self._split_recordings(corpus.unlabelled, "unlabelled", step)
        return strong_segments + weak_segments + unlabelled_segments

    def _split_recordings(
        self, recordings: Iterable[Recording], kind: ClipKind, step: float
    ) -> list[_Segment]:
        """Cover each recording with segments that start `step` clips apart."""
        features, segments = self._features, []
        stride_samples = max(round(step * features.clip_frames), 1) * features.hop_samples
        for recording in recordings:
            excess_samples = self._audio_cache.get_sample_count(recording) - features.clip_samples
            for index in range(1 + math.ceil(max(excess_samples, 0) / stride_samples)):
                start_sample = stride_samples * index
                excerpt = self._crop_to_clip(recording, start_sample / features.sample_rate)
                segments.append(_Segment(recording, start_sample, kind, excerpt))
        return segments

    def _split_weak_recording(self, recording: Recording, recording_id: int) -> list[_Segment]:
        """Return one segment if the weak `recording` fits in a clip, and otherwise its bag."""
        segments = self._split_recordings([recording], "weak", _BAG_STEP)
        max_sample_count = self._features.clip_samples * (1 + MAX_WEAK_OVERRUN)
        if self._audio_cache.get_sample_count(recording) <= max_sample_count:
            return segments[:1]
        if len(segments) > MAX_BAG_CLIPS:
            segments = self._select_salient_segments(segments)
        return [segment._replace(recording_id=recording_id) for segment in segments]

    def _select_salient_segments(self, segments: list[_Segment]) -> list[_Segment]:
        """Return the `MAX_BAG_CLIPS` segments of one recording that are likeliest to hold events.

        Salience is the largest ratio, in any mel band, of a segment's peak power to the median
        of all segments' peaks.
        """
        clip_samples, peaks = self._features.clip_samples, []
        for segment in segments:
            samples = self._audio_cache.read_samples(
                segment.recording, segment.start_sample, clip_samples
            )
            peaks.append(self._mel_power(np.pad(samples, (0, clip_samples - len(samples)))).max(0))
        salience = (np.array(peaks) / (np.median(peaks, axis=0) + 1e-12)).max(1)
        ranking = np.argsort(-salience, kind="stable")
        return [segments[index] for index in sorted(ranking[:MAX_BAG_CLIPS])]


def _attach_labels(signal: FloatArray, excerpt: Recording, speed: float = 1.0) -> _LabelledSignal:
    """Pair `signal` with the labels of `excerpt`, in the time of a clip that plays at `speed`."""

    def convert_to_clip_time(events: Iterable[Event]) -> tuple[Event, ...]:
        start = excerpt.start
        return tuple(
            Event((event.onset - start) / speed, (event.offset - start) / speed, event.label)
            for event in events
        )

    regions = None if excerpt.checked is None else convert_to_clip_time(excerpt.checked)
    return _LabelledSignal(signal, convert_to_clip_time(excerpt.events), regions)


def _balance_segments(
    segments: list[_Segment], target_count: int, *, has_mixtures: bool
) -> list[_Segment]:
    """Oversample the segments with events to about `target_count`. Each repeat is augmented anew.

    Segments without events become negative, so that rare events fill their share of a batch. So do
    those with an explicit negative. With mixtures, those that have events but no annotated region
    are not repeated, or the model would learn their background.
    """
    segments = [
        segment._replace(kind="negative")
        if segment.kind == "strong"
        and (not segment.excerpt.events or segment.has_explicit_negative)
        else segment
        for segment in segments
    ]
    repeated_segments = [segment for segment in segments if segment.kind in ("strong", "weak")]
    if has_mixtures:
        repeated_segments = [
            segment for segment in repeated_segments if segment.has_annotated_region
        ]
    elif not repeated_segments:  # Fine-tuning data may consist of rejected detections only.
        repeated_segments = [segment for segment in segments if segment.kind == "negative"]
    repeat_count = target_count // max(len(repeated_segments), 1)
    if has_mixtures:
        repeat_count = min(repeat_count, _MAX_SEGMENT_REPEATS)
    return segments + repeated_segments * (repeat_count - 1)


def _partition_reviews(
    segments: list[_Segment], reviewed_paths: set[Path]
) -> tuple[list[_Segment], list[_Segment]]:
    """Return the segments without review marks, and those with them."""
    other_segments: list[_Segment] = []
    review_segments: list[_Segment] = []
    for segment in segments:
        is_review = segment.kind != "weak" and segment.recording.path in reviewed_paths
        (review_segments if is_review else other_segments).append(segment)
    return other_segments, review_segments


def _repeat_review_segments(segments: list[_Segment], mixture_count: int) -> list[_Segment]:
    """Oversample confirmed and rejected marks equally, in the mixtures' share of a batch.

    As negative clips, a few rejections would recur in every batch, and suppress true events too.
    """
    repeat_count = round(_REVIEW_SEGMENTS_PER_MIXTURE * mixture_count / max(len(segments), 1))
    strong_segments = [segment._replace(kind="strong") for segment in segments]
    return strong_segments * min(max(repeat_count, 1), _MAX_SEGMENT_REPEATS)


def _subsample_segments(segments: list[_Segment], seed: int) -> list[_Segment]:
    """Select `MAX_VALIDATION_SEGMENTS` at random, reserving up to half for those with events."""
    order = np.random.default_rng(seed).permutation(len(segments)).tolist()
    event_indices = (index for index in order if segments[index].excerpt.events)
    ranking = dict.fromkeys([*islice(event_indices, MAX_VALIDATION_SEGMENTS // 2), *order])
    return [segments[index] for index in islice(ranking, MAX_VALIDATION_SEGMENTS)]


def _subsample_bags(bags: list[list[_Segment]], seed: int) -> list[list[_Segment]]:
    """Select whole bags at random, with at most `MAX_VALIDATION_SEGMENTS` clips in total."""
    order = np.random.default_rng(seed).permutation(len(bags))
    clip_counts = np.cumsum([len(bags[index]) for index in order])
    return [bags[index] for index in order[clip_counts <= MAX_VALIDATION_SEGMENTS]]
