"""The ready-made suite: YAMNet with its default settings and no training, on `scenes`."""

import time
from collections.abc import Sequence
from pathlib import Path

import keras_sed
from benchmarks.accuracy.metrics import compute_firing_share
from benchmarks.accuracy.tasks import Task
from benchmarks.evaluation import EVENT_PROTOCOL, ONSET_PROTOCOL, evaluate_events
from benchmarks.tables import Table, replace_tables
from keras_sed import EventTable

LABEL_BY_YAMNET_CLASS = {
    "Baby cry, infant cry": "baby_cry",
    "Chainsaw": "chainsaw",
    "Dog": "dog",
    "Crowing, cock-a-doodle-doo": "rooster",
    "Sneeze": "sneeze",
}
_HEADER = (
    "Class",
    "Event F1",
    "Onset F1",
    "Segment F1",
    "Segment precision",
    "Distractors that fire",
)


def run_suite(task: Task, page_paths: Sequence[Path]) -> None:
    """Print the table, and replace the one in each of `page_paths`."""
    table = measure_yamnet(task)
    print(table.to_markdown())
    for page_path in page_paths:
        page_path.write_text(replace_tables(page_path.read_text("utf-8"), [table]), "utf-8")


def measure_yamnet(task: Task) -> Table:
    """Score each class, and all together, in percent. A quick task has no distractors."""
    detector = keras_sed.load(task.pretrained_path).with_classes(list(LABEL_BY_YAMNET_CLASS))
    start_time = time.process_time()
    tables = {
        condition: _rename_classes(detector.detect(directory))
        for condition, directory in task.get_audio_directories().items()
    }
    print(f"Detection took {time.process_time() - start_time:.0f} s of processor time")
    report = evaluate_events(task.references, tables["test"], EVENT_PROTOCOL)
    onset_report = evaluate_events(task.references, tables["test"], ONSET_PROTOCOL)

    def create_row(label: str | None) -> list[str]:
        event, onset, segment = (
            breakdown.classes[label] if label else breakdown.macro
            for breakdown in (report.event, onset_report.event, report.segment)
        )
        values = event.f1, onset.f1, segment.f1, segment.precision
        cells = ["" if value is None else f"{100 * value:.1f}" for value in values]
        firing = ""
        if "distractors" in tables:
            events = EventTable(e for e in tables["distractors"] if label in (None, e.label))
            firing = f"{compute_firing_share(events, tables['distractors'].filenames):.1f}"
        return [label or "All", *cells, firing]

    rows = [create_row(label) for label in (*LABEL_BY_YAMNET_CLASS.values(), None)]
    return Table("ready-made", _HEADER, rows)


def _rename_classes(table: EventTable) -> EventTable:
    events = (event.with_names(label=LABEL_BY_YAMNET_CLASS[event.label]) for event in table)
    return EventTable(events, table.filenames)
