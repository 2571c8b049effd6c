"""Labels inside a WAV file: `cue ` points with a name (`labl`) or a length (`ltxt`)."""

import struct
from collections.abc import Iterator
from pathlib import Path

from keras_sed.audio.formats import iter_chunks, parse_format_chunk
from keras_sed.errors import InputError
from keras_sed.labels.tables import LabelFile, detect_encoding

MAX_CHUNK_BYTES = 10**7
_CUE_POINT = struct.Struct("<I16xI")  # The ID and the sample offset.


def read_embedded_labels(path: Path) -> LabelFile | None:
    """Parse the cue regions and named cue points of a WAV file, without reading its samples.

    Return None if it is not a WAV file or has neither. Rows are cue IDs.
    """
    payloads = _read_payloads(path)
    sample_rate = parse_format_chunk(payloads.get(b"fmt ", b"")).sample_rate
    cue_points = payloads.get(b"cue ", b"")[4:]
    cue_points = cue_points[: len(cue_points) - len(cue_points) % _CUE_POINT.size]
    start_samples: dict[int, int] = dict(_CUE_POINT.iter_unpack(cue_points))
    sample_counts: dict[int, int] = {}
    names: dict[int, bytes] = {}
    for chunk_id, payload in _iterate_subchunks(payloads.get(b"LIST", b"")):
        cue_id = int.from_bytes(payload[:4], "little")
        if chunk_id == b"ltxt":
            sample_counts[cue_id] = int.from_bytes(payload[4:8], "little")
            names.setdefault(cue_id, payload[20:].partition(b"\0")[0])
        elif chunk_id == b"labl":
            names[cue_id] = payload[4:].partition(b"\0")[0]
    # Recorders write cue points without names, which are not labels.
    cue_ids = [cue_id for cue_id in start_samples if sample_counts.get(cue_id) or names.get(cue_id)]
    if not (sample_rate and cue_ids):
        return None

    label_file = LabelFile(path, default_recording=path.name)
    encoding = detect_encoding(b"\n".join(names[cue_id] for cue_id in cue_ids), path)
    for cue_id in cue_ids:
        with label_file.collect_row_errors(cue_id):
            start = start_samples[cue_id]
            end = start + sample_counts.get(cue_id, 0)
            label = names[cue_id].decode(encoding, "replace").strip()
            label_file.add_event(None, start / sample_rate, end / sample_rate, label)
    label_file.check_name_encoding(encoding)
    if unnamed_count := len(start_samples) - len(cue_ids):
        label_file.add_warning(f"{unnamed_count} cue points are not used, as they have no name")
    return label_file


def _read_payloads(path: Path) -> dict[bytes, bytes]:
    """Return the `fmt ` and `cue ` chunks, and the contents of all `adtl` lists."""
    payloads: dict[bytes, bytes] = {}
    if not path.is_file():
        return payloads
    try:
        with path.open("rb") as file:
            for chunk_id, start, size in iter_chunks(file):
                file.seek(start)
                if chunk_id == b"LIST" and size >= 4 and file.read(4) == b"adtl":
                    size -= 4
                elif chunk_id not in (b"fmt ", b"cue "):
                    continue
                previous_payload = payloads.get(chunk_id, b"")
                payloads[chunk_id] = previous_payload + file.read(
                    min(size + size % 2, MAX_CHUNK_BYTES + 1)
                )
                if len(payloads[chunk_id]) > MAX_CHUNK_BYTES:
                    raise InputError(f"{path}: has over 10 MB of cue data, which is the limit")
    except OSError:
        return {}  # The audio reader reports an unreadable recording.
    return payloads


def _iterate_subchunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    position = 0
    while position + 8 <= len(content):
        chunk_id, size = struct.unpack_from("<4sI", content, position)
        yield chunk_id, content[position + 8 : position + 8 + size]
        position += 8 + size + size % 2
