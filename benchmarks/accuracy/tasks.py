"""The benchmark's tasks: their data directories, collars, and splits of their training data."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path

import pandas as pd

import keras_sed
from benchmarks.accuracy.results import Condition
from benchmarks.evaluation import evaluate_events
from keras_sed import EventTable
from keras_sed.audio import find_audio_files
from keras_sed.file_utils import write_atomically

COLLAR_SECONDS = {
    "scenes": 0.2,
    "birds": 0.05,
    "breath": 0.2,
    "mouse": 0.01,
    "heart": 0.05,
    "finch": 0.02,
}
MIXTURE_SECONDS = 10
_FOLD_COUNT = 5
_QUICK_SCENE_COUNT = 200


@dataclass(frozen=True)
class Task:
    """One data set. With `is_quick`, a fifth of its training data replaces its test data."""

    name: str
    data_directory: Path
    work_directory: Path
    is_quick: bool = False

    @property
    def collar_seconds(self) -> float:
        return COLLAR_SECONDS[self.name]

    @property
    def is_soundbank(self) -> bool:
        return self.name == "scenes"

    @property
    def train_directory(self) -> Path:
        """The argument of `keras-sed train`."""
        directory = self.data_directory / self.name / "train"
        if self.is_soundbank:
            directory = self.data_directory / "soundbank"
        return self._split_directory(directory, "quick")[0] if self.is_quick else directory

    @property
    def test_directory(self) -> Path:
        """The scored recordings, in `audio/`, with their `labels.tsv`."""
        if not self.is_quick:
            return self.data_directory / self.name / ("" if self.is_soundbank else "test")
        held_out_directory = self.train_directory.with_name("validation")
        if not self.is_soundbank:
            return held_out_directory
        return self._mix_soundbank(held_out_directory, "all", _QUICK_SCENE_COUNT)

    @cached_property
    def references(self) -> EventTable:
        return keras_sed.labels.read(self.test_directory / "labels.tsv")

    @property
    def distractor_directory(self) -> Path | None:
        """Sounds that are none of the classes. They are test data, so quick runs have none."""
        has_distractors = self.is_soundbank and not self.is_quick
        return self.data_directory / "distractors" if has_distractors else None

    @property
    def pretrained_path(self) -> Path:
        """The model that the manual recommends for this kind of sound."""
        name = "birdnet/birdnet_v2.4_fp16" if self.name == "birds" else "yamnet/yamnet"
        return self.data_directory / f"{name}.tflite"

    def compute_f1(self, detections: EventTable) -> float:
        """Return the macro event F1 of `detections` in the test data, in percent."""
        report = evaluate_events(self.references, detections, collar_seconds=self.collar_seconds)
        return 100 * (report.event.macro.f1 or 0)

    def get_audio_directories(self) -> dict[Condition, Path]:
        """Return the directories that every system detects in."""
        directories: dict[Condition, Path] = {"test": self.test_directory / "audio"}
        if self.distractor_directory:
            directories["distractors"] = self.distractor_directory
        return directories

    def prepare_peer_data(self, mixture_count: int = 0) -> tuple[Path, Path]:
        """Return labelled recordings for a peer to train on, and others to validate on.

        A soundbank gives `mixture_count` training mixtures, and up to 150 from other sources.
        """
        if not self.is_soundbank:
            return self._split_directory(self.train_directory, "peers")
        return (
            self._mix_soundbank(self.train_directory, "train", mixture_count),
            self._mix_soundbank(self.train_directory, "validation", min(mixture_count // 4, 150)),
        )

    def _split_directory(self, directory: Path, name: str) -> tuple[Path, Path]:
        output_directory = self.work_directory / "data" / self.name / name
        if not output_directory.exists():
            with write_atomically(output_directory, is_directory=True) as temporary_directory:
                write_split(directory, temporary_directory)
        return output_directory / "train", output_directory / "validation"

    def _mix_soundbank(self, soundbank_directory: Path, part: str, count: int) -> Path:
        output_directory = self.work_directory / "data" / self.name / f"mixtures-{part}-{count}"
        if not output_directory.exists():
            keras_sed.data.mix(
                soundbank_directory,
                output_directory,
                count=count,
                seconds=MIXTURE_SECONDS,
                part=part,
                recipe="compact",
            )
        return output_directory


def write_split(directory: Path, output_directory: Path) -> None:
    """Copy a soundbank or labelled recordings to `train/` and `validation/`, split by group."""
    tables = {
        path.name: pd.read_csv(path, sep="\t", dtype=str, keep_default_na=False)
        for path in (directory / "labels.tsv", directory / "groups.tsv")
        if path.exists()
    }
    paths = list(find_audio_files([directory]).values())
    group_by_name = {path.name: path.name for path in paths}
    if "groups.tsv" in tables:
        group_by_name |= {Path(name).name: group for name, group in tables["groups.tsv"].values}
    # A soundbank's classes are directories.
    file_labels = [(path.name, path.parent.name) for path in paths]
    if "labels.tsv" in tables:
        file_labels = list(tables["labels.tsv"][["filename", "event_label"]].values)
    validation_groups = select_validation_groups(
        (group_by_name[name], label) for name, label in file_labels
    )

    def get_part(path: str | Path) -> str:
        return "validation" if group_by_name[Path(path).name] in validation_groups else "train"

    for path in paths:
        _copy_file(path, output_directory / get_part(path) / path.relative_to(directory))
    for name, table in tables.items():
        for part, rows in table.groupby(table.filename.map(get_part)):
            rows.to_csv(output_directory / part / name, sep="\t", index=False)


def select_validation_groups(group_labels: Iterable[tuple[str, str]]) -> Collection[str]:
    """Return every fifth group, after sorting the groups by their most frequent label."""
    label_counts: dict[str, Counter[str]] = defaultdict(Counter)
    for group, label in group_labels:
        label_counts[group][label] += 1
    groups = sorted(
        label_counts, key=lambda group: (label_counts[group].most_common()[0][0], group)
    )
    return set(groups[1::_FOLD_COUNT])


def split_distractors(directory: Path) -> tuple[list[str], list[str]]:
    """Divide each category's clips in two, so that no source recording is in both halves.

    ESC-50 names a clip FOLD-SOURCE-TAKE-CATEGORY. The results are relative to `directory`.
    """
    names_by_source = defaultdict(list)
    for name, path in sorted(find_audio_files([directory]).items()):
        names_by_source[path.parent.name, path.name.split("-")[1]].append(name)
    halves_by_category: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for (category, _), names in names_by_source.items():
        min(halves_by_category[category], key=len).extend(names)
    first_halves, second_halves = zip(*halves_by_category.values(), strict=True)
    return list(chain(*first_halves)), list(chain(*second_halves))


def copy_files(names: Iterable[str], directory: Path, output_directory: Path) -> None:
    for name in names:
        _copy_file(directory / name, output_directory / name)


def _copy_file(path: Path, output_path: Path) -> None:
    output_path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, output_path)
