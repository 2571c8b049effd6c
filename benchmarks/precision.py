"""Whether thresholds from `calibrate --min-precision` keep that precision on `birds/test`."""

from collections.abc import Sequence
from pathlib import Path

import keras_sed
from benchmarks.accuracy.recipes import ensure_trained_model
from benchmarks.accuracy.tasks import Task
from benchmarks.tables import print_table
from keras_sed import Detector
from keras_sed.report import Report, format_percent

MIN_PRECISIONS = (0.7, 0.8, 0.9)
HEADER = ("Thresholds", "Detections", "Precision", "Recall", "Precision within the collar")


def run_suite(
    data_directory: Path,
    work_directory: Path,
    *,
    model: Path | None,
    calibration_directory: Path | None,
    is_quick: bool,
    train_options: Sequence[str],
) -> None:
    """Print pooled scores. Without `model`, train one on four fifths of the training data.

    `calibration_directory` has labelled recordings that the model did not train on: by default,
    the other fifth. With `is_quick`, those are scored too, which only checks that the code runs.
    """
    split_task = Task("birds", data_directory, work_directory / "precision", is_quick=True)
    task = split_task if is_quick else Task("birds", data_directory, work_directory)
    if model is None:
        _, model = ensure_trained_model(split_task, "default", 0, train_options)
    detector = keras_sed.load(model)
    rows = [["best F1, from training", *score_detector(detector, task)]]
    for min_precision in MIN_PRECISIONS:
        name = f"--min-precision {min_precision:g}"
        try:
            calibrated_detector = keras_sed.recalibrate(
                detector,
                calibration_directory or split_task.test_directory,
                min_precision=min_precision,
            )
        except keras_sed.InputError as error:
            rows.append([f"{name}: {error}", *["n/a"] * (len(HEADER) - 1)])
        else:
            rows.append([name, *score_detector(calibrated_detector, task)])
    print_table(f"All classes pooled on {task.test_directory}, in %", HEADER, rows)


def score_detector(detector: Detector, task: Task) -> list[str]:
    """Return the cells after the first of `HEADER`."""
    detections = detector.detect(task.test_directory / "audio")
    report = keras_sed.evaluate(
        task.references, detections, curves=True, collar_seconds=task.collar_seconds
    )
    assert isinstance(report, Report)
    assert report.curves
    curve = report.curves.micro  # Its last point has all detections.
    ratios = (curve.precision[-1], curve.recall[-1]) if detections else (None, 0.0)
    return [str(len(detections)), *map(format_percent, (*ratios, report.event.micro.precision))]
