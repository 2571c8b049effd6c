"""An RTSP or HTTP stream as an input: ffmpeg decodes it, and is restarted when it ends or stalls.

Cameras put secrets in the user name, the path and the query of a URL. No message therefore contains
more of it than the scheme, the host and the port, and none repeats ffmpeg's log verbatim.
"""

import logging
import re
import shutil
import ssl
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BufferedReader
from typing import cast
from urllib.parse import urlsplit

import numpy as np

from keras_sed.audio.io import read_stream_blocks
from keras_sed.errors import InputError
from keras_sed.listening.sources import AudioSource
from keras_sed.types import FloatArray

logger = logging.getLogger(__name__)

STALL_SECONDS = 10.0
MAX_STALL_SECONDS = 60.0  # Half of the systemd unit's WatchdogSec.
CONNECT_TIMEOUT_SECONDS = 20.0
MIN_RETRY_SECONDS, MAX_RETRY_SECONDS = 0.5, 15.0
_BURST_SECONDS, _MAX_BURST_SAMPLES = 1.0, 1 << 22
_LOG_LINE_COUNT = 20
_SCHEMES = ("rtsp", "rtsps", "http", "https")
# Excludes `file`, so that a playlist cannot make ffmpeg read local files.
_PROTOCOLS = "http,https,httpproxy,tcp,tls,rtp,udp,crypto"
# The URL goes to the concat demuxer on standard input, which keeps it out of the process list.
_ARGUMENTS = (
    "-nostdin -v error -protocol_whitelist pipe -f concat -safe 0 -i pipe:0 "
    "-map 0:a:0 -c:a pcm_f32le -flush_packets 1 -f wav pipe:1"
)
# By a pattern in ffmpeg's log. These end `listen` if there has been no audio yet.
_CONFIGURATION_ERRORS = {
    r"(?:returned|failed:|error) (40[13])": r"the server refused the login (\1)",
    r"matches no streams|does not contain any stream": "the stream has no audio track",
    r"unknown keyword 'option'": "streams need ffmpeg 5.0 or later",
    r"Protocol not found": "this build of ffmpeg lacks the URL's protocol",
}
_CONNECTION_ERRORS = {
    r"(?:returned|failed:|error) ([45](?:\d\d|XX))": r"the server returned status \1",
    r"Failed to resolve hostname": "the host name does not resolve",
    r"[Cc]ertificate": "the TLS certificate is not trusted. SSL_CERT_FILE can name its authority",
    r"Connection (refused|reset|timed out)": r"connection \1",
    r"No route to host|Network is unreachable": "the host is unreachable",
    r"Invalid data found": "the server sent no audio that ffmpeg can decode",
}


class NetworkStream(AudioSource):
    """An input for `listen` that reads an RTSP or HTTP stream, and reconnects after each outage.

    It needs ffmpeg 5.0 or later. Of `url`, only the scheme, the host and the port appear in logs,
    messages and exceptions, and nothing appears in ffmpeg's command line.

    Args:
        url: `rtsp://[USER:PASSWORD@]HOST[:PORT]/PATH`, or `rtsps://`, `http://` or `https://`.
        stall_seconds: The time without audio after which the stream is reconnected, up to 60.

    Raises:
        InputError: If `url` is malformed, or ffmpeg is missing or cannot verify an `rtsps://`
            server. `listen` raises it if, before any audio, the server refuses the login or the
            stream has no audio track.

    Example:
        ```python
        listen(detector, NetworkStream(os.environ["CAMERA_URL"]), print)
        ```
    """

    reconnects = True

    def __init__(self, url: str, *, stall_seconds: float = STALL_SECONDS) -> None:
        if not 0 < stall_seconds <= MAX_STALL_SECONDS:
            raise InputError(
                f"stall_seconds (--stall-timeout) must be above 0 and at most "
                f"{MAX_STALL_SECONDS:g}; got {stall_seconds}"
            )
        super().__init__(stall_seconds)
        self._url, self._origin = _parse_url(url)
        if not (program := shutil.which("ffmpeg")):
            raise InputError(f"reading {self._origin} needs ffmpeg, which is not installed")
        if self._url.startswith("rtsps:") and not _can_verify_rtsps(program):
            raise InputError(
                f"cannot read {self._origin}: this ffmpeg cannot verify the certificate of an "
                "rtsps:// server, so any host on the route could read the login. Install an ffmpeg "
                "whose `ffmpeg -h demuxer=rtsp` lists tls_verify, or use rtsp:// on a trusted "
                "network"
            )
        self._command = [program, *_ARGUMENTS.split()]
        self._process: subprocess.Popen[bytes] | None = None
        self._thread = threading.Thread(target=self._run_connections, daemon=True)
        self._closed = threading.Event()
        self._deadline = 0.0  # When the current connection times out, on the monotonic clock.
        self._has_timed_out = self._has_audio = False
        self._logged_causes: set[str] = set()

    def open(self) -> None:
        self._thread.start()

    def reopen(self) -> None:
        if self._process and time.monotonic() >= self._deadline:
            self._has_timed_out = True
            self._process.kill()

    def close(self) -> None:
        self._closed.set()
        while self._thread.is_alive():  # The thread may be starting another process.
            if self._process:
                self._process.kill()
            self._thread.join(0.05)

    def _run_connections(self) -> None:
        """Connect repeatedly, with exponential back-off, until the stream is stopped."""
        retry_seconds = MIN_RETRY_SECONDS
        try:
            while not self.is_stopped:
                start_time = time.monotonic()
                cause, block_count = self._read_connection()
                if self.is_stopped:
                    return
                if block_count:
                    self.put_discontinuity(cause)
                    if time.monotonic() - start_time > MAX_RETRY_SECONDS:
                        retry_seconds = MIN_RETRY_SECONDS
                elif cause not in self._logged_causes:
                    self._logged_causes.add(cause)
                    logger.warning("Cannot read %s: %s. Retrying", self._origin, cause)
                self._closed.wait(retry_seconds)
                retry_seconds = min(2 * retry_seconds, MAX_RETRY_SECONDS)
        except Exception as error:
            self.end_stream(error)

    def _read_connection(self) -> tuple[str, int]:
        """Run ffmpeg once. Return why it ended, and the number of blocks that it delivered."""
        timeout_seconds = max(CONNECT_TIMEOUT_SECONDS, self._stall_seconds)
        self._deadline, self._has_timed_out = time.monotonic() + timeout_seconds, False
        log_lines: deque[bytes] = deque(maxlen=_LOG_LINE_COUNT)
        pipe = subprocess.PIPE
        # In its own session, ffmpeg does not get the terminal's Ctrl-C and look like an outage.
        with subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        ) as process:
            self._process = process
            log_reader = threading.Thread(
                target=log_lines.extend, args=[process.stderr], daemon=True
            )
            log_reader.start()
            try:
                assert process.stdin
                with suppress(BrokenPipeError), process.stdin:
                    process.stdin.write(_create_script(self._url, 2 * timeout_seconds))
                block_count = self._read_audio(cast(BufferedReader, process.stdout))
            except BaseException:
                process.kill()
                raise
            finally:
                log_reader.join()
        if block_count:
            return "the input stalled" if self._has_timed_out else "the stream ended", block_count
        if self._has_timed_out:
            return f"no audio within {timeout_seconds:g} s", 0
        return self._explain_failure(b"".join(log_lines), process.returncode), 0

    def _read_audio(self, wav_stream: BufferedReader) -> int:
        """Enqueue the audio in `wav_stream` until it ends. Return the number of blocks."""
        block_count = 0
        if not wav_stream.peek(1):
            return block_count
        blocks = read_stream_blocks(wav_stream, None, self._channel, self._allow_mono)
        try:
            for samples, sample_rate, arrival_time in _merge_burst(self._extend_deadline(blocks)):
                if not block_count:
                    logger.info("Listening to %s at %d Hz", self._origin, sample_rate)
                    self._logged_causes.clear()
                self._has_audio, block_count = True, block_count + 1
                self.put_samples(samples, sample_rate, arrival_time)
        except InputError as error:
            if not self._has_audio:
                raise
            logger.warning("Reconnecting to %s: %s", self._origin, error)
            assert self._process
            self._process.kill()
        return block_count

    def _extend_deadline(
        self, blocks: Iterable[tuple[FloatArray, int]]
    ) -> Iterator[tuple[FloatArray, int, float]]:
        """Yield each block with its arrival time, from which the stall timeout counts."""
        for samples, sample_rate in blocks:
            arrival_time = time.monotonic()
            self._deadline = arrival_time + self._stall_seconds
            yield samples, sample_rate, arrival_time

    def _explain_failure(self, log: bytes, exit_status: int) -> str:
        """Return the cause that ffmpeg's `log` shows. Raise it if retrying is pointless."""
        text = log.decode(errors="replace").replace(self._url, "")
        for pattern, template in (_CONFIGURATION_ERRORS | _CONNECTION_ERRORS).items():
            if match := re.search(pattern, text):
                cause = match.expand(template)
                if pattern in _CONFIGURATION_ERRORS and not self._has_audio:
                    raise InputError(f"cannot read {self._origin}: {cause}")
                return cause
        return f"ffmpeg exited with status {exit_status}. Run ffprobe on the URL for details"


def _merge_burst(
    blocks: Iterator[tuple[FloatArray, int, float]],
) -> Iterator[tuple[FloatArray, int, float]]:
    """Join the blocks that arrive within `_BURST_SECONDS` of the first, and pass on the others.

    A connection starts with seconds of old audio, from the server's buffer and from ffmpeg's probe.
    UTC times are anchored to the end of the first block, which must therefore be current.
    """
    burst, sample_count = [], 0
    for block in blocks:
        burst.append(block)
        sample_count += len(block[0])
        if block[2] - burst[0][2] >= _BURST_SECONDS or sample_count >= _MAX_BURST_SAMPLES:
            break
    if burst:
        _, sample_rate, arrival_time = burst[-1]
        yield np.concatenate([samples for samples, _, _ in burst]), sample_rate, arrival_time
    del burst
    yield from blocks


def _can_verify_rtsps(program: str) -> bool:
    """Return whether the RTSP demuxer of the ffmpeg at `program` has the option `tls_verify`."""
    command = [program, "-hide_banner", "-h", "demuxer=rtsp"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return b"-tls_verify " in result.stdout


def _create_script(url: str, timeout_seconds: float) -> bytes:
    """Return the ffconcat script that opens `url`.

    `timeout_seconds` makes ffmpeg exit by itself if this process is killed during a stall.
    """
    options = {"protocol_whitelist": _PROTOCOLS, "timeout": str(round(timeout_seconds * 1e6))}
    if url.startswith("rtsp"):
        # UDP loses packets silently, and video would use most of the bandwidth.
        options |= {"rtsp_transport": "tcp", "allowed_media_types": "audio"}
    if not url.startswith("rtsp:"):
        options["tls_verify"] = "1"  # Off by default in ffmpeg 5.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
    lines = ["ffconcat version 1.0", f"file {_quote_value(url)}"]
    lines += [f"option {name} {_quote_value(value)}" for name, value in options.items()]
    return "\n".join([*lines, ""]).encode(errors="surrogateescape")


def _quote_value(value: str) -> str:
    return "'" + value.replace("'", r"'\''") + "'"


def _parse_url(url: str) -> tuple[str, str]:
    """Return `url` with a lowercase scheme, and its `scheme://host:port`, which is safe to log."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:  # Not chained: its message can quote a part of the password.
        parts = None
    # An @ after the host means that a reserved character has split the password.
    if (
        not (parts and parts.scheme in _SCHEMES and parts.hostname)
        or url.count("@") != parts.netloc.count("@")
        or re.search(r"[\s\0-\x1f\x7f]", url)
    ):
        raise InputError(
            "url (--input) must be rtsp://[USER:PASSWORD@]HOST[:PORT]/PATH, or the same with "
            "rtsps, http or https. Percent-encode spaces, and @ / ? # % [ ] in a password"
        )
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    return parts.scheme + url[len(parts.scheme) :], origin
