"""The YAMNet peer: a recurrent head on frozen embeddings, ten to the second."""

import time
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from sklearn.metrics import average_precision_score
from torch import Tensor, nn

import keras_sed
from benchmarks.accuracy.peer_data import decode_recordings, embed_recordings, tune_decoding
from benchmarks.accuracy.results import Result, Training
from benchmarks.accuracy.tasks import Task
from keras_sed.events import encode_frame_targets
from keras_sed.types import FloatArray

STEP_SECONDS = 0.1
FRAMES_PER_STEP = 5  # The head predicts this many frames for each embedding.
HOP_SECONDS = STEP_SECONDS / FRAMES_PER_STEP
MIXTURE_COUNT = 400
BATCH_SIZE = 16
EPOCH_COUNT = 24
LEARNING_RATE = 0.003


class RecurrentHead(nn.Module):
    def __init__(self, embedding_size: int, class_count: int) -> None:
        super().__init__()
        self.projection = nn.Sequential(
            nn.Dropout1d(0.3), nn.Conv1d(embedding_size, 96, 1), nn.BatchNorm1d(96), nn.ReLU()
        )
        self.gru = nn.GRU(96, 64, batch_first=True, bidirectional=True)
        self.output = nn.Linear(128, FRAMES_PER_STEP * class_count)

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map embeddings `(batch, steps, size)` to logits `(batch, frames, classes)`."""
        states, _ = self.gru(self.projection(embeddings.sqrt().mT).mT)
        return self.output(states).unflatten(2, (FRAMES_PER_STEP, -1)).flatten(1, 2)

    @torch.inference_mode()
    def compute_scores(self, embeddings: Mapping[str, FloatArray]) -> dict[str, FloatArray]:
        self.eval()
        return {
            filename: self(torch.from_numpy(steps)[None])[0].sigmoid().numpy()
            for filename, steps in embeddings.items()
        }


class MixtureSet:
    """The embeddings, reference events and frame targets of a directory of mixtures."""

    def __init__(self, task: Task, directory: Path, classes: Sequence[str]) -> None:
        self.embeddings = embed_recordings(task, directory / "audio", STEP_SECONDS)
        events_by_file = keras_sed.labels.read(directory / "labels.tsv").by_file()
        self.references = [events_by_file[filename] for filename in self.embeddings]
        self.inputs = torch.from_numpy(np.stack([*self.embeddings.values()]))
        frame_count = FRAMES_PER_STEP * self.inputs.shape[1]
        targets = [
            encode_frame_targets(events, classes, frame_count=frame_count, hop_seconds=HOP_SECONDS)
            for events in self.references
        ]
        self.targets = torch.from_numpy(np.stack(targets))


def train_head(training: MixtureSet, validation: MixtureSet) -> tuple[RecurrentHead, int]:
    """Return the head of the epoch with the best validation average precision, and the steps."""
    head = RecurrentHead(training.inputs.shape[2], training.targets.shape[2])
    step_count = EPOCH_COUNT * -(-len(training.inputs) // BATCH_SIZE)
    optimizer = torch.optim.AdamW(head.parameters(), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, step_count)
    best_head, best_precision = head, 0.0
    for _ in range(EPOCH_COUNT):
        head.train()
        for indices in torch.randperm(len(training.inputs)).split(BATCH_SIZE):
            logits, targets = head(training.inputs[indices]), training.targets[indices]
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(logits, targets).backward()
            optimizer.step()
            schedule.step()
        with torch.inference_mode():
            logits = head.eval()(validation.inputs)
        precision = average_precision_score(
            validation.targets.flatten(0, 1) > 0.5, logits.flatten(0, 1)
        )
        if precision > best_precision:
            best_head, best_precision = deepcopy(head), precision
    return best_head, step_count


def run_yamnet(task: Task, seed: int) -> Result:
    torch.manual_seed(seed)
    directories = task.prepare_peer_data(MIXTURE_COUNT)
    classes = sorted(
        {event.label for event in keras_sed.labels.read(directories[0] / "labels.tsv")}
    )
    training, validation = (MixtureSet(task, directory, classes) for directory in directories)
    start_time = time.process_time()
    head, step_count = train_head(training, validation)
    details = {"head_processor_seconds": time.process_time() - start_time}
    validation_scores = [*head.compute_scores(validation.embeddings).values()]
    decoding = tune_decoding(task, validation_scores, validation.references, classes, HOP_SECONDS)

    detections = {}
    for condition, directory in task.get_audio_directories().items():
        scores = head.compute_scores(embed_recordings(task, directory, STEP_SECONDS))
        detections[condition] = decode_recordings(scores, decoding, classes, HOP_SECONDS)
    return Result(training=Training(step_count=step_count, details=details), detections=detections)
