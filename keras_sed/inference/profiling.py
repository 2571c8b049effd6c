"""Measures a detector's streaming speed and memory use on this machine."""

import platform
import time
from dataclasses import dataclass
from importlib.metadata import version

import numpy as np
import psutil

from keras_sed.inference.detector import Detector
from keras_sed.inference.saving import Runtime


@dataclass(frozen=True)
class Profile:
    """The result of `profile_detector`. `speed` is seconds of audio per second of wall time."""

    runtime: str
    machine: str
    speed: float
    memory_megabytes: float

    def __str__(self) -> str:
        warning = ": too slow to listen" if self.speed < 1 else ""
        rows = [
            ("runtime", self.runtime),
            ("machine", self.machine),
            ("speed", f"{self.speed:.1f} times real time{warning}"),
            ("memory", f"{self.memory_megabytes:.0f} MB"),
        ]
        return "\n".join(f"{name:10}{value}" for name, value in rows)


def profile_detector(detector: Detector, min_seconds: float = 2.0) -> Profile:
    """Run streaming detection on noise, one step per block, for at least `min_seconds`."""
    features = detector.description.front_end
    block_samples = features.step_frames * features.hop_samples
    shape = 4 * features.clip_samples // block_samples, block_samples
    blocks = np.random.default_rng(0).normal(0, 0.01, shape).astype(np.float32)
    start_time, sample_count = time.perf_counter(), 0
    while not sample_count or time.perf_counter() - start_time < min_seconds:
        list(detector.follow(blocks))
        sample_count += blocks.size
    return Profile(
        runtime=_describe_runtime(detector.description.runtime),
        machine=f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        speed=sample_count / features.sample_rate / (time.perf_counter() - start_time),
        memory_megabytes=psutil.Process().memory_info().rss / 1e6,
    )


def _describe_runtime(runtime: Runtime) -> str:
    match runtime:
        case "keras":
            return f"Keras {version('keras')}"
        case "serving":
            return "a SavedModel"
        case "tflite" | "coral" | "pretrained":
            from keras_sed.inference.backends.tflite import get_runtime_version

            suffix = ", with the encoder on an Edge TPU" if runtime == "coral" else ""
            return get_runtime_version() + suffix
