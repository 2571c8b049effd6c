"""Speed suite: the latency, CPU time and memory of `listen` with the `live` recipe."""

import io
import math
import subprocess
import sys
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import BinaryIO, cast

import numpy as np
import psutil

import keras_sed
from benchmarks.inputs import Workspace, convert_to_pcm
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import KERAS_SED_COMMAND
from benchmarks.yamnet_head import SAMPLE_RATE, STEP_SAMPLES, WINDOW_SAMPLES, YAMNetEmbedder
from keras_sed import Detector, Event
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.listening import Message, Notice, Pipe, listen, to_json
from keras_sed.listening.sources import AudioSource, Block
from keras_sed.types import FloatArray

_BYTES_PER_SAMPLE = 2
_BYTES_PER_SECOND = _BYTES_PER_SAMPLE * SAMPLE_RATE
# Copies standard input to standard output in blocks of 125 ms, as arecord delivers them. Its
# argument is the speed, as a multiple of real time.
_WRITER_SCRIPT = """
import os, sys, time
pcm, speed, start_time = sys.stdin.buffer.read(), float(sys.argv[1]), time.monotonic()
for offset in range(0, len(pcm), 4000):
    time.sleep(max(start_time + offset / 32_000 / speed - time.monotonic(), 0))
    os.write(1, pcm[offset : offset + 4000])
"""


class _OnDemandSource(AudioSource):
    """Yields each block only when `listen` asks for it, and counts the `delivered_seconds`."""

    def __init__(self, samples: FloatArray, sample_rate: int, block_seconds: float) -> None:
        super().__init__()
        self._samples, self._sample_rate = samples, sample_rate
        self._block_samples = round(sample_rate * block_seconds)
        self.delivered_seconds = 0.0

    def read_items(self) -> Generator[Block, None, None]:
        for start in range(0, len(self._samples), self._block_samples):
            samples = self._samples[start : start + self._block_samples]
            block = Block(samples, self._sample_rate, start / self._sample_rate, arrival_time=0)
            self.delivered_seconds = block.end
            yield block


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    export_directory = workspace.ensure_trained_export("live")
    detector = keras_sed.load(export_directory)
    yield _measure_latency(detector, workspace.scenes_directory)
    pcm = convert_to_pcm(workspace.read_scenes(SAMPLE_RATE)).tobytes()
    yield _compare_cpu_time(detector, YAMNetEmbedder(workspace.yamnet_path), pcm)
    yield _measure_memory(export_directory, pcm)


def _measure_latency(detector: Detector, scenes_directory: Path) -> Table:
    audio_paths = find_audio_files([scenes_directory / "audio"])
    references_by_file = keras_sed.labels.read(scenes_directory / "labels.tsv").by_file()
    rows, median_latencies = [], []
    for sample_rate, block_seconds in ((SAMPLE_RATE, 0.01), (SAMPLE_RATE, 0.125)):
        latencies: list[float] = []
        for filename, references in references_by_file.items():
            samples = read_audio(audio_paths[filename], sample_rate)
            source = _OnDemandSource(samples, sample_rate, block_seconds)
            latencies += _measure_onset_latencies(detector, source, references)
        median_latencies.append(median(latencies))
        name = f"{sample_rate // 1000} kHz, in blocks of {1000 * block_seconds:g} ms"
        rows.append((name, f"{median_latencies[-1]:.3f}"))
    result = TargetResult(
        "`live`, seconds of latency", median_latencies[0], target=0.5, is_upper_bound=True
    )
    return Table("latency", ("Input", "Seconds"), rows, [result])


def _measure_onset_latencies(
    detector: Detector, source: _OnDemandSource, references: Sequence[Event]
) -> Iterator[float]:
    """Yield the seconds of audio between each reference's onset and its first onset notice.

    A reference with no notice until one second after its offset is skipped.
    """
    notice_seconds_by_class: dict[str, list[float]] = {label: [] for label in detector.classes}

    def record_onset(message: Message) -> None:
        if isinstance(message, Notice) and message.offset is None:
            notice_seconds_by_class[message.event_label].append(source.delivered_seconds)

    listen(detector, source, record_onset)
    for reference in references:
        for notice_seconds in notice_seconds_by_class.get(reference.label, []):
            if reference.onset < notice_seconds < reference.offset + 1:
                yield notice_seconds - reference.onset
                break


def _compare_cpu_time(detector: Detector, yamnet: YAMNetEmbedder, pcm: bytes) -> Table:
    """Compare `listen` with YAMNet, which runs without a head, decoding, a queue or output."""

    def run_listen(stream: BinaryIO) -> None:
        output, source = io.StringIO(), Pipe(stream, sample_rate=SAMPLE_RATE)
        listen(detector, source, lambda message: print(to_json(message), file=output))

    def run_yamnet(stream: BinaryIO) -> None:
        window = np.zeros(WINDOW_SAMPLES, np.float32)
        for samples in _read_pcm_blocks(stream, STEP_SAMPLES):
            if len(samples) == STEP_SAMPLES:
                window = np.concatenate([window[STEP_SAMPLES:], samples])
                yamnet.embed_window(window)

    rows, speedups = [], []
    for name, speed, seconds in (("in real time", 1, 8), ("as fast as it is read", math.inf, 120)):
        rounds = []
        for round_index in range(3):  # Each round has other audio.
            excerpt = pcm[round_index * seconds * _BYTES_PER_SECOND :][
                : seconds * _BYTES_PER_SECOND
            ]
            rounds.append(
                [_measure_cpu_milliseconds(run, excerpt, speed) for run in (run_listen, run_yamnet)]
            )
        listen_ms, yamnet_ms = np.median(rounds, axis=0).tolist()
        speedups.append(yamnet_ms / listen_ms)
        rows.append((name, f"{listen_ms:.1f}", f"{yamnet_ms:.1f}", f"{speedups[-1]:.1f}"))
    result = TargetResult("`listen`, speedup over YAMNet in CPU time, in real time", speedups[0], 2)
    return Table("listening", ("Input rate", "`listen`", "YAMNet", "Speed-up"), rows, [result])


def _read_pcm_blocks(stream: BinaryIO, block_samples: int) -> Iterator[FloatArray]:
    for content in iter(partial(stream.read, _BYTES_PER_SAMPLE * block_samples), b""):
        yield np.frombuffer(content, "<i2") / np.float32(32_768)


def _measure_cpu_milliseconds(
    consume_stream: Callable[[BinaryIO], None], pcm: bytes, speed: float
) -> float:
    """Pipe `pcm` into `consume_stream`. Return the CPU time of all threads per 10 s of audio."""
    command = [sys.executable, "-c", _WRITER_SCRIPT, str(speed)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdin
        writer.stdin.write(pcm)
        writer.stdin.close()
        start_time = time.process_time()
        consume_stream(cast(BinaryIO, writer.stdout))
    audio_seconds = len(pcm) / _BYTES_PER_SECOND
    return 1000 * (time.process_time() - start_time) * 10 / audio_seconds


def _measure_memory(export_directory: Path, pcm: bytes) -> Table:
    """Pipe three hours of audio into the command, and sample its resident memory."""
    arguments = "listen", str(export_directory), "--input", "-", "--rate", str(SAMPLE_RATE)
    repeats_per_hour = round(3600 * _BYTES_PER_SECOND / len(pcm))
    megabytes_by_hour = {}
    with subprocess.Popen(
        [*KERAS_SED_COMMAND, *arguments], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
    ) as process:
        assert process.stdin
        for hour in (1, 2, 3):
            for _ in range(repeats_per_hour):
                process.stdin.write(pcm)
            megabytes_by_hour[hour] = psutil.Process(process.pid).memory_info().rss / 1e6
    row = "MB", *(f"{megabytes:.0f}" for megabytes in megabytes_by_hour.values())
    return Table("listening memory", ("Hours of audio", *map(str, megabytes_by_hour)), [row])
