"""Automatic choice of a recipe's `from_data` settings, from statistics of each class's examples."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Any, TypeAlias

from keras_sed import recipes
from keras_sed.data.class_statistics import ClassStatistics, compute_class_statistics
from keras_sed.data.corpus import Corpus
from keras_sed.data.points import convert_points_to_spans
from keras_sed.errors import InputError
from keras_sed.evaluation.protocols import choose_collar_seconds
from keras_sed.labels.names import normalize_name
from keras_sed.recipes import Recipe

logger = logging.getLogger(__name__)

# The candidates, each from the cheapest to the most expensive.
SAMPLE_RATES = (16_000, 32_000, 48_000, 96_000, 192_000, 256_000, 384_000, 500_000)
HOPS_SECONDS = (0.02, 0.01, 0.005, 0.0025, 0.00125, 0.000625)
# Resampling attenuates frequencies above this fraction of the sample rate.
_PASSBAND_FRACTION = 0.47
# The bands extend beyond the classes by these factors, for other individuals and for harmonics.
_LOW_MARGIN, _HIGH_MARGIN, _HARMONICS_MARGIN = 2.5, 1.7, 4.0
_MIN_UPPER_EDGE_HZ = 1000
# The upper edge of the default bands at 16 kHz. Harmonics above it add little.
_WIDEBAND_HZ = 7600
# Below this upper edge, a short window has too few FFT bins for more bands.
_NARROWBAND_HZ, _NARROWBAND_MELS = 4000, 32
_LOW_SAMPLE_RATE = 8000
# Less audio than this is memorized in minutes. With more, extra augmentation only slows learning.
_SCARCE_AUDIO_SECONDS = 300
_SCARCE_TEMPO_OCTAVES, _SCARCE_NOISE_FLOOR_DB = 0.5, 15
_MIN_SOUNDS_PER_CLASS = 10
_MAX_CLIP_FRAMES = 1024
CLIP_FRAME_MULTIPLE = 64
_YAMNET_MAX_HZ = 7500
_YAMNET_MIN_EVENT_SECONDS = 0.16

_StatisticsByClass: TypeAlias = Mapping[str, ClassStatistics]


def configure_from_data(recipe: Recipe, corpus: Corpus) -> tuple[Recipe, Corpus]:
    """Choose the settings that `recipe.from_data` lists.

    Returns:
        The completed recipe; and `corpus`, in which tags of sustained classes are strong labels.

    Raises:
        InputError: If `recipe.mixing.sustained` names a class that `corpus` does not have.
    """
    if recipe.from_data:
        recipe = _choose_settings(recipe, convert_points_to_spans(corpus))
    spellings = {normalize_name(name): name for name in corpus.classes}
    unknown_classes = [
        name for name in recipe.mixing.sustained if normalize_name(name) not in spellings
    ]
    if unknown_classes:
        raise InputError(
            f"sustained must name some of {', '.join(corpus.classes)}; got {unknown_classes}"
        )
    sustained = tuple(spellings[normalize_name(name)] for name in recipe.mixing.sustained)
    recipe = replace(recipe, mixing=replace(recipe.mixing, sustained=sustained))
    return recipe, _convert_sustained_tags(corpus, set(sustained))


def suits_yamnet_features(corpus: Corpus, recipe: Recipe) -> bool:
    """Return whether YAMNet's fixed features can replace those that `recipe` chooses for `corpus`.

    They cannot for a class beyond YAMNet's limits, or for classes that all lie in a narrow band.
    """
    corpus = convert_points_to_spans(corpus)
    statistics_by_class = compute_class_statistics(corpus)
    frequency_range = _choose_frequency_range(recipe, corpus, statistics_by_class)
    is_wideband = frequency_range.get("max_frequency_hz", math.inf) > _NARROWBAND_HZ
    return is_wideband and not any(map(_describe_yamnet_limit, statistics_by_class.values()))


def _choose_settings(recipe: Recipe, corpus: Corpus) -> Recipe:
    """Apply and log the `from_data` settings. Each stage depends on those before it."""
    statistics_by_class = compute_class_statistics(corpus)
    if recipe.features.style == "yamnet":
        _warn_of_yamnet_limits(statistics_by_class)
    all_settings: dict[str, Any] = {}

    def apply_settings(recipe: Recipe, candidates: dict[str, Any]) -> Recipe:
        settings: dict[str, Any] = {
            key: value for key, value in candidates.items() if key in recipe.from_data
        }
        all_settings.update(settings)
        return recipes.load(recipe, settings)

    resolution = _choose_frequency_range(recipe, corpus, statistics_by_class)
    resolution["hop_seconds"] = _choose_hop_seconds(
        recipe, corpus, statistics_by_class, resolution["sample_rate"]
    )
    recipe = apply_settings(recipe, resolution)
    recipe = apply_settings(recipe, _choose_clip_length(recipe, corpus, statistics_by_class))
    recipe = apply_settings(recipe, _choose_decoding(recipe, corpus, statistics_by_class))
    recipe = apply_settings(recipe, _choose_mixing(recipe, corpus, statistics_by_class))
    recipe = apply_settings(recipe, _choose_training(recipe, corpus))
    assignments = (
        f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in all_settings.items()
    )
    logger.info("Chosen from the data (--set changes any): %s", ", ".join(assignments))
    return recipe


def _choose_hop_seconds(
    recipe: Recipe, corpus: Corpus, statistics_by_class: _StatisticsByClass, sample_rate: int
) -> float:
    """Choose the longest hop that resolves the typical class well, and the shortest one at all."""
    class_statistics = statistics_by_class.values()
    durations = [statistics.median_seconds for statistics in class_statistics]
    event_seconds = [seconds for seconds in durations if seconds] or [math.inf]
    max_hop_seconds = min(
        min(event_seconds) / recipe.training.shortest_class_frames,
        median(event_seconds) / recipe.training.median_class_frames,
    )
    if any(
        statistics.median_seconds is None and not statistics.is_sustained
        for statistics in class_statistics
    ):
        # Tags give no durations, but high-pitched sounds are short. A clip must still be long
        # enough for a weak recording.
        hop_for_pitch = HOPS_SECONDS[0] * 48_000 / sample_rate
        hop_for_duration = 2 * _compute_long_weak_seconds(corpus) / _MAX_CLIP_FRAMES
        max_hop_seconds = min(max_hop_seconds, max(hop_for_pitch, hop_for_duration))
    return next((hop for hop in HOPS_SECONDS if hop <= max_hop_seconds), HOPS_SECONDS[-1])


def _choose_frequency_range(
    recipe: Recipe, corpus: Corpus, statistics_by_class: _StatisticsByClass
) -> dict[str, Any]:
    """Choose the mel bands that span the classes, and the lowest sample rate that holds them.

    Isolated sounds and tags keep the default bands. Isolated sounds do not show which other sounds
    the network must tell them from, and tags do not show which sound is the class.
    """
    features, class_statistics = recipe.features, statistics_by_class.values()
    min_sample_rate = max(
        min(statistics.rolloff_hz / _PASSBAND_FRACTION, statistics.max_sample_rate)
        for statistics in class_statistics
    )
    is_range_free = {"sample_rate", "min_frequency_hz", "max_frequency_hz"} <= {*recipe.from_data}
    if not (is_range_free and features.has_two_views) or corpus.sounds or corpus.weak:
        return {"sample_rate": _round_up_sample_rate(min_sample_rate)}

    rolloff_hz = max(statistics.rolloff_hz for statistics in class_statistics)
    harmonics_hz = min(_HARMONICS_MARGIN * rolloff_hz, _WIDEBAND_HZ)
    high_hz = max(_HIGH_MARGIN * rolloff_hz, harmonics_hz, _MIN_UPPER_EDGE_HZ)
    high_hz = min(high_hz, max(statistics.max_sample_rate for statistics in class_statistics) / 2)
    sample_rate = _round_up_sample_rate(max(min_sample_rate, 2 * high_hz))
    if high_hz <= _LOW_SAMPLE_RATE / 4:
        sample_rate = _LOW_SAMPLE_RATE
    default_low_hz, max_high_hz = replace(features, sample_rate=sample_rate).frequency_range_hz
    low_hz = min(statistics.low_hz for statistics in class_statistics) / _LOW_MARGIN
    return {
        "sample_rate": sample_rate,
        "min_frequency_hz": round(max(low_hz, default_low_hz)),
        "max_frequency_hz": round(min(high_hz, max_high_hz)),
        "mels": _NARROWBAND_MELS if high_hz < _NARROWBAND_HZ else features.mels,
    }


def _round_up_sample_rate(min_sample_rate: float) -> int:
    return next((rate for rate in SAMPLE_RATES if rate >= min_sample_rate), SAMPLE_RATES[-1])


def _choose_clip_length(
    recipe: Recipe, corpus: Corpus, statistics_by_class: _StatisticsByClass
) -> dict[str, Any]:
    """Choose a clip that contains the longest class's median event, and most weak recordings."""

    def round_up_to_frames(seconds: float) -> int:
        frames = seconds / recipe.features.exact_hop_seconds
        return CLIP_FRAME_MULTIPLE * math.ceil(frames / CLIP_FRAME_MULTIPLE)

    durations = [
        statistics.median_seconds
        for statistics in statistics_by_class.values()
        if statistics.median_seconds and not statistics.is_sustained
    ]
    weak_classes = {event.label for recording in corpus.weak for event in recording.events}
    if any(not statistics_by_class[name].is_sustained for name in weak_classes):
        durations.append(_compute_long_weak_seconds(corpus))
    min_clip_frames = min(round_up_to_frames(max(durations, default=0)), _MAX_CLIP_FRAMES)
    clip_frames = recipe.features.clip_frames
    if not corpus.sounds:  # Short recordings would be mostly padding.
        max_recording_seconds = max(recording.seconds for recording in corpus)
        clip_frames = min(clip_frames, round_up_to_frames(max_recording_seconds))
    return {"clip_frames": max(clip_frames, min_clip_frames)}


def _choose_decoding(
    recipe: Recipe, corpus: Corpus, statistics_by_class: _StatisticsByClass
) -> dict[str, Any]:
    """Choose a collar that separates events; and without validation, smoothing that keeps gaps."""
    events = (event for recording in corpus.strongly_labelled for event in recording.events)
    settings = {"collar_seconds": choose_collar_seconds(events)}
    if recipe.training.validation_share:  # Calibration then chooses each class's smoothing.
        return settings
    gap_seconds = min(statistics.short_gap_seconds for statistics in statistics_by_class.values())
    gap_frames = max(gap_seconds / recipe.features.exact_hop_seconds, 1)
    max_smoothing_frames = min(gap_frames, recipe.calibration.smoothing_frames)
    return settings | {"smoothing_frames": int(max_smoothing_frames - 1) | 1}  # An odd number.


def _choose_mixing(
    recipe: Recipe, corpus: Corpus, statistics_by_class: _StatisticsByClass
) -> dict[str, Any]:
    """Keep the events per frame constant, and limit augmentation to the least variable class."""
    mixing = recipe.mixing
    time_scale = min(recipe.features.exact_hop_seconds / HOPS_SECONDS[0], 1)
    pitch_stds = (statistics.pitch_std_octaves for statistics in statistics_by_class.values())
    speed_octaves = min(mixing.speed_octaves, *pitch_stds)
    # Noise could mask the only event of a tagged recording.
    is_scarce = corpus.seconds < _SCARCE_AUDIO_SECONDS and not corpus.weak
    # A few examples do not show how a class varies. Distractors would narrow it to those examples.
    has_few_examples = 0 < len(corpus.sounds) < _MIN_SOUNDS_PER_CLASS * len(corpus.classes)
    max_stretch_octaves = mixing.stretch_octaves if has_few_examples else speed_octaves
    pitch_scale = speed_octaves / mixing.speed_octaves if mixing.speed_octaves else 0
    low_hz, high_hz = recipe.features.frequency_range_hz
    shift_bands = min(speed_octaves / math.log2(high_hz / low_hz), 1 / 4) * recipe.features.mels
    equaliser_scale = max(pitch_scale, 0.5) if mixing.speed_octaves else 1
    return {
        "events_per_minute": round(mixing.events_per_minute / time_scale),
        "gap_seconds": round(mixing.gap_seconds * time_scale, 6),
        "speed_octaves": round(speed_octaves, 2),
        "shift_bands": round(shift_bands, 1) if is_scarce else 0,
        "noise_floor_db": _SCARCE_NOISE_FLOOR_DB if is_scarce else 0,
        "tempo_octaves": round(_SCARCE_TEMPO_OCTAVES * pitch_scale, 2) if is_scarce else 0,
        "contrast_share": round(pitch_scale, 2) if is_scarce else 0,
        "equaliser_db": round(mixing.equaliser_db * equaliser_scale, 1),
        "stretch_octaves": min(mixing.stretch_octaves, round(max_stretch_octaves, 2)),
        "distractors_per_clip": 0 if has_few_examples else mixing.distractors_per_clip,
        "low_pass_share": 0 if has_few_examples else mixing.low_pass_share,
        "sustained": [
            name for name, statistics in statistics_by_class.items() if statistics.is_sustained
        ],
    }


def _choose_training(recipe: Recipe, corpus: Corpus) -> dict[str, Any]:
    """Scale `minutes` by the square root of the hours of audio, by a factor of 1 to 12."""
    hours = corpus.seconds / 3600
    minutes = recipe.training.minutes * min(max(hours, 1) ** 0.5, 12)
    return {"mean_teacher": bool(corpus.unlabelled), "minutes": round(minutes, 1)}


def _compute_long_weak_seconds(corpus: Corpus) -> float:
    """Compute the 90th percentile of the durations of the weak recordings."""
    return sorted(recording.seconds for recording in corpus.weak)[len(corpus.weak) * 9 // 10]


def _convert_sustained_tags(corpus: Corpus, sustained_classes: set[str]) -> Corpus:
    """Treat a weak recording as strongly labelled throughout, if all its tags are sustained."""
    strong_recordings, weak_recordings = [], []
    for recording in corpus.weak:
        if all(event.label in sustained_classes for event in recording.events):
            strong_recordings.append(recording)
        else:
            weak_recordings.append(recording)
    if not strong_recordings:
        return corpus
    logger.info(
        "The tags of %d recordings are sustained classes, so they label every frame",
        len(strong_recordings),
    )
    recordings = (*corpus.recordings, *strong_recordings)
    return replace(corpus, recordings=recordings, weak=tuple(weak_recordings))


def _warn_of_yamnet_limits(statistics_by_class: _StatisticsByClass) -> None:
    for name, statistics in statistics_by_class.items():
        if problem := _describe_yamnet_limit(statistics):
            logger.warning("%s %s. The recipe compact suits it better", name, problem)


def _describe_yamnet_limit(statistics: ClassStatistics) -> str | None:
    """Describe the limit of YAMNet's features that a class exceeds, if there is one."""
    if statistics.rolloff_hz > _YAMNET_MAX_HZ:
        return (
            f"reaches {statistics.rolloff_hz / 1000:.1f} kHz, "
            f"above YAMNet's limit of {_YAMNET_MAX_HZ / 1000:.1f} kHz"
        )
    seconds = statistics.median_seconds
    if seconds and seconds < _YAMNET_MIN_EVENT_SECONDS:
        return f"lasts {1000 * seconds:.0f} ms, which is below YAMNet's time resolution"
    return None
