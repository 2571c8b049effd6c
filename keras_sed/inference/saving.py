"""The model directory format: `detector.json`, the files that it lists, and their verification.

Checksums detect damaged files. The self-test, a short signal with the scores that it must give,
detects a backend that computes something else. A TF Serving export keeps a model directory inside
each SavedModel version.
"""

import hashlib
import io
import json
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Mapping
from dataclasses import field, replace
from importlib import metadata
from pathlib import Path
from statistics import fmean
from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
)
from pydantic.dataclasses import dataclass
from scipy.special import logit

from keras_sed.errors import InputError, format_list
from keras_sed.file_utils import check_output_path, write_atomically
from keras_sed.inference.decoding import Decoding
from keras_sed.inference.serialization import FORMAT as FORMAT
from keras_sed.inference.serialization import serialize_settings
from keras_sed.recipes.config import (
    MAX_CLASSES,
    STRICT_CONFIG,
    Features,
    UnitInterval,
    format_validation_error,
)
from keras_sed.report import PrecisionReport, Report, format_percent, format_table
from keras_sed.types import FloatArray

Runtime: TypeAlias = Literal["keras", "tflite", "coral", "serving", "pretrained"]

CONFIG_FILE = "detector.json"
MAX_FILE_BYTES = 2 * 10**9
_MAX_CONFIG_BYTES = 2 * 10**7
_CHECKSUMS_ADAPTER = TypeAdapter(dict[Annotated[str, Field(pattern=r"^\w[\w.-]*$")], str])

# Keys of `DetectorConfig.recipe`. The first holds indices, because users may rename `classes`.
WEAK_CLASSES_KEY = "weak_class_indices"
# Set where `refitted` holds only for stored clips other than the scored ones.
VALIDATION_HELD_OUT_KEY = "validation_held_out"

SELF_TEST_FILE = "self_test.npz"
# The mean absolute difference in logits. LiteRT and tflite-runtime 2.14 differ by 0.06 in int8.
SELF_TEST_TOLERANCE = 0.3
_SELF_TEST_SAMPLES = 16_384

# The files that edgetpu_compiler adds to a Coral export that was written without it.
COMPILED_ENCODER_FILE = "encoder_edgetpu.tflite"
COMPILER_LOG_FILE = "encoder_edgetpu.log"

GRAPH_FILE = "saved_model.pb"
# A SavedModel's subdirectory for files that the graph does not use. It holds a model directory.
EXTRA_DIRECTORY = "assets.extra"
# In `EXTRA_DIRECTORY`. `detector.json` cannot list these checksums, because the graph embeds it.
CHECKSUMS_FILE = "checksums.json"


@dataclass(frozen=True, config=STRICT_CONFIG)
class DetectorConfig:
    """The contents of `detector.json`, which a `Detector` exposes as its `description`.

    Attributes:
        runtime: The backend that runs the model.
        classes: The class names, in the order of the score columns.
        front_end: The feature extraction settings, including `sample_rate` in Hz.
        overlap_frames: The overlap between consecutive windows.
        decoding: The thresholds and the other post-processing parameters.
        recipe: A record of the training settings.
        validation: Metrics on the validation clips, if any had strong labels.
        versions: A record of the library versions that created the model.
        tag_thresholds: Each class's threshold on its clip-level score.
        tag_f1: Each class's clip-level F1 on the validation clips.
        refitted: Whether the network was trained on the clips that are stored with it.
        bandwidth_hz: The bandwidth of the training audio, or 0 if it is unknown.
        history: Each metric that `train` logged, by epoch.
        selected_classes: The classes to detect, or empty for all.
        precision: What the thresholds rest on, if they were calibrated for a minimum precision.
        short_window_frames: A recording that is shorter than a window is padded to a multiple of
            this many frames. With 0, it is padded to a whole window.
    """

    runtime: Runtime
    classes: Annotated[tuple[str, ...], Field(min_length=1)]
    front_end: Features
    overlap_frames: NonNegativeInt
    decoding: Decoding
    recipe: dict[str, JsonValue]
    validation: Report | None
    versions: dict[str, str]
    tag_thresholds: tuple[UnitInterval, ...]
    tag_f1: dict[str, float]
    refitted: bool = False
    bandwidth_hz: NonNegativeFloat = 0.0
    history: dict[str, tuple[float | None, ...]] = field(default_factory=dict)
    selected_classes: tuple[str, ...] = ()
    precision: PrecisionReport | None = None
    short_window_frames: NonNegativeInt = 0

    def __post_init__(self) -> None:
        if len(self.classes) > MAX_CLASSES and self.runtime != "pretrained":
            raise ValueError(f"classes must have at most {MAX_CLASSES} items")
        if not set(self.selected_classes) <= set(self.classes):
            raise ValueError("selected_classes must be among classes")
        per_class_fields = set(self.classes), self.decoding.thresholds, self.tag_thresholds
        if any(len(values) != len(self.classes) for values in per_class_fields):
            raise ValueError("classes must be distinct, and have one threshold each")
        if self.overlap_frames > self.front_end.clip_frames // 2:
            raise ValueError("overlap_frames must be at most half of clip_frames")

    @property
    def is_validated(self) -> bool:
        """Whether the stored clips are validation clips, with strong or weak labels."""
        return bool(self.tag_f1)

    @property
    def training_channel(self) -> int:
        """The audio channel that the model was trained on, from 1; or 0 for the mean."""
        reading = self.recipe.get("reading")
        channel = reading.get("channel") if isinstance(reading, dict) else 0
        return channel if isinstance(channel, int) else 0

    @property
    def weak_classes(self) -> tuple[str, ...]:
        """The classes that had only weak labels. If unrecorded, inferred from `validation`."""
        if isinstance(indices := self.recipe.get(WEAK_CLASSES_KEY), list):
            return tuple(name for index, name in enumerate(self.classes) if index in indices)
        class_metrics = self.validation.event.classes if self.validation else {}
        strong_classes = {name for name, metrics in class_metrics.items() if metrics.references}
        if strong_classes:
            weak_only_classes = self.tag_f1.keys() - strong_classes
            return tuple(name for name in self.classes if name in weak_only_classes)
        # `train` monitors this metric only if there are strong labels.
        has_strong_labels = "val_average_precision" in self.history
        return self.classes if self.tag_f1 and not has_strong_labels else ()

    @property
    def scores_predate_refit(self) -> bool:
        """Whether the network trained on the clips behind `validation` after they were scored."""
        return self.refitted and not self.recipe.get(VALIDATION_HELD_OUT_KEY)

    def with_weak_classes(self, weak_classes: Collection[str]) -> "DetectorConfig":
        """Return a copy with these `weak_classes`, which are recorded only if they differ."""
        if set(weak_classes) == set(self.weak_classes):
            return self
        indices: list[JsonValue] = [
            index for index, name in enumerate(self.classes) if name in weak_classes
        ]
        return replace(self, recipe=self.recipe | {WEAK_CLASSES_KEY: indices})

    def with_thresholds(self, thresholds: Mapping[str, float]) -> "DetectorConfig":
        """Return a copy with `thresholds` for the classes that it names, and no `validation`."""

        def merge_thresholds(values: tuple[float, ...]) -> tuple[float, ...]:
            return tuple(map(thresholds.get, self.classes, values))

        decoding = replace(self.decoding, thresholds=merge_thresholds(self.decoding.thresholds))
        tag_thresholds = merge_thresholds(self.tag_thresholds)
        config = replace(
            self, decoding=decoding, tag_thresholds=tag_thresholds, validation=None, precision=None
        )
        return config.with_weak_classes(self.weak_classes)

    def get_selected_decoding(self) -> Decoding:
        """Return `decoding`, with a threshold of 1 for each class that is not selected.

        Those classes keep their score columns, because an event's score depends on all of them.
        """
        if not self.selected_classes:
            return self.decoding
        selected_classes = set(self.selected_classes)
        thresholds = (
            threshold if name in selected_classes else 1.0
            for name, threshold in zip(self.classes, self.decoding.thresholds, strict=True)
        )
        return replace(self.decoding.with_bounds(), thresholds=tuple(thresholds))

    def with_held_out_validation(self) -> "DetectorConfig":
        """Return a copy that records that the network never trained on the scored clips."""
        if not (self.validation and self.scores_predate_refit):
            return self
        return replace(self, recipe=self.recipe | {VALIDATION_HELD_OUT_KEY: True})

    def format_validation(self) -> str:
        """Format the validation metrics as a table: of events, else of tags, else empty."""
        if self.validation:
            note = ", before refitting on them" if self.scores_predate_refit else ""
            return f"Scores on {self.validation.files} validation clips{note}\n{self.validation}"
        if not self.tag_f1:
            return ""
        f1_scores = [*self.tag_f1.items(), ("(macro)", fmean(self.tag_f1.values()))]
        rows = [(name, format_percent(f1)) for name, f1 in f1_scores]
        table = format_table([("class", "F1"), *rows])
        return f"Clip-level F1 (%) of the validation clips' tags. Times were not scored\n{table}"


class ModelFiles(dict[str, bytes]):
    """The contents of a model directory's files, by file name, without `detector.json`."""

    def __missing__(self, name: str) -> bytes:
        raise InputError(f"the model is damaged: its {CONFIG_FILE} does not list {name}")

    def load_arrays(self, name: str) -> Mapping[str, np.ndarray]:
        """Parse the `.npz` file `name`."""
        return np.load(io.BytesIO(self[name]), allow_pickle=False)


def pack_arrays(**arrays: np.ndarray) -> bytes:
    """Serialize `arrays` as the contents of an `.npz` file."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def get_library_versions() -> dict[str, str]:
    """Return the installed versions to record in `DetectorConfig.versions`."""
    return {name: metadata.version(name) for name in ("keras-sed", "keras", "librosa", "numpy")}


def serialize_config(description: DetectorConfig, files: ModelFiles) -> str:
    """Return the text of `detector.json`, which includes the checksums of `files`."""
    checksums = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    settings, version = serialize_settings(description)
    fields = {"format": version, **settings, "files": checksums}
    return json.dumps(fields, indent=2, ensure_ascii=False) + "\n"


def parse_config(content: bytes, source: object) -> tuple[DetectorConfig, dict[str, str]]:
    """Parse `detector.json` into the config and the checksums. `source` names it in errors."""
    try:
        fields = TypeAdapter(dict[str, JsonValue]).validate_json(content.removeprefix(BOM_UTF8))
        version = fields.pop("format", None)
        if version not in range(1, FORMAT + 1):
            is_newer = isinstance(version, int) and version > FORMAT
            remedy = "Upgrade keras-sed" if is_newer else "The model is damaged"
            raise InputError(
                f"{source}: has format {version}, but this version reads formats 1 to {FORMAT}. "
                + remedy
            )
        checksums = _CHECKSUMS_ADAPTER.validate_python(fields.pop("files", None))
        return TypeAdapter(DetectorConfig).validate_python(fields), checksums
    except ValidationError as error:
        cause = format_validation_error(error)
        raise InputError(f"{source}: the model is damaged: {cause}") from error


def read_model(directory: Path) -> tuple[DetectorConfig, ModelFiles]:
    """Read the model in `directory`, and verify the checksum of every file."""
    description, checksums = _read_config(directory)
    files = ModelFiles()
    for name, checksum in checksums.items():
        if not (directory / name).is_file():
            raise InputError(f"{directory}: the model is damaged: {name} is missing")
        files[name] = _read_file(directory / name, MAX_FILE_BYTES)
        if hashlib.sha256(files[name]).hexdigest() != checksum:
            raise InputError(
                f"{directory}: the model is damaged: {name} has changed since it was written. "
                "Copy the directory again"
            )
    for name in _list_compiler_outputs(directory, description):
        files[name] = _read_file(directory / name, MAX_FILE_BYTES)
    return description, files


def write_model(
    directory: Path, description: DetectorConfig, files: ModelFiles, *, overwrite: bool
) -> None:
    """Write a model to `directory` atomically."""
    check_destination(directory, overwrite=overwrite, runtime=description.runtime)
    with write_atomically(directory, is_directory=True, overwrite=overwrite) as temporary_directory:
        for name, content in files.items():
            (temporary_directory / name).write_bytes(content)
        config_text = serialize_config(description, files)
        (temporary_directory / CONFIG_FILE).write_text(config_text, encoding="utf-8")


def check_destination(directory: Path, *, overwrite: bool, runtime: str) -> None:
    """Raise `InputError` if writing a `runtime` model to `directory` would delete other data.

    `overwrite` allows only another model to be replaced, and never a trained one by an export.
    """
    check_output_path(directory, is_directory=True, overwrite=overwrite)
    if not directory.exists():
        return
    model_names = set()
    if (directory / CONFIG_FILE).exists():
        existing_config, checksums = _read_config(directory)
        if existing_config.runtime == "keras" and runtime != "keras":
            raise InputError(f"{directory} holds a trained model, which an export never replaces")
        model_names = {CONFIG_FILE, *checksums, *_list_compiler_outputs(directory, existing_config)}
    if other_names := sorted({path.name for path in directory.iterdir()} - model_names):
        raise InputError(
            f"{directory} is not replaced, because it holds more than a model:"
            + format_list(other_names)
        )


def record_self_test(scorer: Callable[[FloatArray], FloatArray], features: Features) -> bytes:
    """Return the contents of `SELF_TEST_FILE`: a sine sweep in noise, and `scorer`'s scores."""
    sample_count = min(features.clip_samples, _SELF_TEST_SAMPLES)
    phase = np.pi * np.cumsum(np.geomspace(0.005, 0.9, sample_count))
    sweep = np.sin(phase) * np.hanning(sample_count) ** 4
    noise = np.random.default_rng(0).normal(0, 100, sample_count)
    samples = (8000 * sweep + noise).astype(np.int16)
    return pack_arrays(samples=samples, scores=scorer(_tile_to_window(samples, features))[0])


def run_self_test(
    scorer: Callable[[FloatArray], FloatArray], description: DetectorConfig, files: ModelFiles
) -> None:
    """Raise `InputError` unless `scorer` reproduces the scores in `SELF_TEST_FILE`."""
    self_test = files.load_arrays(SELF_TEST_FILE)
    features = description.front_end
    if self_test["scores"].shape != (features.clip_frames, len(description.classes)):
        raise InputError(
            f"the model is damaged: the classes or clip_frames in its {CONFIG_FILE} do not match "
            "its network"
        )
    scores = scorer(_tile_to_window(self_test["samples"], features))[0]
    difference = np.abs(_compute_logits(scores) - _compute_logits(self_test["scores"])).mean()
    if not difference <= SELF_TEST_TOLERANCE:  # Also true for NaN.
        raise InputError(
            f"the model fails its self-test: its logits differ from the stored ones by "
            f"{difference:.2f} on average. Check that front_end in {CONFIG_FILE} was not edited. "
            f"The model was created with {description.versions}"
        )


def list_saved_models(path: Path) -> list[Path]:
    """Return the numbered SavedModel versions in `path`, oldest first, or `path` if it is one."""
    if _is_saved_model(path):
        return [path]
    version_directories = (child for child in path.glob("[0-9]*") if child.name.isdecimal())
    return sorted(filter(_is_saved_model, version_directories), key=lambda child: int(child.name))


def write_checksums(version_directory: Path) -> None:
    """Record the SHA-256 of every file in the SavedModel `version_directory`."""
    checksums = {
        path.relative_to(version_directory).as_posix(): hash_file(path)
        for path in sorted(version_directory.rglob("*"))
        if path.is_file()
    }
    checksums_path = version_directory / EXTRA_DIRECTORY / CHECKSUMS_FILE
    checksums_path.write_text(json.dumps(checksums, indent=2) + "\n")


def verify_checksums(version_directory: Path) -> None:
    """Raise `InputError` if a file is missing or has changed. `CHECKSUMS_FILE` is optional."""
    checksums_path = version_directory / EXTRA_DIRECTORY / CHECKSUMS_FILE
    if not checksums_path.is_file():
        return
    prefix, remedy = f"{version_directory}: the model is damaged", "Copy or export it again"
    try:
        checksums = TypeAdapter(dict[str, str]).validate_json(checksums_path.read_bytes())
    except ValidationError as error:
        raise InputError(
            f"{prefix}: {EXTRA_DIRECTORY}/{CHECKSUMS_FILE} is not valid. {remedy}"
        ) from error
    for name, checksum in checksums.items():
        if not (version_directory / name).is_file():
            raise InputError(f"{prefix}: {name} is missing. {remedy}")
        if hash_file(version_directory / name) != checksum:
            raise InputError(f"{prefix}: {name} has changed since it was written. {remedy}")


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_config(directory: Path) -> tuple[DetectorConfig, dict[str, str]]:
    path = directory / CONFIG_FILE
    if not path.is_file():
        if re.match(r"\w{2,}:[/\\]", str(directory)):  # Not quoted: a URL may hold a password.
            raise InputError(
                "the model is a URL. Only TF Serving's http(s)://HOST:8501/v1/models/NAME is "
                "supported, and only for inference"
            )
        cause = f"it has no {CONFIG_FILE}" if directory.exists() else "it does not exist"
        raise InputError(f"{directory} is not a model directory: {cause}")
    return parse_config(_read_file(path, _MAX_CONFIG_BYTES), path)


def _read_file(path: Path, max_bytes: int) -> bytes:
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path}: exceeds the size limit of {max_bytes / 1e6:.0f} MB")
    return path.read_bytes()


def _list_compiler_outputs(directory: Path, description: DetectorConfig) -> list[str]:
    """Return edgetpu_compiler's files that exist in `directory`. `detector.json` may omit them."""
    names = (COMPILED_ENCODER_FILE, COMPILER_LOG_FILE) if description.runtime == "coral" else ()
    return [name for name in names if (directory / name).is_file()]


def _tile_to_window(samples: np.ndarray, features: Features) -> FloatArray:
    """Scale int16 `samples` to floats, and repeat them to fill a batch of one window."""
    return np.resize(samples.astype(np.float32) / 32_768, (1, features.clip_samples))


def _compute_logits(scores: FloatArray) -> FloatArray:
    return logit(scores.clip(1e-6, 1 - 1e-6))


def _is_saved_model(directory: Path) -> bool:
    """Accept a partial copy too, so that it is reported and no older version is used instead."""
    config_path = directory / EXTRA_DIRECTORY / CONFIG_FILE
    return (directory / GRAPH_FILE).is_file() or config_path.is_file()
