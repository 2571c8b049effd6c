"""Reads WAV or raw PCM samples from a pipe, in blocks, as soon as they arrive.

libsndfile would wait for full blocks, and stop at the header's length, which is only a placeholder.
"""

import math
import re
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np

from keras_sed.audio import formats
from keras_sed.errors import InputError
from keras_sed.types import FloatArray

Encoding: TypeAlias = Literal["u8", "s16le", "s24le", "s32le", "f32le"]

MAX_CHANNELS = 1024
_SOURCE = "the stream"
_READ_BYTES = 1 << 17
_MAX_CHUNK_BYTES = 1 << 24
# By WAV format tag and bits per sample.
_ENCODINGS: dict[tuple[int, int], Encoding] = {
    (1, 8): "u8",
    (1, 16): "s16le",
    (1, 24): "s24le",
    (1, 32): "s32le",
    (3, 32): "f32le",
}
_SAMPLE_BYTES = {encoding: bits // 8 for (_, bits), encoding in _ENCODINGS.items()}
_DTYPES = {"u8": "u1", "s16le": "<i2", "s24le": "<i4", "s32le": "<i4", "f32le": "<f4"}
_COMPRESSED_MAGIC = re.compile(rb"fLaC|OggS|ID3[\2-\4]|FORM|....ftyp", re.DOTALL)
_TRAILING_CHUNK_ID = re.compile(
    rb"\0?(RIFF|LIST|id3 |ID3 |cue |smpl|bext|iXML|guan|wamd|_PMX|JUNK)"
)


class PcmFormat(NamedTuple):
    """The sample format of interleaved PCM."""

    sample_rate: int
    channels: int
    encoding: Encoding


def read_stream_parts(
    stream: BinaryIO, raw_format: PcmFormat | None
) -> Iterator[tuple[PcmFormat, Iterator[FloatArray]]]:
    """Yield the format of each part of `stream`, with its blocks shaped `(samples, channels)`.

    Concatenated WAV files are one part each. `raw_format` applies if there is no WAV header.
    """
    reader = _PeekableReader(stream)
    header = reader.peek(formats.RIFF_HEADER_BYTES)
    if not header:
        raise InputError(f"{_SOURCE} ended before any audio")
    remedy = "pipe it through ffmpeg -i - -f wav -"
    if header[:4] in formats.RIFF_IDS:
        for pcm_format, chunks in _read_wav_parts(reader):
            yield pcm_format, _decode_chunks(chunks, pcm_format)
    elif raw_format is None:
        raise InputError(
            f"{_SOURCE} is not WAV. For raw samples give sample_rate (--rate); for another format, "
            + remedy
        )
    elif _COMPRESSED_MAGIC.match(header):
        raise InputError(f"{_SOURCE} is not WAV. It is compressed, so {remedy}")
    else:
        yield raw_format, _decode_chunks(reader.read_chunks(math.inf), raw_format)


def convert_to_float(samples: np.ndarray) -> FloatArray:
    """Return `samples` as float32. Integers are scaled from their type's range to [-1, 1)."""
    float_samples = samples.astype(np.float32, copy=False)
    if samples.dtype.kind != "f":
        float_samples *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        float_samples -= 1
    return float_samples


class _PeekableReader:
    """A buffered reader of a stream that cannot seek."""

    def __init__(self, stream: BinaryIO) -> None:
        # `read1` returns the available bytes, and does not wait for the full count.
        self._read_available = getattr(stream, "read1", stream.read)
        self._buffer = b""

    def peek(self, byte_count: int) -> bytes:
        while len(self._buffer) < byte_count and (content := self._read_available(_READ_BYTES)):
            self._buffer += content
        return self._buffer[:byte_count]

    def read(self, byte_count: int) -> bytes:
        return b"".join(self.read_chunks(byte_count))

    def read_chunks(self, byte_count: float) -> Iterator[bytes]:
        """Yield up to `byte_count` bytes, in pieces as they arrive."""
        while byte_count and (content := self._buffer or self._read_available(_READ_BYTES)):
            size = int(min(byte_count, len(content)))
            self._buffer = content[size:]
            byte_count -= size
            yield content[:size]


def _read_wav_parts(reader: _PeekableReader) -> Iterator[tuple[PcmFormat, Iterator[bytes]]]:
    pcm_format, has_data = None, False
    while len(header := reader.read(formats.CHUNK_HEADER.size)) == formats.CHUNK_HEADER.size:
        chunk_id, size = formats.CHUNK_HEADER.unpack(header)
        if chunk_id in formats.RIFF_IDS:
            reader.read(formats.RIFF_HEADER_BYTES - formats.CHUNK_HEADER.size)
        elif chunk_id == b"data" and pcm_format:
            has_data = True
            yield pcm_format, _read_data_chunk(reader, size)
        elif size <= _MAX_CHUNK_BYTES and chunk_id != b"data":
            content = reader.read(size + size % 2)
            if chunk_id == b"fmt ":
                pcm_format = _parse_pcm_format(content)
        else:
            raise InputError(f"{_SOURCE} has a damaged WAV header")
    if not has_data:
        raise InputError(f"{_SOURCE} ended in its WAV header")


def _read_data_chunk(reader: _PeekableReader, stated_size: int) -> Iterator[bytes]:
    """Yield the sample bytes. They continue past `stated_size`, unless another chunk follows."""
    byte_count = 0
    for content in reader.read_chunks(stated_size):
        byte_count += len(content)
        yield content
    if byte_count == stated_size == 2**31 and not reader.peek(1):
        raise InputError(f"{_SOURCE} ended at 2 GB, as arecord's WAV does. Use -t raw, and --rate")
    if next_chunk_match := _TRAILING_CHUNK_ID.match(reader.peek(5)):
        reader.read(next_chunk_match.start(1))  # The padding byte, if there is one.
    elif len(reader.peek(2)) > stated_size % 2:
        yield from reader.read_chunks(math.inf)


def _parse_pcm_format(format_chunk: bytes) -> PcmFormat:
    wav_format = formats.parse_format_chunk(format_chunk)
    sample_bits = wav_format.sample_bits
    encoding = _ENCODINGS.get((wav_format.format_tag, sample_bits))
    if encoding is None:
        raise InputError(
            f"{_SOURCE} is WAV of format {wav_format.format_tag} with {sample_bits} bits. "
            "Send integers or 32-bit floats"
        )
    if wav_format.frame_bytes != wav_format.channel_count * sample_bits // 8:
        raise InputError(
            f"{_SOURCE} pads its {sample_bits}-bit samples. With arecord, use -f S32_LE"
        )
    return PcmFormat(wav_format.sample_rate, wav_format.channel_count, encoding)


def _decode_chunks(chunks: Iterator[bytes], pcm_format: PcmFormat) -> Iterator[FloatArray]:
    """Decode `chunks`, which may split a sample, into blocks shaped `(samples, channels)`."""
    channel_count, encoding = pcm_format.channels, pcm_format.encoding
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InputError(f"{_SOURCE}: channels must be 1 to {MAX_CHANNELS}; got {channel_count}")
    frame_bytes = _SAMPLE_BYTES[encoding] * channel_count
    buffer = b""
    for chunk in chunks:
        buffer += chunk
        if complete_bytes := len(buffer) // frame_bytes * frame_bytes:
            yield _decode_samples(buffer[:complete_bytes], encoding).reshape(-1, channel_count)
            buffer = buffer[complete_bytes:]


def _decode_samples(content: bytes, encoding: Encoding) -> FloatArray:
    if encoding == "s24le":  # A zero low byte widens each sample to 32 bits.
        sample_bytes = np.frombuffer(content, np.uint8).reshape(-1, 3)
        content = np.pad(sample_bytes, ((0, 0), (1, 0))).tobytes()
    return convert_to_float(np.frombuffer(content, _DTYPES[encoding]))
