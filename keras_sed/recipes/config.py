"""The sections of a recipe, as frozen dataclasses that validate their values.

The field defaults are the settings of the AdaMD paper, with all other methods switched off. The
TOML files in this directory override them. `docs/settings.md` is generated from the docstrings of
the sections and their fields.
"""

import math
from dataclasses import field, replace
from typing import Annotated, Literal, TypeAlias, get_args

from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    ValidationError,
)
from pydantic.dataclasses import dataclass

STRICT_CONFIG = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)
MAX_CLASSES = 2_000
MAX_CLIP_SAMPLES = 1 << 26
MAX_FFT_SAMPLES = 65_536
MAX_FILTER_FRAMES = 9_999
_MAX_REPORTED_ERRORS = 5
_AUTO_WINDOW_HOPS = 3.2
# In a shorter window, some of 64 mel bands would have the same FFT bins.
_MIN_AUTO_WINDOW_SAMPLES = 256

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=1, le=10_000_000)]
Decibels = Annotated[float, Field(ge=-100, le=100)]
SmoothingFrames = Annotated[int, Field(ge=1, le=MAX_FILTER_FRAMES)]
BatchParts = Annotated[int, Field(ge=1, le=10_000)]

ClipKind: TypeAlias = Literal["strong", "weak", "unlabelled", "negative"]
CLIP_KINDS: tuple[ClipKind, ...] = get_args(ClipKind)
# The settings that `keras_sed.data.auto_config` can choose from the training data.
AutoSetting: TypeAlias = Literal[
    "sample_rate",
    "min_frequency_hz",
    "max_frequency_hz",
    "mels",
    "hop_seconds",
    "clip_frames",
    "collar_seconds",
    "smoothing_frames",
    "events_per_minute",
    "gap_seconds",
    "speed_octaves",
    "stretch_octaves",
    "shift_bands",
    "noise_floor_db",
    "tempo_octaves",
    "contrast_share",
    "distractors_per_clip",
    "low_pass_share",
    "equaliser_db",
    "sustained",
    "mean_teacher",
    "minutes",
]


@dataclass(frozen=True, config=STRICT_CONFIG)
class Reading:
    """How labels and audio are read."""

    classes: tuple[str, ...] = ()
    """Classes to keep, after renaming. Empty keeps all."""
    rename: dict[str, Annotated[str, Field(pattern=r"\S")]] = field(default_factory=dict)
    """New class names, by old name. Classes with the same new name are merged."""
    label_column: str = ""
    """Column or tier that holds the class. Empty detects it."""
    labels: Literal["complete", "partial"] = "complete"
    """Whether unmarked audio is background (`complete`) or is masked (`partial`)."""
    channel: Annotated[int, Field(ge=0, le=1024)] = 0
    """Audio channel to use, from 1; 0 for the mean of all. The model keeps it for detection."""
    group_by_folder: bool = False
    """Keep the recordings of each directory on one side of the validation split."""
    columns: tuple[str, ...] = ()
    """Columns of label files without a header, in order, such as `onset,duration,label`."""


@dataclass(frozen=True, config=STRICT_CONFIG)
class Features:
    """The log-mel front end, and the length of the network's input."""

    sample_rate: Annotated[int, Field(ge=1_000, le=1_000_000)] = 44_100
    """Sample rate in Hz. All audio is resampled to it."""
    frame_seconds: Annotated[float, Field(ge=0, le=10)] = 0.04
    """Length of the Hann window in seconds. 0 selects a power of two of about three hops."""
    hop_seconds: Annotated[float, Field(gt=0, le=10)] = 0.02
    """Time between frames in seconds."""
    fft_samples: Annotated[int, Field(ge=0, le=MAX_FFT_SAMPLES)] = 2048
    """FFT size in samples: a power of two that holds the window. 0 selects the smallest."""
    mels: Annotated[int, Field(ge=1, le=1024)] = 128
    """Number of mel bands."""
    clip_frames: Annotated[int, Field(ge=8, le=65_536)] = 512
    """Length in frames of a training clip, and of an inference window."""
    style: Literal["standard", "level", "running", "yamnet"] = "standard"
    """Filterbank, compression and normalisation. See `keras_sed.models.LogMel`."""
    look_ahead_frames: Annotated[int, Field(ge=0, le=1024)] = 0
    """Future frames that a causal network may use. 0 is not causal; more needs style `running`."""
    step_frames: Annotated[int, Field(ge=1, le=256)] = 8
    """Frames that a causal network scores in each streaming step."""
    min_frequency_hz: NonNegativeFloat = 0.0
    """Lower edge of the mel bands, in the styles `level` and `running`. 0 selects 1/320 of
    `sample_rate`."""
    max_frequency_hz: NonNegativeFloat = 0.0
    """Upper edge of the mel bands, in those styles. 0 selects 47.5% of `sample_rate`, above which
    resampling attenuates the audio."""

    def __post_init__(self) -> None:
        if self.causal != (self.style == "running"):
            raise ValueError(
                "look_ahead_frames must be above 0 with style 'running', and 0 otherwise; "
                f"got {self.look_ahead_frames} with style {self.style!r}"
            )
        if self.fft_size.bit_count() != 1 or not 16 <= self.fft_size <= MAX_FFT_SAMPLES:
            raise ValueError(
                f"fft_samples must be a power of two, 16 to {MAX_FFT_SAMPLES}; got {self.fft_size}"
            )
        if not 1 <= self.hop_samples <= self.frame_samples <= self.fft_size:
            raise ValueError(
                f"hop_seconds ({self.hop_samples} samples) must fit in frame_seconds "
                f"({self.frame_samples} samples), and that in fft_samples ({self.fft_size})"
            )
        if (self.min_frequency_hz or self.max_frequency_hz) and not self.has_two_views:
            raise ValueError(
                "min_frequency_hz and max_frequency_hz need the style 'level' or 'running'; "
                f"got {self.style!r}"
            )
        low_hz, high_hz = self.frequency_range_hz
        if not low_hz < high_hz <= self.sample_rate / 2:
            raise ValueError(
                f"min_frequency_hz ({low_hz:g}) must be below max_frequency_hz ({high_hz:g}), and "
                f"that at most half of sample_rate ({self.sample_rate})"
            )
        if self.clip_samples > MAX_CLIP_SAMPLES:
            raise ValueError(
                f"clip_frames may span at most {MAX_CLIP_SAMPLES} samples; got {self.clip_samples}"
            )

    @property
    def hop_samples(self) -> int:
        return round(self.hop_seconds * self.sample_rate)

    @property
    def exact_hop_seconds(self) -> float:
        """The hop after rounding to whole samples. Event times are multiples of it."""
        return self.hop_samples / self.sample_rate

    @property
    def frame_samples(self) -> int:
        if self.frame_seconds:
            return round(self.frame_seconds * self.sample_rate)
        target_samples = max(_AUTO_WINDOW_HOPS * self.hop_samples, _MIN_AUTO_WINDOW_SAMPLES)
        return 1 << round(math.log2(target_samples))

    @property
    def fft_size(self) -> int:
        return self.fft_samples or 1 << (self.frame_samples - 1).bit_length()

    @property
    def padding_samples(self) -> tuple[int, int]:
        """The zero padding before and after a clip that centres each frame on its hop."""
        total_samples = self.frame_samples - self.hop_samples
        return total_samples // 2, total_samples - total_samples // 2

    @property
    def clip_samples(self) -> int:
        return self.clip_frames * self.hop_samples

    @property
    def clip_seconds(self) -> float:
        return self.clip_samples / self.sample_rate

    @property
    def causal(self) -> bool:
        return self.look_ahead_frames > 0

    @property
    def step_samples(self) -> int:
        """The input length of one streaming step: `step_frames` hops, plus the window overlap."""
        return self.step_frames * self.hop_samples + sum(self.padding_samples)

    @property
    def has_two_views(self) -> bool:
        """Whether the style has two normalizations of each mel band, side by side."""
        return self.style in ("level", "running")

    @property
    def bands(self) -> int:
        """The width of a log-mel frame."""
        return self.mels * (2 if self.has_two_views else 1)

    @property
    def frequency_range_hz(self) -> tuple[float, float]:
        """The lower and upper edges of the mel bands, in the styles `level` and `running`."""
        return (
            self.min_frequency_hz or self.sample_rate / 320,
            self.max_frequency_hz or self.sample_rate * 19 / 40,
        )

    @property
    def uses_power_spectrum(self) -> bool:
        """Whether the filterbank takes the power spectrum. YAMNet's takes the magnitude."""
        return self.style != "yamnet"


@dataclass(frozen=True, config=STRICT_CONFIG)
class Mixing:
    """How a soundbank's events and backgrounds are augmented and mixed.

    Only training augments them. Validation and `mix` use the waveforms as recorded.
    """

    event_to_background_db: Annotated[tuple[Decibels, ...], Field(min_length=1)] = (-6.0, 0.0, 6.0)
    """Event-to-background ratios in dB. Each event gets one at random."""
    events_per_minute: Annotated[float, Field(gt=0, le=6000)] = 15.0
    """Mean of the Poisson-distributed number of events per minute."""
    event_share: UnitInterval = 0.99
    """Fraction of mixtures that get events. In `mix` each of those has at least one; a training
    clip may still have none."""
    polyphonic: bool = True
    """Whether events of different classes may overlap."""
    noise_gain: NonNegativeFloat = 0.0
    """RMS of added Gaussian noise, as a multiple of the mixture's RMS."""
    synthetic_share: UnitInterval = 0.1
    """Fraction of backgrounds that are silence, hiss, hum or a DC offset. In training, at most
    half of them get events."""
    second_background_share: UnitInterval = 0.5
    """Fraction of backgrounds to which a second one is added, up to 10 dB lower."""
    speed_octaves: Annotated[float, Field(ge=0, le=2)] = 0.3
    """Maximum speed perturbation of events and backgrounds, in octaves."""
    equaliser_db: Annotated[float, Field(ge=0, le=40)] = 12.0
    """Maximum gain in dB of two random filters on events and backgrounds."""
    gap_seconds: NonNegativeFloat = 0.5
    """Minimum gap in seconds between events that may not overlap."""
    sustained: tuple[str, ...] = ()
    """Classes that are continuous sounds, such as a machine fault."""
    spectral: bool = False
    """Mix mel spectra instead of waveforms, which is many times faster. Recordings are then
    augmented too (position, speed, equaliser, noise), and their event-free clips are negative."""
    stretch_octaves: Annotated[float, Field(ge=0, le=2)] = 0.0
    """Maximum time stretch of events at constant pitch, in octaves. Needs `spectral`."""
    clutter_share: UnitInterval = 0.0
    """Fraction of backgrounds that get decaying bursts of other backgrounds."""
    distractors_per_clip: Annotated[float, Field(ge=0, le=100)] = 0.0
    """Mean number of unlabelled synthetic sounds in a mixture, which teach the network to ignore
    unknown sounds. Needs `spectral`."""
    low_pass_share: UnitInterval = 0.0
    """Fraction of mixtures that lose their upper bands, as audio of a lower sample rate does.
    Needs `spectral`."""
    shift_bands: Annotated[float, Field(ge=0, le=64)] = 0.0
    """Maximum pitch shift of recordings at constant speed, in mel bands. Needs `spectral`."""
    noise_floor_db: Annotated[float, Field(ge=0, le=40)] = 0.0
    """Maximum rise of a recording's noise floor in dB, in half of its clips. Needs `spectral`."""
    tempo_octaves: Annotated[float, Field(ge=0, le=2)] = 0.0
    """Maximum time stretch of strongly labelled recordings at constant pitch, in octaves. Needs
    `spectral`."""
    contrast_share: UnitInterval = 0.0
    """Fraction of a recording's clips in which the decibels above the noise floor are scaled by 0.5
    to 1.4, as for a farther or nearer source. Needs `spectral`."""

    def disable_augmentation(self) -> "Mixing":
        """Return a copy that mixes events and backgrounds as they were recorded."""
        return replace(
            self,
            second_background_share=0,
            speed_octaves=0,
            equaliser_db=0,
            spectral=False,
            clutter_share=0,
            distractors_per_clip=0,
            low_pass_share=0,
        )


@dataclass(frozen=True, config=STRICT_CONFIG)
class Training:
    """The optimiser, the learning-rate schedule, batches and the validation split."""

    batch_size: Annotated[int, Field(ge=1, le=65_536)] = 45
    """Clips per batch."""
    learning_rate: PositiveFloat = 0.001
    """Peak learning rate."""
    optimizer: Literal["adam", "muon"] = "adam"
    """Adam, or `keras_sed.models.Muon`."""
    epochs: Count = 100
    """Number of epochs, if `minutes` is 0. Setting it overrides the recipe's `minutes`."""
    minutes: NonNegativeFloat = 0.0
    """Time budget in minutes, with early stopping on a validation plateau. 0 uses `epochs`."""
    warm_up_share: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """Initial fraction of the budget in which the learning rate warms up."""
    decay_share: UnitInterval = 0.4
    """Final fraction of a time budget in which the learning rate decays to zero."""
    always_decay: bool = False
    """Apply `decay_share` to a budget of epochs too."""
    refit_share: Annotated[float, Field(ge=0, le=0.9)] = 0.0
    """Fraction of a time budget spent refitting on the training and validation sets together."""
    keep: Literal["best", "last"] = "best"
    """Weights to save. `best` is by validation average precision over frames, or by tag F1 without
    strong labels, of the student or its teacher. `last` applies only if the run completes."""
    shortest_class_frames: Count = 8
    """Minimum frames in the shortest class's median event, if the hop is chosen from the data."""
    median_class_frames: Count = 8
    """The same minimum for the class of median duration."""
    clip_step: Annotated[float, Field(ge=0.01, le=1)] = 0.5
    """Stride between a recording's training clips, as a fraction of the clip length."""
    mixtures_per_epoch: Count = 5000
    """Soundbank mixtures per epoch. An epoch also has every strong and weak clip of the
    recordings, and repeats scarcer kinds of clip."""
    fresh_mixtures: bool = True
    """Draw new mixtures in every epoch, instead of repeating the same ones."""
    validation_share: Annotated[float, Field(ge=0, le=0.5)] = 0.2
    """Fraction of each class to hold out. 0 trains on everything and tunes nothing."""
    validation_mixtures: Count = 320
    """Number of validation mixtures."""
    validation_event_share: UnitInterval = 0.5
    """Fraction of validation mixtures that get events."""
    split_seed: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """Random seed of the validation split and the validation mixtures."""
    checkpoints: Annotated[int, Field(ge=1, le=16)] = 1
    """Number of snapshots of the run to save as an ensemble, up to 16."""
    strong_parts: BatchParts = 6
    """Relative number of strongly labelled clips and mixtures in a batch."""
    weak_parts: BatchParts = 6
    """Relative number of weakly labelled clips in a batch, if the data has any."""
    unlabelled_parts: BatchParts = 12
    """Relative number of unlabelled clips in a batch, if the data has any."""
    negative_parts: BatchParts = 2
    """Relative number of negative clips in a batch, if the data has any."""

    def get_batch_parts(self, kind: ClipKind) -> int:
        """Return the relative number of clips of `kind` in a batch."""
        return getattr(self, f"{kind}_parts")


@dataclass(frozen=True, config=STRICT_CONFIG)
class Augmentation:
    """Transforms of training batches: pseudo-strong labels for weak clips, and SpecAugment."""

    activity_detection: bool = False
    """Turn a weak clip's tags into frame targets where its energy is high."""
    activity_threshold: Annotated[float, Field(ge=0, lt=1)] = 0.7
    """Frame energy above which a tag is active, on a scale of 0 to 1 within the clip."""
    spec_augment: bool = False
    """Mask random bands and frames."""
    masked_kinds: tuple[ClipKind, ...] = CLIP_KINDS
    """Kinds of clip that SpecAugment applies to."""
    masked_share: UnitInterval = 0.5
    """Probability that such a clip is masked."""
    frequency_masks: Annotated[int, Field(ge=0, le=100)] = 1
    """Number of frequency masks."""
    frequency_mask_bands: Count = 10
    """Maximum width of a frequency mask, in bands."""
    time_masks: Annotated[int, Field(ge=0, le=100)] = 2
    """Number of time masks."""
    time_mask_frames: Count = 50
    """Maximum length of a time mask, in frames."""


@dataclass(frozen=True, config=STRICT_CONFIG)
class Teacher:
    """Semi-supervised learning with a mean teacher."""

    mean_teacher: bool = False
    """Train with a mean teacher, which makes use of unlabelled audio."""
    consistency_weight: NonNegativeFloat = 2.0
    """Final weight of the consistency loss."""
    teacher_decay: UnitInterval = 0.999
    """Maximum decay of the exponential moving average of the student's weights."""
    teacher_noise: NonNegativeFloat = 0.2
    """Standard deviation of the noise on the teacher's log-mels, whose own is 1."""
    ramp_share: UnitInterval = 0.5
    """Initial fraction of training in which the consistency weight ramps up."""


@dataclass(frozen=True, config=STRICT_CONFIG)
class Calibration:
    """Post-processing, and how it is tuned after training."""

    thresholds: Literal["default", "balanced"] = "balanced"
    """`balanced` tunes each class for validation event F1. `default` is 0.5 with the decoder
    `frames`, and 0.88 on uncalibrated peak scores with `events`."""
    protocol: Literal["dcase2017", "dcase2019"] = "dcase2017"
    """Evaluation protocol under which post-processing is tuned and reported."""
    collar_seconds: NonNegativeFloat = 0.0
    """Onset and offset tolerance in seconds. 0 keeps the protocol's."""
    decoder: Literal["frames", "events"] = "frames"
    """Apply the threshold to each frame, or to the score of each candidate event."""
    smoothing_frames: SmoothingFrames = 3
    """Length in frames of the moving average over the scores. The decoder `events` shortens it
    for each class where validation improves."""
    median_filters: Literal["none", "durations", "tuned"] = "none"
    """`durations` gives each class a median filter as long as its median training event. `tuned`
    shortens that filter where validation improves."""
    monophonic: bool = False
    """Keep only the first event of each class in a recording."""


@dataclass(frozen=True, config=STRICT_CONFIG)
class Recipe:
    """The features, network, training and post-processing settings of a run.

    Get one from `keras_sed.recipes.load`.

    Attributes:
        name: The name of the recipe, or the stem of its file.
        network: The name of a class in `keras_sed.models`.
        model: The keyword arguments of that class.
        reading: How labels and audio are read.
        features: The front end and the clip length.
        mixing: How a soundbank is mixed.
        training: The optimiser, the schedule, batches and the split.
        augmentation: Activity detection and SpecAugment.
        teacher: The mean teacher.
        calibration: Post-processing and its tuning.
        from_data: The settings that are still to be chosen from the training data.
    """

    name: str
    network: str
    model: dict[str, JsonValue] = field(default_factory=dict)
    reading: Reading = field(default_factory=Reading)
    features: Features = field(default_factory=Features)
    mixing: Mixing = field(default_factory=Mixing)
    training: Training = field(default_factory=Training)
    augmentation: Augmentation = field(default_factory=Augmentation)
    teacher: Teacher = field(default_factory=Teacher)
    calibration: Calibration = field(default_factory=Calibration)
    from_data: tuple[AutoSetting, ...] = ()


def format_validation_error(error: ValidationError) -> str:
    """Return one line that names each invalid setting in `error`, with its value."""
    messages = []
    for details in error.errors(include_url=False)[:_MAX_REPORTED_ERRORS]:
        setting_name = ".".join(str(component) for component in details["loc"])
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "unexpected_keyword_argument":
            message = "unknown setting"
        elif details["type"] not in ("value_error", "missing", "json_invalid"):
            message += f"; got {details['input']!r:.80}"
        messages.append(f"{setting_name}: {message}" if setting_name else message)
    return ". ".join(messages)
