"""Export to TFLite, with a comparison against the Keras model before anything is written."""

import json
import logging
import os
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from keras_sed.data.provenance import TRAINING_RECORD_FILE
from keras_sed.errors import InputError, explain_missing_extra, format_list
from keras_sed.evaluation import metrics
from keras_sed.inference import saving
from keras_sed.inference.backends.tflite import FLOAT_MODEL_FILE, TFLiteScorer
from keras_sed.inference.calibration_set import CalibrationSet, decode_clips
from keras_sed.inference.detector import Detector
from keras_sed.inference.loading import pickle_custom_objects, read_trained_model
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.verifier import VERIFIER_FILE, select_verifier_files
from keras_sed.report import Report, format_percent, format_table
from keras_sed.types import FloatArray, PathLike

logger = logging.getLogger(__name__)

MAX_LOSS = 2.0
# With fewer events than this, F1 moves by several points when one event does.
MIN_EVENTS_FOR_F1 = 200
# The converter adds this file to those of a user's network, for the report. It is not exported.
LAYERS_FILE = "layers.json"
# The subprocess exits with this status after it writes an `InputError` to its standard output.
INPUT_ERROR_STATUS = 3
# The subprocess runs for seconds, of which garbage collection would take a large fraction.
_CONVERTER_SCRIPT = (
    "import gc, sys; gc.disable(); from keras_sed.export.tflite_converter import main; "
    "main(*sys.argv[1:]); gc.freeze()"
)


@dataclass(frozen=True)
class Export:
    """The result of `to_tflite` or `to_coral`: file sizes, and a comparison with the Keras model.

    Both models are evaluated on the clips stored in the trained model. `str` gives the tables that
    the `export` command prints.

    Args:
        precision: "int8" or "float".
        sizes: The size of each file, in bytes.
        agreement: The similarity of the two models' frame scores, from 0 to 1.
        before: The Keras model's `Report` on the clips. `None` if it was not validated.
        after: The export's `Report` on the same clips.
        refitted: Whether the model also trained on its validation data.
        validation: The `Report` of `train` or `calibrate`, whose protocol both reports use.
        has_verifier: Whether the model has a verifier, which neither report uses.
        layers_by_precision: For the int8 export of a user's network, the names of its layers with
            weights, under "int8" and "float".

    Example:
        >>> points, metric = Export("int8", {}, agreement=0.99, before=None, after=None).loss
        >>> round(points, 2), metric
        (1.0, 'agreement between frame scores')
    """

    precision: str
    sizes: dict[str, int]
    agreement: float
    before: Report | None
    after: Report | None
    refitted: bool = False
    validation: Report | None = None
    has_verifier: bool = False
    layers_by_precision: dict[str, list[str]] | None = None

    @property
    def uses_validation_set(self) -> bool:
        """Whether the stored clips are unseen, and reproduce the Keras model's `validation`."""
        if self.refitted or self.has_verifier or not (self.before and self.validation):
            return False
        clips_report, validation_report = self.before, self.validation
        return (clips_report.files, clips_report.event.macro) == (
            validation_report.files,
            validation_report.event.macro,
        )

    @property
    def loss(self) -> tuple[float, str]:
        """The percentage points that the export loses, and the name of the metric."""
        if self.before and self.after and self.before.event.macro.references >= MIN_EVENTS_FOR_F1:
            f1_difference = (self.before.event.macro.f1 or 0) - (self.after.event.macro.f1 or 0)
            return 100 * f1_difference, "event F1"
        return 100 * (1 - self.agreement), "agreement between frame scores"

    def __str__(self) -> str:
        paragraphs = [self._format_sizes()]
        if self.layers_by_precision:
            paragraphs.append(_format_layers(self.layers_by_precision))
        if self.before and self.after:
            paragraphs.append(self._format_f1_comparison(self.before, self.after))
        if self.validation and self.before and not self.uses_validation_set:
            reason = "The model trained on these sounds, so these" if self.refitted else "These"
            if self.has_verifier:
                reason = "The stored clips have no audio for the verifier, so these"
            paragraphs.append(
                f"{reason} figures only compare the two runtimes.\nValidation F1, from train or "
                f"calibrate: {format_percent(self.validation.event.macro.f1)}"
            )
        points, metric = self.loss
        paragraphs.append(
            f"Frame scores agree to {format_percent(self.agreement)}%. "
            f"{'Lost' if points > 0 else 'Gained'}: {abs(points):.2f} points of {metric}"
        )
        return "\n\n".join(paragraphs)

    def _format_sizes(self) -> str:
        sizes = {name: size for name, size in self.sizes.items() if name != FLOAT_MODEL_FILE}
        sizes["(total on a device)"] = sum(sizes.values())
        sizes[FLOAT_MODEL_FILE] = self.sizes[FLOAT_MODEL_FILE]
        rows = [(name, f"{size / 1000:.0f}") for name, size in sizes.items()]
        return format_table([("file", "kB"), *rows])

    def _format_f1_comparison(self, before: Report, after: Report) -> str:
        keras_scores = {**before.event.classes, "(macro)": before.event.macro}
        export_scores = {**after.event.classes, "(macro)": after.event.macro}
        rows = [("class", "events", "Keras F1", f"{self.precision} F1")]
        for name, score in keras_scores.items():
            keras_f1, export_f1 = format_percent(score.f1), format_percent(export_scores[name].f1)
            rows.append((name, str(score.references), keras_f1, export_f1))
        clips = "validation clips" if self.uses_validation_set else "clips stored in the model"
        return (
            f"On {before.files} {clips}, {before.protocol}\n{format_table(rows)}\n"
            "events: the number of reference events. F1: event F1, in percent."
        )


def _format_layers(layers_by_precision: dict[str, list[str]]) -> str:
    lines = [
        f"Layers in {precision}: {', '.join(names) or 'none'}"
        for precision, names in layers_by_precision.items()
    ]
    if layers_by_precision["float"]:
        lines.append(
            "Only convolutions are quantized, up to the first recurrent, attention, dense or other "
            "float layer."
        )
    return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def to_tflite(
    model: Detector | PathLike,
    out: PathLike,
    *,
    int8: bool = True,
    max_loss: float = MAX_LOSS,
    overwrite: bool = False,
) -> Export:
    """Export a detector to TFLite, as a model directory that runs without TensorFlow.

    Args:
        model: A trained detector, or the directory that `train` wrote.
        out: The output directory.
        int8: Quantise the encoder to int8, or for your own model, as much of it as can be.
            Otherwise every stage is float.
        max_loss: The largest acceptable loss, in percentage points of macro event F1. With fewer
            than 200 reference events, the metric is the agreement between frame scores.
        overwrite: Replace an earlier export in `out`.

    Returns:
        An `Export` with the file sizes and the comparison with the Keras model.

    Raises:
        InputError: If the conversion fails or loses more than `max_loss`. Nothing is written.

    Example:
        ```python
        print(keras_sed.export.to_tflite("model", "edge"))
        events = keras_sed.load("edge").detect("recording.wav")
        ```
    """
    config, trained_files = read_trained_model(model)
    saving.check_destination(Path(out), overwrite=overwrite, runtime="tflite")
    export_config, files, result = convert_and_compare(
        config, trained_files, int8=int8, max_loss=max_loss
    )
    saving.write_model(Path(out), export_config, files, overwrite=overwrite)
    return result


def convert_and_compare(
    config: DetectorConfig, trained_files: ModelFiles, *, int8: bool, max_loss: float
) -> tuple[DetectorConfig, ModelFiles, Export]:
    """Convert a trained model. Return the export's config, its files and the comparison.

    Raises:
        InputError: If the export loses more than `max_loss` points.
    """
    precision = "int8" if int8 else "float"
    files = _convert_in_subprocess(config, trained_files, precision)
    layers_by_precision = json.loads(files.pop(LAYERS_FILE, b"null"))
    if layers_by_precision and not layers_by_precision["int8"]:
        precision = "float"
    files |= select_verifier_files(trained_files)
    clips = CalibrationSet.from_files(trained_files)
    logger.info("Comparing the export with the Keras model on %d clips", len(clips.targets))
    scorer = TFLiteScorer(config.front_end, files)
    scores = scorer.score_clips(clips.log_mels.astype(np.float32))
    frame_mask = clips.targets.present[..., None]
    result = Export(
        precision,
        sizes={name: len(content) for name, content in files.items()},
        agreement=compute_agreement(clips.scores * frame_mask, scores * frame_mask),
        before=_evaluate_scores(clips.scores, clips, config),
        after=_evaluate_scores(scores, clips, config),
        refitted=config.refitted,
        validation=config.validation,
        has_verifier=VERIFIER_FILE in files,
        layers_by_precision=layers_by_precision,
    )
    points, metric = result.loss
    if not points <= max_loss:
        remedy = (
            "Use --to tflite --float (int8=False), or raise" if int8 else "To accept that, raise"
        )
        raise InputError(
            f"the {precision} export loses {points:.2f} points of {metric}, more than "
            f"max_loss={max_loss:g}, so nothing was written. {remedy} --max-loss.\n\n{result}"
        )
    validation = config.validation
    if result.uses_validation_set and result.after:
        # The stored clips lack their sources, so an interval over them would be too narrow.
        validation = replace(result.after, f1_interval=None)
    files |= get_training_record(trained_files)
    return replace(config, runtime="tflite", validation=validation), files, result


def get_training_record(trained_files: ModelFiles) -> dict[str, bytes]:
    """Return the file that lets `calibrate` exclude training audio, if the model has it."""
    return {name: trained_files[name] for name in trained_files.keys() & {TRAINING_RECORD_FILE}}


def compute_agreement(scores: FloatArray, other_scores: FloatArray) -> float:
    """Return the soft F1 `2ab / (a² + b²)` of two batches of frame scores, macro-averaged."""
    numerator = 2 * (scores * other_scores).sum((0, 1), dtype=np.float64)
    denominator = (scores**2 + other_scores**2).sum((0, 1), dtype=np.float64)
    # Adding one frame to both gives 1 for a class that neither model detects.
    return float(((numerator + 1) / (denominator + 1)).mean())


def _evaluate_scores(
    scores: FloatArray, clips: CalibrationSet, config: DetectorConfig
) -> Report | None:
    """Decode and evaluate `scores` for `clips`. Return `None` if the model was not validated."""
    if config.validation is None or not config.is_validated:
        return None
    classes, hop_seconds = config.classes, config.front_end.exact_hop_seconds
    references = clips.targets.decode_references(classes, hop_seconds, config.decoding.is_point)
    detections = decode_clips(
        clips.targets.mask_scores(scores), config.decoding, classes, hop_seconds
    )
    protocol, seconds = config.validation.protocol, clips.targets.timed_frame_count * hop_seconds
    return metrics.score_with_false_alarms(references, detections, classes, protocol, seconds)


def _convert_in_subprocess(
    config: DetectorConfig, trained_files: ModelFiles, precision: str
) -> ModelFiles:
    with explain_missing_extra():
        if find_spec("tensorflow") is None:
            raise ModuleNotFoundError(name="tensorflow")
    logger.info("Converting to %s TFLite", precision)
    try:
        custom_objects = pickle_custom_objects(config, trained_files)
    except InputError:
        # A notebook's class may use a global that cannot be pickled. A class that is not defined
        # raises the same error again below.
        from keras_sed.export.tflite_converter import convert_detector

        return convert_detector(config, trained_files, int8=precision == "int8")
    with tempfile.TemporaryDirectory() as temporary_directory:
        source_directory, export_directory = (
            Path(temporary_directory, "trained"),
            Path(temporary_directory, "export"),
        )
        saving.write_model(source_directory, config, trained_files, overwrite=False)
        process = subprocess.run(
            [
                sys.executable,
                "-Pc",
                _CONVERTER_SCRIPT,
                source_directory,
                export_directory,
                precision,
            ],
            # This process may have allocated all of the GPU's memory.
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
            capture_output=True,
            input=custom_objects,
        )
        if process.returncode == INPUT_ERROR_STATUS and process.stdout:
            raise InputError(process.stdout.decode(errors="replace").rpartition("\0")[2])
        if process.returncode:
            stderr_lines = process.stderr.decode(errors="replace").splitlines()
            last_lines = format_list(filter(None, stderr_lines[-8:]))
            raise InputError(
                f"conversion failed with exit status {process.returncode}, so nothing was "
                f"written:{last_lines}"
            )
        return saving.read_model(export_directory)[1]
