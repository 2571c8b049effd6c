"""The accuracy of `search`, against cross-correlation, and the clusters of `discover`."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
from scipy import ndimage

import keras_sed
from benchmarks.tables import print_table
from keras_sed.audio import find_audio_files, read_audio
from keras_sed.audio.spectrum import compute_power_spectrogram
from keras_sed.events import Event, EventTable
from keras_sed.types import FloatArray

_PEER_RATE, _PEER_HOP_SAMPLES = 22_050, 220
_PEER_WINDOW = np.hanning(256).astype(np.float32)
_PEER_FIRST_BIN, _PEER_PEAK_FRAMES = 12, 15


def find_references(hit: Event, references: Sequence[Event]) -> list[Event]:
    """Return the `references` that contain the midpoint of `hit`."""
    midpoint = (hit.onset + hit.offset) / 2
    return [event for event in references if event.onset <= midpoint <= event.offset]


def compute_mean_average_precision(hits: Iterable[Event], references: EventTable) -> float:
    """Score a ranking: a hit's midpoint lies in an event of its class that no better hit has."""
    references_by_file, event_counts = references.by_file(), Counter(e.label for e in references)
    ranks: Counter[str] = Counter()
    precisions: dict[str, list[float]] = defaultdict(list)
    found_events = set()
    for hit in sorted(hits, key=lambda hit: -(hit.score or 0)):
        ranks[hit.label] += 1
        for event in find_references(hit, references_by_file.get(hit.filename, [])):
            if event.label == hit.label and event not in found_events:
                found_events.add(event)
                precisions[hit.label].append((len(precisions[hit.label]) + 1) / ranks[hit.label])
                break
    return fmean(sum(precisions[label]) / count for label, count in event_counts.items())


def score_clusters(sounds: EventTable, references: EventTable) -> tuple[float, float, float]:
    """Return purity, coverage, and the share of `sounds` that lie in a labelled event.

    Purity is the share of the labelled sounds that have their cluster's commonest class. Coverage
    is the share of `references` that contain the midpoint of a sound.
    """
    references_by_file, covered_events = references.by_file(), set()
    counts_by_cluster: dict[str, Counter[str]] = defaultdict(Counter)
    for sound in sounds:
        events = find_references(sound, references_by_file.get(sound.filename, []))
        covered_events.update(events)
        counts_by_cluster[sound.label].update(event.label for event in events[:1])
    labelled_count = sum(counts.total() for counts in counts_by_cluster.values())
    majority_count = sum(max(counts.values(), default=0) for counts in counts_by_cluster.values())
    coverage = len(covered_events) / len(references)
    return majority_count / labelled_count, coverage, labelled_count / len(sounds)


def search_by_correlation(examples_directory: Path, audio_directory: Path) -> list[Event]:
    """Rank the peaks of the normalised cross-correlation of log spectrograms, above 1 kHz."""

    def compute_spectrogram(path: Path) -> FloatArray:
        samples = read_audio(path, _PEER_RATE)
        power = compute_power_spectrogram(samples, _PEER_WINDOW, _PEER_HOP_SAMPLES)
        return np.log(power[:, _PEER_FIRST_BIN:] + 1e-10)

    templates = defaultdict(list)
    for path in find_audio_files(examples_directory).values():
        template = compute_spectrogram(path)
        template -= template.mean()
        templates[path.parent.name].append(template / np.linalg.norm(template))
    hits = []
    for name, path in find_audio_files(audio_directory).items():
        image = compute_spectrogram(path)
        moments = np.stack([image.sum(1), (image**2).sum(1)], 1).astype(float)
        totals = np.pad(moments.cumsum(0), ((1, 0), (0, 0)))
        for label, class_templates in templates.items():
            best = np.full(len(image), -1.0)
            for template in (item for item in class_templates if len(item) <= len(image)):
                length, count = len(template), len(image) - len(template) + 1
                products = template @ image.T
                sums = sum(products[row, row : row + count] for row in range(length))
                first, second = (totals[length:] - totals[:-length]).T
                norms = np.sqrt(np.maximum(second - first**2 / template.size, 1e-6))
                centred = best[length // 2 : length // 2 + count]
                np.maximum(centred, sums / norms, out=centred)
            is_peak = (best == ndimage.maximum_filter1d(best, _PEER_PEAK_FRAMES)) & (best > -1)
            for frame in np.flatnonzero(is_peak):
                seconds = (frame * _PEER_HOP_SAMPLES + len(_PEER_WINDOW) / 2) / _PEER_RATE
                hits.append(Event(seconds, seconds, label, best[frame], name))
    return hits


def run_suite(data_directory: Path, work_directory: Path) -> None:
    """Print the mean average precision of `search`, and the quality of `discover`'s clusters."""
    work_directory.mkdir(parents=True, exist_ok=True)
    examples, test = data_directory / "birds/examples", data_directory / "birds/test"
    birdnet = data_directory / "birdnet/birdnet_v2.4_fp16.tflite"
    index = work_directory / "index"
    rankings: dict[str, Sequence[Event]] = {
        "Spectrogram cross-correlation": search_by_correlation(examples, test / "audio"),
    }
    for name, pretrained in (("`search`", None), ("`search` with BirdNET", birdnet)):
        result = keras_sed.search(examples, test / "audio", index=index, pretrained=pretrained)
        rankings[name] = result.events
    references = keras_sed.labels.read(test / "labels.tsv")
    rows = [
        (name, f"{100 * compute_mean_average_precision(hits, references):.1f}")
        for name, hits in rankings.items()
    ]
    print_table("Search in birds/test", ("System", "Mean average precision"), rows)

    cluster_rows = []
    for task, pretrained in (("finch", None), ("birds", None), ("birds", birdnet)):
        test, page = data_directory / task / "test", work_directory / "clusters.html"
        sounds = keras_sed.discover(
            test / "audio", page, index=index, pretrained=pretrained, overwrite=True
        ).events
        shares = score_clusters(sounds, keras_sed.labels.read(test / "labels.tsv"))
        name = f"`{task}`{' with BirdNET' if pretrained else ''}"
        cluster_rows.append((name, str(len(sounds)), *(f"{share:.0%}" for share in shares)))
    print_table("Clusters", ("Data", "Sounds", "Purity", "Coverage", "Labelled"), cluster_rows)
