"""A recording's frame scores as an `.npz` file, written and read a block at a time.

It holds the arrays `scores`, shaped `(frames, classes)`, `classes` and `hop_seconds`, and the
fields of a `Provenance`.
"""

import hashlib
import io
import json
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_sed.audio.metadata import RecordingMetadata
from keras_sed.errors import InputError
from keras_sed.file_utils import write_atomically
from keras_sed.inference import saving
from keras_sed.inference.saving import DetectorConfig, ModelFiles
from keras_sed.inference.serialization import serialize_settings
from keras_sed.inference.verifier import PRETRAINED_FILE
from keras_sed.types import FloatArray

_WEIGHT_SUFFIXES = (".keras", ".tflite")
_BLOCK_VALUES = 1 << 18
_MAX_FIELD_BYTES = 1 << 24
_READ_ERRORS = OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error


class Provenance(NamedTuple):
    """Identifies the audio (`stamp`, `checksum`, `channel`) and the `network` behind the scores.

    Format 1 files have only `stamp` and a start time.
    """

    stamp: str
    checksum: str
    channel: int | None
    network: str
    metadata: RecordingMetadata


def compute_network_id(description: DetectorConfig, files: ModelFiles) -> str:
    """Hash what determines frame scores. Calibration and thresholds do not change the result."""
    weight_file_names = sorted(
        name
        for name in files
        if name.endswith(_WEIGHT_SUFFIXES)
        and name not in (saving.COMPILED_ENCODER_FILE, PRETRAINED_FILE)
    )
    # A server does not disclose its weights, so the scores of its self-test identify it.
    weights_digest = _hash_contents(
        *(files[name] for name in weight_file_names or [saving.SELF_TEST_FILE])
    )
    front_end, _ = serialize_settings(description.front_end)
    settings = [description.classes, front_end, description.overlap_frames]
    if description.short_window_frames:  # Without it, the ID of a format 1 model is unchanged.
        settings.append(description.short_window_frames)
    return hashlib.sha256(json.dumps([weights_digest, settings]).encode()).hexdigest()[:32]


def check_network(path: Path, provenance: Provenance, network_id: str) -> None:
    """Raise if the scores in `path` state a network other than `network_id`."""
    if provenance.network not in ("", network_id):
        raise InputError(
            f"{path}: is from another model: its scores are of network {provenance.network[:8]}, "
            f"and this model is network {network_id[:8]}. Use the model that saved them, or a "
            "recalibrated copy of it, or give the audio"
        )


def write_blocks(
    blocks: Iterable[FloatArray], path: Path, description: DetectorConfig, provenance: Provenance
) -> Iterator[FloatArray]:
    """Yield `blocks` unchanged, and write them to `path` atomically once they are exhausted."""
    metadata = provenance.metadata
    fields = {
        "classes": description.classes,
        "hop_seconds": description.front_end.exact_hop_seconds,
        "start": metadata.start.isoformat() if metadata.start else "",
        "time_expansion": metadata.time_expansion,
        "start_conflict": metadata.conflict,
        "stamp": provenance.stamp,
        "checksum": provenance.checksum,
        "channel": provenance.channel,
        "network": provenance.network,
    }
    arrays = {name: np.array(value) for name, value in fields.items() if value is not None}
    with (
        write_atomically(path, is_directory=False, overwrite=True) as temporary_path,
        tempfile.TemporaryFile(dir=temporary_path.parent) as values_file,
    ):
        frame_count = 0
        for block in blocks:
            values_file.write(np.asarray(block, "<f4").tobytes())
            frame_count += len(block)
            yield block
        values_file.seek(0)
        temporary_path.write_bytes(saving.pack_arrays(**arrays))
        shape = frame_count, len(description.classes)
        with (
            zipfile.ZipFile(temporary_path, "a") as npz,
            npz.open("scores.npy", "w", force_zip64=True) as npy,
        ):
            header = {"descr": "<f4", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(npy, header)
            shutil.copyfileobj(values_file, npy)


def read_blocks(path: Path, description: DetectorConfig, files: ModelFiles) -> Iterator[FloatArray]:
    """Yield the scores in `path`. Raise `InputError` unless this model's network computed them."""
    classes, hop_seconds = list(description.classes), description.front_end.exact_hop_seconds
    with _open_npz(path) as npz:
        saved_classes, saved_hop_seconds = (
            _read_field(npz, "classes"),
            _read_field(npz, "hop_seconds"),
        )
        if saved_classes != classes or not math.isclose(saved_hop_seconds, hop_seconds):
            raise InputError(
                f"{path}: is from another model, with a hop of {saved_hop_seconds:g} s and "
                f"classes {saved_classes}"
            )
        check_network(path, read_provenance(path), compute_network_id(description, files))
        with npz.open("scores.npy") as member:
            np.lib.format.read_magic(member)
            shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
            if shape[1:] != (len(classes),) or fortran_order or dtype != "<f4":
                raise ValueError("scores must be float32, shaped (frames, classes)")
            block_bytes = _BLOCK_VALUES // len(classes) * len(classes) * 4
            while content := member.read(block_bytes):
                block = np.frombuffer(content, "<f4")
                if not np.isfinite(block).all():
                    raise ValueError("scores must be finite")
                yield block.reshape(-1, len(classes))


def read_provenance(path: Path) -> Provenance:
    """Read the fields of `path` that describe its audio and network, and not the scores."""
    with _open_npz(path) as npz:

        def read_optional(name: str, default: object) -> Any:
            return _read_field(npz, name) if f"{name}.npy" in npz.namelist() else default

        start = read_optional("start", "")
        metadata = RecordingMetadata(
            datetime.fromisoformat(start) if start else None,
            max(int(read_optional("time_expansion", 1)), 1),
            str(read_optional("start_conflict", "")),
        )
        stamp, checksum, network = (
            str(read_optional(name, "")) for name in ("stamp", "checksum", "network")
        )
        return Provenance(stamp, checksum, read_optional("channel", None), network, metadata)


@lru_cache(maxsize=1)
def _hash_contents(*contents: bytes) -> str:
    """Hash `contents`. It is cached, because a run checks every score file against one model."""
    return "".join(hashlib.sha256(content).hexdigest() for content in contents)


@contextmanager
def _open_npz(path: Path) -> Iterator[zipfile.ZipFile]:
    if not path.is_file():
        raise InputError(f"{path}: cannot be read as saved scores: it is not a regular file")
    try:
        with zipfile.ZipFile(path) as npz:
            yield npz
    except InputError:
        raise
    except _READ_ERRORS as error:
        raise InputError(f"{path}: cannot be read as saved scores: {error}") from error


def _read_field(npz: zipfile.ZipFile, name: str) -> Any:
    with npz.open(f"{name}.npy") as member:
        return np.load(io.BytesIO(member.read(_MAX_FIELD_BYTES)), allow_pickle=False).tolist()
