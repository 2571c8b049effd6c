"""Speed suite: int8 exports against YAMNet and the DCASE baseline, on one core."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from threadpoolctl import threadpool_limits

import keras_sed
from benchmarks.dcase_baseline import SAMPLE_RATE, DcaseBaseline
from benchmarks.inputs import Workspace, measure_export_kilobytes
from benchmarks.tables import Table, TargetResult
from benchmarks.timing import configure_process_for_torch, limit_to_one_core, time_interleaved
from benchmarks.yamnet_head import YAMNetHead
from keras_sed.inference.decoding import decode_events
from keras_sed.types import FloatArray

_YAMNET, _DCASE = "YAMNet", "DCASE baseline"
_TARGET_SPEEDUPS = {"1 s": 5, "10 to 300 s": 8}  # Of `compact` over YAMNet.
# A target applies to the smallest speedup within each of these groups of durations.
_AUDIO_SECONDS_BY_GROUP = {"1 s": (1,), "10 to 300 s": (10, 60, 300)}


def measure_tables(workspace: Workspace) -> Iterator[Table]:
    exports = {name: workspace.ensure_trained_export(name) for name in ("compact", "live")}
    exports["transfer"] = workspace.get_untrained_export("transfer")
    configure_process_for_torch()
    limit_to_one_core()
    torch.set_num_threads(1)
    detectors = {name: keras_sed.load(directory) for name, directory in exports.items()}
    classes, decoding = detectors["compact"].classes, detectors["compact"].description.decoding
    # The peers are untrained, because their weights do not affect their speed.
    peers: dict[str, YAMNetHead | DcaseBaseline] = {
        _YAMNET: YAMNetHead(len(classes), workspace.yamnet_path),
        _DCASE: DcaseBaseline(len(classes)),
    }

    def detect_with_peer(peer: YAMNetHead | DcaseBaseline, samples: FloatArray) -> None:
        list(decode_events([peer.compute_scores(samples)], decoding, classes, peer.hop_seconds))

    all_samples = workspace.read_scenes(SAMPLE_RATE, 30)
    rows, durations_by_length = [], {}
    for audio_seconds in (1, 10, 60, 300):
        samples = all_samples[: audio_seconds * SAMPLE_RATE]
        functions: list[Callable[[], object]] = [
            *(partial(detect_with_peer, peer, samples) for peer in peers.values()),
            *(partial(detector.detect, samples, SAMPLE_RATE) for detector in detectors.values()),
        ]
        with threadpool_limits(1):
            medians = time_interleaved(functions, 3 if audio_seconds > 10 else 30)
        durations = dict(zip([*peers, *detectors], medians, strict=True))
        durations_by_length[audio_seconds] = durations
        row = [f"{audio_seconds} s", *(f"{1000 * durations[peer]:.1f}" for peer in peers)]
        for name in detectors:
            speedups = ", ".join(f"{durations[peer] / durations[name]:.1f}" for peer in peers)
            row.append(f"{1000 * durations[name]:.1f} ({speedups})")
        rows.append(row)

    kilobytes = measure_export_kilobytes(exports["compact"])
    results = [
        *_compare_with_targets(durations_by_length),
        TargetResult("`compact`, kB on a device", kilobytes, target=500, is_upper_bound=True),
    ]
    columns = [f"`{name}`" for name in detectors]
    yield Table("inference", ("Audio", *peers, *columns), rows, results)


def _compare_with_targets(
    durations_by_length: dict[int, dict[str, float]],
) -> Iterator[TargetResult]:
    """Yield each target's speedup, from the seconds of each model on each length of audio."""
    for group, lengths in _AUDIO_SECONDS_BY_GROUP.items():
        group_durations = [durations_by_length[length] for length in lengths]
        speedup = min(durations[_YAMNET] / durations["compact"] for durations in group_durations)
        description = f"`compact`, speedup over YAMNet, on {group}"
        yield TargetResult(description, speedup, _TARGET_SPEEDUPS[group])
