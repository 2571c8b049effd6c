"""Conversion of a model's settings to JSON values, in the oldest format that can hold them.

Journals and saved scores store hashes of this JSON, so the text of a format 1 model must never
change. A field that was added after format 1 is therefore left out while it has its default.

To add a field to `DetectorConfig` or to a dataclass inside it, give it a default that means the
behaviour of format 1. Nothing in this module changes.
"""

from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

FORMAT = 2

# The fields that each dataclass had in format 1.
_FORMAT_1_FIELDS = {
    "DetectorConfig": "runtime classes front_end overlap_frames decoding recipe validation "
    "versions tag_thresholds tag_f1 refitted bandwidth_hz history",
    "Features": "sample_rate frame_seconds hop_seconds fft_samples mels clip_frames style "
    "look_ahead_frames step_frames",
    "Decoding": "thresholds smoothing_frames monophonic median_frames bounds",
    "Bounds": "edge gap_frames peak_share",
    "Report": "protocol files event segment psds false_alarms",
    "Protocol": "name collar_seconds offset_share segment_seconds",
    "Breakdown": "macro micro classes",
    "Metrics": "f1 precision recall error_rate references detections matches",
    "FalseAlarms": "count hours",
}


def serialize_settings(settings: Any) -> tuple[dict[str, Any], int]:
    """Return the dataclass `settings` as nested dictionaries, and the format that they need."""
    version = 1

    def convert_value(value: Any) -> Any:
        nonlocal version
        if isinstance(value, dict):
            return {key: convert_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [convert_value(item) for item in value]
        if not is_dataclass(value):
            return value
        format_1_names = _FORMAT_1_FIELDS.get(type(value).__name__, "").split()
        table = {}
        for field in fields(value):
            item = getattr(value, field.name)
            if format_1_names and field.name not in format_1_names:
                if item == _get_default(field):
                    continue
                version = FORMAT
            table[field.name] = convert_value(item)
        return table

    return convert_value(settings), version


def _get_default(field: Field[Any]) -> Any:
    return field.default if field.default_factory is MISSING else field.default_factory()
