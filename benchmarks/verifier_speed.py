"""Speed suite: a model with a YAMNet verifier, against YAMNet alone, on one core."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

import keras_sed
from benchmarks.inputs import Workspace
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import limit_to_one_core, time_interleaved
from benchmarks.yamnet_head import SAMPLE_RATE, YAMNetEmbedder
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.inference.verifier import uses_verifier
from keras_sed.types import FloatArray

_SCENES_PER_MINUTE, _MINUTE_COUNT = 6, 5
_SPARSE_AUDIO = "5 min, with an event a minute"
_OPTIONS_BY_MODEL = {
    "verified transfer": "`--pretrained yamnet`",
    "verified compact": "`--pretrained yamnet --recipe compact`",
}


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    detectors = {
        options: keras_sed.load(workspace.ensure_trained_export(name))
        for name, options in _OPTIONS_BY_MODEL.items()
    }
    if not all(uses_verifier(detector.description.decoding) for detector in detectors.values()):
        raise SystemExit("a model's calibration gave its verifier no weight, so it never runs")
    yamnet = YAMNetEmbedder(workspace.yamnet_path)
    samples_by_name = {
        _SPARSE_AUDIO: _read_sparse_scenes(workspace),
        "2 min of the scenes, with about nine a minute": workspace.read_scenes(SAMPLE_RATE, 12),
    }
    limit_to_one_core()
    rows, results = [], []
    for name, samples in samples_by_name.items():
        functions = (
            partial(yamnet.embed_audio, samples),
            *(partial(detector.detect, samples, SAMPLE_RATE) for detector in detectors.values()),
        )
        with threadpool_limits(1):
            yamnet_seconds, *durations = time_interleaved(functions, round_count=3, warm_up=False)
        cells = (f"{seconds:.2f} ({yamnet_seconds / seconds:.1f})" for seconds in durations)
        rows.append((name, f"{yamnet_seconds:.2f}", *cells))
        if name == _SPARSE_AUDIO:
            results = [
                TargetResult(f"{options}, speedup over YAMNet alone", yamnet_seconds / seconds, 3)
                for options, seconds in zip(detectors, durations, strict=True)
            ]
    yield Table("verifier", ("Audio", "YAMNet alone", *detectors), rows, results)


def _read_sparse_scenes(workspace: Workspace) -> FloatArray:
    """Concatenate scenes, so that each minute has one with a single event and five with none."""
    paths = find_audio_files([workspace.scenes_directory / "audio"])
    events_by_file = keras_sed.labels.read(workspace.scenes_directory / "labels.tsv").by_file()
    empty_names, single_event_names = (
        iter([name for name, events in events_by_file.items() if len(events) == event_count])
        for event_count in (0, 1)
    )
    names = [
        next(empty_names if index % _SCENES_PER_MINUTE else single_event_names)
        for index in range(_SCENES_PER_MINUTE * _MINUTE_COUNT)
    ]
    return np.concatenate([read_audio(paths[name], SAMPLE_RATE) for name in names])
