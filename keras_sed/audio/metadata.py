"""A recording's start time and time expansion, from its header and its file name."""

import re
import struct
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

from guano import GuanoFile

from keras_sed.audio import formats
from keras_sed.errors import InputError

_UTC_OFFSET = re.compile(r"(?:UTC|GMT|Z)?(?:([+-])(\d{1,2})(?::? ?(\d{1,2}))?)?", re.IGNORECASE)

_NAME_TIMESTAMP = re.compile(
    r"""
    (?<!\d) (?P<year>19[7-9]\d|20\d\d) (?P<date_separator>[-_.]?)
    (?P<month>\d\d) (?P=date_separator) (?P<day>\d\d)
    (?P<separator>[-_T$. ]|__|\ at\ |)
    (?P<hour>\d\d | \d(?=(?:[-_.:]\d\d){2} [-_\s]? (?i:[ap]\.?m)(?![a-zA-Z\d])))
    (?P<time_separator>[-_.:]?) (?P<minute>\d\d) (?P=time_separator) (?P<second>\d\d)
    (?!\d)
    (?: (?:\.(?=\d{1,6}(?:Z|[\W_]|$)) | _(?=(?:\d{3}|\d{6})$)) (?P<fraction>\d+) )?
    """,
    re.VERBOSE,
)
# In `20240501_120000_AM`, the letters are more likely to be a site or an AudioMoth.
_NAME_MERIDIEM = re.compile(r"(?:\s?|(?<=[-_.:]\d\d)[-_])([ap])\.?m(?![a-z\d])\.?", re.IGNORECASE)
# A hyphen also precedes sequence numbers, so only offsets that time zones have are accepted.
_NAME_ZONE = re.compile(
    r"""
    (?: (?P<zulu>Z)
      | [-_ ]? \(? (?P<named>(?:UTC|GMT) (?:[+-] (?:1[0-4]|0?\d) (?::?(?:00|30|45))? )? )
      | [_ ]? \(? (?P<numeric>\+00:?00 | [+-] (?:0[1-9]|1[0-4]) :? (?:00|30|45))
      | (?P<hours>\+ (?:0\d|1[0-4]))
    ) (?![a-zA-Z\d] | \.\d)
    """,
    re.VERBOSE,
)
_SOUNDTRAP_NAME = re.compile(r"(?<![\d.])\d{3,10}\.(\d{12})(?![a-zA-Z\d])")
# Unix time. A name of decimal digits only is more likely to be a serial number.
_AUDIOMOTH_HEX_NAME = re.compile(r"(?=.*[A-F])[\dA-F]{8}")
_AUDIOMOTH_RELEASE = datetime(2017, 1, 1, tzinfo=UTC)

# AudioMoth's first firmware writes no zone, and supports only UTC.
_AUDIOMOTH_COMMENT = re.compile(
    rb"Recorded at (\d\d:\d\d:\d\d(?:\.\d+)?) (\d\d)/(\d\d)/(\d{4}) "
    rb"(?:\((UTC[-+:\d ]*)\)|by AudioM)"
)
_GUANO_FIELD = re.compile(rb"^[ \t]*(?:Timestamp|TE|Samplerate)[ \t]*:[ -~\t]*", re.MULTILINE)
_HEADER_TIMESTAMP = re.compile(r"([\d-]{10}[T ][\d:.]{8,}) ?(Z|[+-][\d:]+)?")
_WAMD_FIELD_HEADER = struct.Struct("<HI")
_WAMD_TIMESTAMP, _WAMD_TIME_EXPANSION = 0x05, 0x0F
# OriginationDate and OriginationTime in EBU Tech 3285, which allows several separators.
_BEXT_TIMESTAMP_OFFSET = 320
_BEXT_TIMESTAMP = re.compile(rb"(\d{4})\D(\d\d)\D(\d\d)(\d\d)\D(\d\d)\D(\d\d)")
_METADATA_CHUNKS = (b"fmt ", b"LIST", b"guan", b"wamd", b"bext")
_MAX_CHUNK_BYTES, _MAX_TAG_BYTES = 1 << 20, 1 << 16

_AUDIOMOTH, _GUANO, _WAMD, _BEXT = "AudioMoth comment", "GUANO chunk", "wamd chunk", "bext chunk"
_NAME_RESOLUTION = timedelta(seconds=1)
# A WAV file of 4 GB at 8 kHz lasts a little over three days.
_MAX_SPLIT_OFFSET = timedelta(days=4)
_ZONE_STEP, _MAX_ZONE_OFFSET = timedelta(minutes=15), timedelta(hours=14)


@dataclass(frozen=True)
class RecordingMetadata:
    """The metadata that maps a position in a recording to a clock time.

    Attributes:
        start: The clock time of the first sample. It is naive if the recording states no zone.
        time_expansion: Seconds in the file per second of clock time.
        conflict: Empty, or how the name and the header disagree and which of them gave `start`.
    """

    start: datetime | None = None
    time_expansion: int = 1
    conflict: str = ""

    def get_clock_time(self, file_seconds: float) -> datetime | None:
        """Return the clock time at `file_seconds` into the file, or None if `start` is unknown."""
        if self.start is None:
            return None
        return self.start + timedelta(seconds=file_seconds / self.time_expansion)


@dataclass(frozen=True)
class _Header:
    """`starts` maps each source to its timestamp, with the most reliable source first."""

    starts: dict[str, datetime]
    time_expansion: int = 1


def parse_zone(text: str) -> timezone:
    """Parse an offset from UTC. Recorders keep a fixed offset, so zone names are not accepted.

    >>> [str(parse_zone(text)) for text in ("UTC", "-5", "UTC+5:30")]
    ['UTC', 'UTC-05:00', 'UTC+05:30']
    """
    match = _UTC_OFFSET.fullmatch(text.strip())
    sign, hours, minutes = match.groups("0") if match else ("", "99", "0")
    if not text.strip() or int(hours) > 14 or int(minutes) > 59:
        raise InputError(
            "zone (--zone) must be the UTC offset that the recorder was set to, such as +02:00, -5 "
            f"or UTC. Recorders do not follow summer time; got {text!r}"
        )
    offset = timedelta(hours=int(hours), minutes=int(minutes))
    return timezone(-offset if sign == "-" else offset) if offset else UTC


def read_metadata(path: Path) -> RecordingMetadata:
    """Read the start time and time expansion of `path`. Only its name is used if it is unreadable.

    The header takes precedence over the name, with two exceptions. The segments of a split
    recording keep the header of the first, and audio editors write the time of export to `bext`.
    """
    header, name_start = _read_header(path), parse_name_timestamp(path.stem)
    metadata = RecordingMetadata(name_start, header.time_expansion)
    if not header.starts:
        return metadata
    source, header_start = next(iter(header.starts.items()))
    all_starts = (*header.starts.values(), name_start)
    zone = next((start.tzinfo for start in all_starts if start and start.tzinfo), None)
    header_start = header_start.replace(tzinfo=header_start.tzinfo or zone)
    if name_start is None:
        return replace(metadata, start=header_start)

    name_start = name_start.replace(tzinfo=name_start.tzinfo or zone)
    if abs(name_start - header_start) < _NAME_RESOLUTION:
        return replace(metadata, start=name_start if name_start.microsecond else header_start)
    conflict = (
        f"the name gives the start time {name_start.isoformat()}, and the {source} gives "
        f"{header_start.isoformat()}"
    )
    if source == _BEXT:
        return replace(metadata, start=name_start, conflict=f"{conflict}; using the name")
    if _is_split_segment(path, header, name_start, header_start):
        conflict += "; using the name, as the segments of a split recording share one header"
        return replace(metadata, start=name_start, conflict=conflict)
    return replace(metadata, start=header_start, conflict=f"{conflict}; using the header")


def parse_name_timestamp(stem: str) -> datetime | None:
    """Return the first valid timestamp in a file name's `stem`, with its zone if it has one.

    >>> parse_name_timestamp("20240501T210000+1000_REC").isoformat()
    '2024-05-01T21:00:00+10:00'
    """
    for match in _NAME_TIMESTAMP.finditer(stem):
        neighbours = stem[: match.start()][-1:] + stem[match.end() :][:1].replace("Z", "")
        if not match["separator"] and any(map(str.isalpha, neighbours)):
            continue  # Fourteen digits inside a hash or a serial number.
        year, month, day, hour, minute, second = map(
            int, match.group("year", "month", "day", "hour", "minute", "second")
        )
        microsecond = int((match["fraction"] or "").ljust(6, "0"))
        meridiem = _NAME_MERIDIEM.match(stem, match.end())
        if meridiem and 1 <= hour <= 12:
            hour = hour % 12 + (12 if meridiem[1] in "pP" else 0)
        zone_match = _NAME_ZONE.match(stem, (meridiem or match).end())
        zone = parse_zone("".join(zone_match.groups(""))) if zone_match else None
        with suppress(ValueError):
            return datetime(year, month, day, hour, minute, second, microsecond, zone)
    if soundtrap_match := _SOUNDTRAP_NAME.search(stem):
        digits = soundtrap_match[1]
        with suppress(ValueError):
            return datetime.fromisoformat(f"20{digits[:6]}T{digits[6:]}")
    if _AUDIOMOTH_HEX_NAME.fullmatch(stem):
        start = datetime.fromtimestamp(int(stem, 16), UTC)
        if _AUDIOMOTH_RELEASE <= start <= datetime.now(UTC):
            return start
    return None


def remove_name_timestamp(stem: str) -> str:
    """Return a file name's `stem` without its timestamp, which leaves what names the recorder.

    >>> remove_name_timestamp("SMU01_20240501_210000"), remove_name_timestamp("671.240501210000")
    ('SMU01_', '671.')
    """
    if _AUDIOMOTH_HEX_NAME.fullmatch(stem):
        return ""
    stem = _SOUNDTRAP_NAME.sub(lambda match: match[0].removesuffix(match[1]), stem)
    if not (match := _NAME_TIMESTAMP.search(stem)):
        return stem
    return stem[: match.start()] + stem[(_NAME_ZONE.match(stem, match.end()) or match).end() :]


def _is_split_segment(
    path: Path, header: _Header, name_start: datetime, header_start: datetime
) -> bool:
    """Distinguish a later segment of a split recording from a file that was renamed."""
    offset = name_start - header_start
    if not timedelta(0) < offset < _MAX_SPLIT_OFFSET:
        return False
    may_be_zone_offset = offset <= _MAX_ZONE_OFFSET and not offset % _ZONE_STEP
    if _AUDIOMOTH in header.starts and not may_be_zone_offset:
        return True
    first_name = path.name.replace(f"{name_start:%Y%m%d_%H%M%S}", f"{header_start:%Y%m%d_%H%M%S}")
    return first_name != path.name and _read_header(path.with_name(first_name)) == header


def _read_header(path: Path) -> _Header:
    """Return the start time from each metadata format in `path`, and the time expansion factor."""
    chunks = dict.fromkeys(_METADATA_CHUNKS, b"")
    with suppress(OSError):
        if path.is_file():  # Opening a FIFO would block.
            with path.open("rb") as file:
                for name, _, size in formats.iter_chunks(file):
                    if name in chunks and len(chunks[name]) < _MAX_CHUNK_BYTES:
                        chunks[name] += file.read(min(size, _MAX_CHUNK_BYTES))
                if not chunks[b"fmt "]:
                    # Encoders copy the comment to a Vorbis or ID3 tag, under various keys.
                    file.seek(0)
                    chunks[b"LIST"] = file.read(_MAX_TAG_BYTES)

    file_sample_rate = formats.parse_format_chunk(chunks[b"fmt "]).sample_rate
    guano_start, guano_expansion = _parse_guano(chunks[b"guan"], file_sample_rate)
    wamd_start, wamd_expansion = _parse_wamd(chunks[b"wamd"])
    starts = {
        _GUANO: guano_start,
        _AUDIOMOTH: _parse_audiomoth_comment(chunks[b"LIST"]),
        _WAMD: wamd_start,
        _BEXT: _parse_bext(chunks[b"bext"]),
    }
    return _Header(
        {source: start for source, start in starts.items() if start},
        guano_expansion or wamd_expansion or 1,
    )


def _parse_audiomoth_comment(content: bytes) -> datetime | None:
    if match := _AUDIOMOTH_COMMENT.search(content):
        time, day, month, year, zone = (group.decode() for group in match.groups(b"UTC"))
        with suppress(ValueError):
            start = datetime.fromisoformat(f"{year}-{month}-{day}T{time}")
            return start.replace(tzinfo=parse_zone(zone))
    return None


def _parse_guano(content: bytes, file_sample_rate: int) -> tuple[datetime | None, int | None]:
    """Return `Timestamp` and `TE`. A malformed line of another field does not affect them."""
    fields = GuanoFile.from_string(b"\n".join(_GUANO_FIELD.findall(content)))
    start, time_expansion = _parse_header_timestamp(str(fields.get("Timestamp"))), fields.get("TE")
    if not isinstance(time_expansion, int) or time_expansion < 1:
        return start, None
    # `Samplerate` is the real rate, so a file at that rate was converted back to real time.
    return start, 1 if fields.get("Samplerate") == file_sample_rate else time_expansion


def _parse_wamd(content: bytes) -> tuple[datetime | None, int | None]:
    """Return the timestamp and time expansion of a Wildlife Acoustics chunk."""
    fields, position = {}, 0
    while position + _WAMD_FIELD_HEADER.size <= len(content):
        field_id, size = _WAMD_FIELD_HEADER.unpack_from(content, position)
        position += _WAMD_FIELD_HEADER.size
        fields[field_id] = content[position : position + size]
        position += size
    start = _parse_header_timestamp(fields.get(_WAMD_TIMESTAMP, b"").decode("latin-1"))
    return start, int.from_bytes(fields.get(_WAMD_TIME_EXPANSION, b"")[:2], "little") or None


def _parse_bext(content: bytes) -> datetime | None:
    if match := _BEXT_TIMESTAMP.match(content, _BEXT_TIMESTAMP_OFFSET):
        year, month, day, hour, minute, second = map(int, match.groups())
        with suppress(ValueError):
            return datetime(year, month, day, hour, minute, second)
    return None


def _parse_header_timestamp(text: str) -> datetime | None:
    if match := _HEADER_TIMESTAMP.match(text):
        with suppress(ValueError):
            zone = parse_zone(match[2]) if match[2] else None
            return datetime.fromisoformat(match[1]).replace(tzinfo=zone)
    return None
