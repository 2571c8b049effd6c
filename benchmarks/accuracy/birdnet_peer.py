"""The BirdNET peer: logistic regression on frozen embeddings, for each second and for each file."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

import keras_sed
from benchmarks.accuracy.peer_data import decode_recordings, embed_recordings
from benchmarks.accuracy.results import Result, Training
from benchmarks.accuracy.tasks import Task
from keras_sed.inference.decoding import Decoding
from keras_sed.types import FloatArray

STEP_SECONDS = 1.0
PENALTIES = (1000 / 3, 100 / 3, 10 / 3)
THRESHOLDS = np.arange(1, 20) / 20


class LabelledFiles(NamedTuple):
    """Each file's embeddings `(seconds, size)`, and its targets `(seconds, classes)`."""

    embeddings: list[FloatArray]
    targets: list[np.ndarray]

    def create_examples(self, is_per_file: bool) -> tuple[FloatArray, np.ndarray]:
        features = [create_features(steps, is_per_file) for steps in self.embeddings]
        targets = [rows.any(0, keepdims=True) if is_per_file else rows for rows in self.targets]
        return np.concatenate(features), np.concatenate(targets)


def create_features(embeddings: FloatArray, is_per_file: bool) -> FloatArray:
    """Return a file's mean embedding; or each second's embedding, with that mean as context."""
    mean = embeddings.mean(0, keepdims=True)
    return mean if is_per_file else np.hstack([embeddings, mean.repeat(len(embeddings), 0)])


def load_files(task: Task, directory: Path, classes: Sequence[str]) -> LabelledFiles:
    embeddings = embed_recordings(task, directory / "audio", STEP_SECONDS)
    files = LabelledFiles([], [])
    for filename, events in keras_sed.labels.read(directory / "labels.tsv").by_file().items():
        starts = STEP_SECONDS * np.arange(len(embeddings[filename]))
        targets = np.zeros((len(starts), len(classes)), bool)
        for event in events:
            is_overlapped = (event.onset < starts + STEP_SECONDS) & (event.offset > starts)
            targets[is_overlapped, classes.index(event.label)] = True
        files.embeddings.append(embeddings[filename])
        files.targets.append(targets)
    return files


def fit_head(
    training: LabelledFiles, validation: LabelledFiles, *, is_per_file: bool
) -> tuple[Pipeline, float]:
    """Choose the penalty and a threshold on `validation`, and refit on both sets."""

    def fit_model(files: LabelledFiles, penalty: float) -> Pipeline:
        classifier = LogisticRegression(alpha=penalty, class_weight="balanced", max_iter=300)
        model = make_pipeline(StandardScaler(), OneVsRestClassifier(classifier))
        return model.fit(*files.create_examples(is_per_file))

    features, targets = validation.create_examples(is_per_file)
    scores = {
        penalty: fit_model(training, penalty).predict_proba(features) for penalty in PENALTIES
    }
    best = max(scores, key=lambda penalty: average_precision_score(targets, scores[penalty]))
    threshold = max(
        THRESHOLDS,
        key=lambda value: f1_score(targets, scores[best] > value, average="macro", zero_division=0),
    )
    all_files = LabelledFiles(
        training.embeddings + validation.embeddings, training.targets + validation.targets
    )
    return fit_model(all_files, best), float(threshold)


def run_birdnet(task: Task) -> Result:
    references = keras_sed.labels.read(task.train_directory / "labels.tsv")
    classes = sorted({event.label for event in references})
    training, validation = (load_files(task, path, classes) for path in task.prepare_peer_data())
    second_head, threshold = fit_head(training, validation, is_per_file=False)
    file_head, _ = fit_head(training, validation, is_per_file=True)

    second_scores, file_scores = {}, {}
    for filename, steps in embed_recordings(
        task, task.test_directory / "audio", STEP_SECONDS
    ).items():
        second_scores[filename] = second_head.predict_proba(create_features(steps, False))
        scores = file_head.predict_proba(create_features(steps, True))[0]
        file_scores[filename] = dict(zip(classes, scores.tolist(), strict=True))
    decoding = Decoding(thresholds=(threshold,) * len(classes), smoothing_frames=1)
    detections = decode_recordings(second_scores, decoding, classes, STEP_SECONDS)
    return Result(
        training=Training(details={"threshold": threshold}),
        detections={"test": detections},
        file_scores=file_scores,
    )
