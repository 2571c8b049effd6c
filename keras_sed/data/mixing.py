"""Mixtures of a soundbank's sounds and backgrounds, with exact strong labels.

A `Mixer` creates one mixture at a time, in memory. `mix` writes a set of them to a directory.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import numpy as np
import soundfile
from numpy.random import Generator

from keras_sed import labels, recipes
from keras_sed.audio import measure_levels
from keras_sed.data import discovery, splits
from keras_sed.data.audio_cache import AudioCache
from keras_sed.data.corpus import Corpus, Recording
from keras_sed.data.mixing_domains import MixingDomain, WaveformDomain
from keras_sed.data.provenance import MixtureEntry, write_mixture_manifest
from keras_sed.data.synthesis import NoiseGenerator
from keras_sed.errors import InputError
from keras_sed.events import Event, EventTable
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.recipes import Mixing
from keras_sed.types import FloatArray, PathLike

SplitPart: TypeAlias = Literal["all", "train", "validation"]

MAX_MIXTURE_SECONDS = 3600
_MAX_PLACEMENT_ATTEMPTS = 10
# An event's level is relative to the background under it, but to no less than this much below the
# background's mean, so that an event in a quiet passage stays audible.
_MIN_REFERENCE_LEVEL_DB = -10.5
# The reference level of a silent background, relative to full scale.
_SILENCE_REFERENCE_LEVEL_DB = -30.5


class Mixer:
    """Creates mixtures that depend only on the corpus, the config and a random generator."""

    def __init__(self, corpus: Corpus, config: Mixing, domain: MixingDomain) -> None:
        self._config = config
        self._domain = domain
        self._sounds_by_class: dict[str, list[Recording]] = defaultdict(list)
        for sound in corpus.sounds:
            self._sounds_by_class[sound.events[0].label].append(sound)
        # Negatives are backgrounds too, or the model would learn that their site has no events.
        negatives = (recording for recording in corpus.recordings if recording.is_negative)
        self._backgrounds = (*corpus.backgrounds, *negatives)
        # Longer backgrounds have more variety, but one long file must not dominate.
        weights = np.sqrt([background.seconds for background in self._backgrounds])
        self._cumulative_weights = weights.cumsum()

    def create_mixture(
        self, step_count: int, rng: Generator, *, crop_events: bool = False
    ) -> tuple[FloatArray, list[Event]]:
        """Return a signal of `step_count` steps, and its events. Every class is equally likely.

        With `crop_events`, the signal is a window on a longer mixture: events may be cut off at
        its ends, and it may have none. An event's `filename` is the group of its sound.
        """
        config, domain = self._config, self._domain
        is_noise = not self._backgrounds or rng.random() < config.synthetic_share
        if is_noise:
            background = domain.sample_noise(step_count, rng)
        else:
            background = self._create_background(step_count, rng)
        min_reference_level = self._compute_min_reference_level(background)
        mixture = background.copy()
        events: list[Event] = []
        sounds: list[FloatArray] = []
        spans: list[slice] = []
        for _ in range(self._sample_event_count(step_count, rng, is_noise, crop_events)):
            label, group, sound = self._sample_sound(step_count, rng)
            start = self._sample_start(label, len(sound), step_count, events, rng, crop_events)
            sound_level = domain.compute_level(sound)
            if start is None or not sound_level:
                continue
            span = slice(max(start, 0), min(start + len(sound), step_count))
            reference_level = max(domain.compute_level(background[span]), min_reference_level)
            ratios_db = config.event_to_background_db
            ratio = domain.compute_gain(ratios_db[rng.integers(len(ratios_db))])
            if label in config.sustained and rng.random() < 0.5:
                # A machine that develops a fault is no louder: the sound replaces the background.
                mixture[span] -= background[span]
                background[span] = 0
                ratio = 1.0
            gain = ratio * reference_level / sound_level
            mixture[span] += gain * sound[span.start - start : span.stop - start]
            sounds.append(sound)
            spans.append(span)
            rate = domain.steps_per_second
            events.append(Event(span.start / rate, span.stop / rate, label, filename=group))
        silence_level = domain.compute_gain(_SILENCE_REFERENCE_LEVEL_DB)
        background_level = domain.compute_level(background) or silence_level
        domain.augment_mixture(mixture, sounds, spans, background_level, rng)
        return domain.finalize_mixture(mixture, rng), sorted(events, key=lambda event: event.onset)

    def _compute_min_reference_level(self, background: FloatArray) -> float:
        domain = self._domain
        level = domain.compute_gain(_MIN_REFERENCE_LEVEL_DB) * domain.compute_level(background)
        return level or domain.compute_gain(_SILENCE_REFERENCE_LEVEL_DB)

    def _sample_event_count(
        self, step_count: int, rng: Generator, is_noise: bool, crop_events: bool
    ) -> int:
        config = self._config
        mean_count = config.events_per_minute * step_count / self._domain.steps_per_second / 60
        event_count = max(rng.poisson(mean_count), 0 if crop_events else 1)
        event_probability = config.event_share
        if is_noise and crop_events:
            # After normalisation, noise alone differs from noise next to an event. Train on both.
            event_probability = min(event_probability, 0.5)
        return event_count if rng.random() < event_probability else 0

    def _sample_sound(self, step_count: int, rng: Generator) -> tuple[str, str, FloatArray]:
        """Return a random class, and the group and signal of one sound, looped if sustained."""
        label = list(self._sounds_by_class)[rng.integers(len(self._sounds_by_class))]
        examples = self._sounds_by_class[label]
        source = examples[rng.integers(len(examples))]
        sound = self._domain.sample_sound(source, step_count, rng)
        if label in self._config.sustained:
            sound = _repeat_to_length(sound, step_count, rng)
        return label, source.group, sound

    def _sample_start(
        self,
        label: str,
        sound_steps: int,
        mixture_steps: int,
        events: list[Event],
        rng: Generator,
        crop_events: bool,
    ) -> int | None:
        """Return a start step at which a sound conflicts with none of `events`; or else `None`."""
        config, rate = self._config, self._domain.steps_per_second
        max_overhang = sound_steps // 3 if crop_events else 0
        if label in config.sustained:  # Such a sound usually fills the whole clip.
            max_overhang = 0 if rng.random() < 0.6 else sound_steps * 9 // 10
        exclusive_events = [
            event for event in events if event.label == label or not config.polyphonic
        ]
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            start = int(rng.integers(-max_overhang, mixture_steps - sound_steps + max_overhang + 1))
            onset, offset = start / rate, (start + sound_steps) / rate
            if all(
                offset + config.gap_seconds <= event.onset
                or event.offset + config.gap_seconds <= onset
                for event in exclusive_events
            ):
                return start
        return None

    def _create_background(self, step_count: int, rng: Generator) -> FloatArray:
        """Return a recorded background, at random with a second one and with clutter added."""
        background = self._sample_background(step_count, rng)
        level = self._domain.compute_level(background)
        if rng.random() < self._config.second_background_share:
            second_background = self._sample_background(step_count, rng)
            background += self._scale_to_level(second_background, level, rng.uniform(-10, 0))
        if rng.random() < self._config.clutter_share:
            # Decaying bursts of other backgrounds, so that not every transient is an event.
            for _ in range(rng.integers(1, 4)):
                burst_steps = math.ceil(step_count * 0.02 * 20 ** rng.random())
                burst = self._sample_background(burst_steps, rng)
                burst = self._scale_to_level(burst, level, rng.uniform(-5, 10))
                final_gain = self._domain.compute_gain(rng.uniform(-20, 0))
                envelope = np.geomspace(1, final_gain, burst_steps, dtype=np.float32)
                start = rng.integers(step_count - burst_steps + 1)
                background[start : start + burst_steps] += (burst.T * envelope).T
        return background

    def _sample_background(self, step_count: int, rng: Generator) -> FloatArray:
        weights = self._cumulative_weights
        recording = self._backgrounds[weights.searchsorted(rng.random() * weights[-1])]
        excerpt = self._domain.sample_background(recording, step_count, rng)
        return _repeat_to_length(excerpt, step_count, rng)

    def _scale_to_level(self, signal: FloatArray, level: float, offset_db: float) -> FloatArray:
        """Return `signal` scaled to `offset_db` above `level`."""
        target_level = self._domain.compute_gain(offset_db) * level
        return signal * (target_level / (self._domain.compute_level(signal) or 1.0))


def list_source_groups(events: Sequence[Event], classes: Sequence[str]) -> list[str]:
    """Return the group of each class's sound in a mixture with these `events`.

    An absent class gets the group of the first sound, which is the likely cause of its detections.
    """
    group_by_class = {event.label: event.filename for event in events}
    return [group_by_class.get(label, events[0].filename if events else "") for label in classes]


def create_plain_mixer(corpus: Corpus, config: Mixing, sample_rate: int) -> Mixer:
    """Return a waveform mixer that applies no augmentation to sounds and backgrounds."""
    return _create_mixer(corpus, config, AudioCache(corpus, sample_rate))


def mix(
    soundbank: PathLike,
    out: PathLike,
    *,
    count: int,
    seconds: float = 30.0,
    part: SplitPart = "all",
    recipe: recipes.Recipe | PathLike = "adamd",
    seed: int = 0,
    **settings: Any,
) -> EventTable:
    """Mix a soundbank's sounds and backgrounds into a strongly labelled data set.

    The mixtures go to `out/audio/`, and their events to `out/labels.tsv`. Each mixture draws from
    one side of the soundbank's split, and `out/mixtures.provenance` lists its sources, so that
    `train` can split the set without a leak.

    Args:
        soundbank: A directory with `events/<class>/` and, optionally, `backgrounds/`.
        out: The output directory, which must be new or empty.
        count: The number of mixtures.
        seconds: The duration of each mixture, from 0.1 to 3600.
        part: `"train"` or `"validation"` uses only that side of the split, so that two sets share
            no source. `"all"` uses both.
        recipe: A recipe, its name or its file. It sets the sample rate and the mixing.
        seed: The random seed of the mixtures. The recipe's `split_seed` sets the split.
        settings: Overrides of the recipe, such as `events_per_minute=12`.

    Returns:
        The events of all mixtures, as written to `out/labels.tsv`.

    Raises:
        InputError: If an argument is out of range, or the soundbank has no sounds for `part`.

    Example:
        ```python
        references = keras_sed.data.mix("sounds/", "test/", count=20, part="validation")
        ```
    """
    if count < 1 or not 0.1 <= seconds <= MAX_MIXTURE_SECONDS:
        raise InputError(
            f"count must be at least 1, and seconds 0.1 to {MAX_MIXTURE_SECONDS}; "
            f"got {count} and {seconds}"
        )
    if part not in get_args(SplitPart):
        raise InputError(f"part must be {' or '.join(get_args(SplitPart))}; got {part!r}")
    recipe = recipes.load(recipe, settings)
    check_output_path(Path(out), is_directory=True)
    corpus = discovery.load_corpus([soundbank], recipe.reading, use_unlabelled=False)
    corpus.require_examples()
    training, validation = _split_soundbank(corpus, recipe, part)
    if not (validation if part == "validation" else training).sounds:
        raise InputError(f"{soundbank} has no sounds in events/<class>/ for the part {part!r}")
    sample_rate = recipe.features.sample_rate
    audio_cache = _TrackingAudioCache([*training, *validation], sample_rate)
    training_mixer = _create_mixer(training, recipe.mixing, audio_cache)
    validation_mixer = _create_mixer(validation, recipe.mixing, audio_cache)
    group_ids = _compute_group_ids(corpus)

    filenames = [f"mixture_{index:0{len(str(count - 1))}}.wav" for index in range(count)]
    events, manifest = [], []
    with write_atomically(Path(out), is_directory=True) as output_directory:
        (output_directory / "audio").mkdir()
        for index, filename in enumerate(filenames):
            is_validation = part == "validation"
            if part != "validation" and validation.sounds:
                is_validation = _is_validation_index(index, recipe.training.validation_share)
            mixer = validation_mixer if is_validation else training_mixer
            rng = np.random.default_rng([seed, get_args(SplitPart).index(part), index])
            audio_cache.read_recordings.clear()
            samples, mixture_events = mixer.create_mixture(round(seconds * sample_rate), rng)
            path = output_directory / "audio" / filename
            fingerprint = _write_mixture(path, samples, sample_rate)
            sources = {
                span._replace(group_id=span.group_id or group_ids.get(source, ""))
                for source in audio_cache.read_recordings
                for span in source.audio_spans
            }
            manifest.append(MixtureEntry(path.stem, fingerprint, tuple(sorted(sources))))
            events += [event.with_names(filename=filename) for event in mixture_events]
        table = EventTable(events, filenames)
        (output_directory / "labels.tsv").write_text(labels.to_text(table), encoding="utf-8")
        write_mixture_manifest(output_directory, manifest)
    return table


class _TrackingAudioCache(AudioCache):
    """An `AudioCache` that adds each recording that it reads to `read_recordings`."""

    def __init__(self, recordings: Iterable[Recording], sample_rate: int) -> None:
        super().__init__(recordings, sample_rate)
        self.read_recordings: set[Recording] = set()

    def read_samples(
        self, recording: Recording, start_sample: int, sample_count: int
    ) -> FloatArray:
        self.read_recordings.add(recording)
        return super().read_samples(recording, start_sample, sample_count)


def _repeat_to_length(signal: FloatArray, step_count: int, rng: Generator) -> FloatArray:
    """Return a copy of `step_count` steps. A shorter `signal` is looped from a random step."""
    start = rng.integers(len(signal)) if len(signal) < step_count else 0
    if start:
        signal = np.roll(signal, -start, 0)
    return np.resize(signal, (step_count, *signal.shape[1:]))


def _create_mixer(corpus: Corpus, config: Mixing, audio_cache: AudioCache) -> Mixer:
    config = config.disable_augmentation()
    noise_generator = NoiseGenerator(corpus, config, audio_cache)
    return Mixer(corpus, config, WaveformDomain(audio_cache, config, noise_generator))


def _split_soundbank(
    corpus: Corpus, recipe: recipes.Recipe, part: SplitPart
) -> tuple[Corpus, Corpus]:
    """Return the sources of the training mixtures and those of the validation mixtures."""
    training, validation = splits.split_for_recipe(corpus, recipe)
    if part == "train":  # Split again, so that `train` can also validate on this set alone.
        return splits.split_for_recipe(training, recipe)
    return training, validation


def _is_validation_index(index: int, validation_share: float) -> bool:
    """Spread validation mixtures evenly from index 1, so that any two or more can be split."""
    return math.ceil(index * validation_share) > math.ceil((index - 1) * validation_share)


def _compute_group_ids(corpus: Corpus) -> dict[Recording, str]:
    """Identify each whole file's component by its lowest fingerprint, which reveals no name."""
    components = splits.find_components(corpus)
    group_ids: dict[Hashable, str] = {}
    for recording in sorted(corpus, key=lambda recording: recording.fingerprint):
        if recording.fingerprint:
            group_ids.setdefault(components[recording], recording.fingerprint)
    return {recording: group_ids.get(components[recording], "") for recording in corpus}


def _write_mixture(path: Path, samples: FloatArray, sample_rate: int) -> str:
    """Write a 24-bit WAV file, and return the fingerprint of its quantised samples."""
    with path.open("wb") as file:
        soundfile.write(file, samples, sample_rate, "PCM_24", format="WAV")
    return measure_levels(path).fingerprint
