"""What the peers that run in this process share: embeddings, and decoding tuned on validation."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.accuracy.results import Detections
from benchmarks.accuracy.tasks import Task
from benchmarks.evaluation import EVENT_PROTOCOL
from keras_sed import Event
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.calibration import search
from keras_sed.data.synthesis import compute_rms
from keras_sed.file_utils import write_atomically
from keras_sed.inference.decoding import Decoding, decode_events
from keras_sed.pretrained import load_pretrained
from keras_sed.recipes import Calibration
from keras_sed.types import FloatArray

_AUDIO_RMS = 0.05


def embed_recordings(
    task: Task, audio_directory: Path, step_seconds: float
) -> dict[str, FloatArray]:
    """Return each file's embeddings `(steps, size)`, of a window centred on each step.

    The task's pretrained model gets each recording at one level. The results are cached.
    """
    name = "-".join(audio_directory.parts[-2:])
    cache_path = task.work_directory / "data" / task.name / f"embeddings-{name}.npz"
    if not cache_path.exists():
        model = load_pretrained(task.pretrained_path)
        step_samples, window_samples = round(step_seconds * model.sample_rate), model.window_samples
        embeddings = {}
        for filename, path in find_audio_files([audio_directory]).items():
            samples = read_audio(path, model.sample_rate)
            samples = samples * (_AUDIO_RMS / max(compute_rms(samples), 1e-6))
            padded = np.pad(samples, ((window_samples - step_samples) // 2, window_samples))
            # The last step is left out if less than a tenth of it has audio.
            starts = range(0, len(samples) - step_samples // 10, step_samples)
            windows = (padded[start : start + window_samples] for start in starts)
            embeddings[filename] = model.run_windows(windows).embeddings.astype(np.float16)
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(cache_path, is_directory=False) as path, path.open("wb") as file:
            np.savez(file, **embeddings)
    with np.load(cache_path) as archive:
        return {filename: archive[filename].astype(np.float32) for filename in archive}


def tune_decoding(
    task: Task,
    scores: Sequence[FloatArray],
    references: Sequence[Sequence[Event]],
    classes: Sequence[str],
    hop_seconds: float,
) -> Decoding:
    """Tune the event-level decoding of keras-sed on a peer's validation `scores`."""
    config = Calibration(
        protocol=EVENT_PROTOCOL, collar_seconds=task.collar_seconds, decoder="events"
    )
    decoding = search.create_default_decoding(config, [100] * len(classes))
    return search.tune_decoding(scores, references, decoding, classes, hop_seconds, config)


def decode_recordings(
    scores: Mapping[str, FloatArray], decoding: Decoding, classes: Sequence[str], hop_seconds: float
) -> Detections:
    events = [
        event.with_names(filename=filename)
        for filename, frames in scores.items()
        for event in decode_events([frames], decoding, classes, hop_seconds)
    ]
    return Detections.from_events(events, scores)
