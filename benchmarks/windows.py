"""The windows suite: the windows of `detect`, against the AdaMD paper's one pass over each file."""

from pathlib import Path

import numpy as np

import keras_sed
from benchmarks.evaluation import ONSET_PROTOCOL, evaluate_events, get_keras_scorer
from benchmarks.tables import print_table
from keras_sed import EventTable
from keras_sed.audio import read_audio
from keras_sed.report import format_percent

_F1_COLUMNS = "Onset F1", "Event F1", "Segment F1"


def run_suite(model_directory: Path, soundbank_directory: Path, mixtures_directory: Path) -> None:
    """Score a Keras model on mixtures of three windows, from the validation sounds."""
    detector = keras_sed.load(model_directory)
    features = detector.description.front_end
    seconds = 3 * features.clip_seconds
    references = keras_sed.data.mix(
        soundbank_directory,
        mixtures_directory,
        count=100,
        seconds=seconds,
        part="validation",
    )
    scorer, audio_directory = get_keras_scorer(detector), mixtures_directory / "audio"
    whole_file_events = []
    for filename in references.filenames:
        samples = read_audio(audio_directory / filename, features.sample_rate)
        scores = scorer.model.predict_on_batch(scorer.front_end(samples[np.newaxis]))["strong"]
        whole_file_events += detector.decode(scores[0], filename)
    detections_by_input = {
        "overlapping windows": detector.detect(audio_directory),
        "whole files": EventTable(whole_file_events, references.filenames),
    }
    rows = [
        (name, *_format_f1_scores(references, detections))
        for name, detections in detections_by_input.items()
    ]
    title = f"Macro averages on {seconds:.0f} s mixtures of the validation sounds, in percent"
    print_table(title, ("Input", *_F1_COLUMNS), rows)


def _format_f1_scores(references: EventTable, detections: EventTable) -> list[str]:
    """Return the cells under `_F1_COLUMNS`."""
    onset_report = evaluate_events(references, detections, ONSET_PROTOCOL)
    event_report = evaluate_events(references, detections)
    return [
        format_percent(metrics.macro.f1)
        for metrics in (onset_report.event, event_report.event, event_report.segment)
    ]
