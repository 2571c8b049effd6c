"""`NetworkStream` and the real ffmpeg, against RTSP and HTTP servers on the loopback interface."""

import base64
import http.client
import json
import queue
import signal
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
import traceback
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from types import SimpleNamespace
from urllib.parse import quote

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_sed import InputError
from keras_sed.audio.formats import encode_wav
from keras_sed.listening import NetworkStream, health, network
from keras_sed.listening.sources import Block, Discontinuity

pytestmark = pytest.mark.xdist_group("live")
SAMPLE_RATE, PACKET_SAMPLES = 16_000, 320
PASSWORD = "secret '@/#+%"
SESSION_DESCRIPTION = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 97\r\na=rtpmap:97 H264/90000\r\na=control:video\r\n"
    f"m=audio 0 RTP/AVP 96\r\na=rtpmap:96 L16/{SAMPLE_RATE}/1\r\na=control:audio\r\n"
)
RAMP = np.arange(2 * SAMPLE_RATE).astype(np.int16)


class CameraHandler(socketserver.StreamRequestHandler):
    """Answers RTSP (RFC 2326, interleaved over TCP) and HTTP, with basic authentication."""

    def handle(self):
        with suppress(OSError):
            while request_line := self.rfile.readline().decode():
                method, target, protocol = request_line.split()
                if not self.answer_request(method, target, protocol):
                    break
            self.request.shutdown(socket.SHUT_WR)
            self.rfile.read()  # Closing with unread data would reset the connection.

    def answer_request(self, method, target, protocol):
        """Return whether the connection stays open."""
        camera, headers = self.server, http.client.parse_headers(self.rfile)

        def send_response(status, *lines, body=""):
            lines = [f"{protocol} {status} Status", f"CSeq: {headers['CSeq']}", *lines]
            self.wfile.write("\r\n".join([*lines, "", body]).encode())

        login = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
        if headers["Authorization"] != f"Basic {login}":
            send_response(401, 'WWW-Authenticate: Basic realm="camera"', "Content-Length: 0")
            return protocol.startswith("RTSP")
        if camera.sessions.empty():
            send_response(503, "Content-Length: 0")
            return False
        if method == "DESCRIBE":
            body = camera.description
            send_response(200, f"Content-Length: {len(body)}", body=body)
        elif method == "SETUP":
            camera.requested_tracks.add(target.rpartition("/")[2])
            send_response(200, "Session: 1", f"Transport: {headers['Transport']}")
        else:
            send_response(200)
        if method in ("GET", "PLAY"):
            self.send_audio(camera.sessions.get(), uses_rtp=method == "PLAY")
        return method not in ("GET", "PLAY")

    def send_audio(self, session, uses_rtp):
        start_time = time.monotonic()
        if not uses_rtp:
            header = encode_wav(np.zeros(0, np.float32), SAMPLE_RATE, "PCM_16")
            self.wfile.write(header[:-4] + b"\xff" * 4)
        for index, start in enumerate(range(0, len(session.samples), PACKET_SAMPLES)):
            samples = session.samples[start : start + PACKET_SAMPLES]
            if session.is_paced:
                end_seconds = (start + len(samples)) / SAMPLE_RATE
                time.sleep(max(0, start_time + end_seconds - time.monotonic()))
            packet = samples.tobytes()
            if uses_rtp:
                packet = struct.pack(">BBHII", 0x80, 96, index, start, 1)
                packet += samples.astype(">i2").tobytes()
                packet = struct.pack(">cBH", b"$", 0, len(packet)) + packet
            self.wfile.write(packet)
        if session.stalls:
            self.rfile.read()


class Camera(socketserver.ThreadingTCPServer):
    """Serves each added session to one connection. Without a session, it answers 503."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), CameraHandler)
        self.sessions, self.requested_tracks = queue.SimpleQueue(), set()
        self.description = SESSION_DESCRIPTION

    def get_url(self, scheme, password=PASSWORD):
        address = f"127.0.0.1:{self.server_address[1]}"
        login = "admin:" + quote(password, safe="'")
        return f"{scheme}://{login}@{address}/secret-path?token=secret"

    def add_session(self, samples, *, is_paced=False, stalls=False):
        self.sessions.put(SimpleNamespace(samples=samples, is_paced=is_paced, stalls=stalls))


@pytest.fixture
def camera(find_program, monkeypatch):
    find_program("ffmpeg")
    monkeypatch.setenv("no_proxy", "*")
    with Camera() as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def read_segment(items):
    """Return the samples of the next connection, as integers, and the cause of its end."""
    blocks = []
    for item in items:
        if isinstance(item, Block):
            blocks.append(item.samples)
        elif blocks:
            break
    return (np.concatenate(blocks) * 32_768).astype(np.int16), item.cause


def wait_for_log(caplog, fragment):
    deadline = time.monotonic() + 60
    while fragment not in caplog.text:
        assert time.monotonic() < deadline, caplog.text
        time.sleep(0.01)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_no_event_is_lost_outside_the_gap_when_the_stream_and_the_broker_are_cut(
    scheme, camera, broker, start_listener, detector, concatenated_scenes, monkeypatch
):
    """The assertions depend only on the order of the steps, and not on their speed."""
    before_gap = concatenated_scenes[: 18 * SAMPLE_RATE]
    after_gap = concatenated_scenes[20 * SAMPLE_RATE : 26 * SAMPLE_RATE]
    expected_before, expected_after = (
        [
            (event.label, round(start + event.onset, 3), round(start + event.offset, 3))
            for event in detector.detect(samples, SAMPLE_RATE)
        ]
        for samples, start in ((before_gap, 0), (after_gap, 18))
    )
    assert min(len(expected_before), len(expected_after)) > 0
    broker.start()
    messages, payloads_by_topic = queue.SimpleQueue(), {}
    broker.connect_client("test", ["#"], messages.put)

    def receive_until(topic, payload=None):
        while True:
            message = messages.get(timeout=90)
            payloads_by_topic.setdefault(message.topic, []).append(message.payload.decode())
            if message.topic == f"site/a/{topic}" and payload in (None, message.payload.decode()):
                return

    camera.add_session(before_gap)
    monkeypatch.setenv("KERAS_SED_INPUT", camera.get_url(scheme))
    process = start_listener("--mqtt", broker.url, "--home-assistant", "--stall-timeout", 60)
    receive_until("input", "online")
    receive_until("input", "offline")

    broker.stop()
    process.stderr_reader.read_until("Disconnected from the broker")
    time.sleep(1)
    resume_time = datetime.now(UTC)
    camera.add_session(after_gap, is_paced=True)
    process.stderr_reader.read_until("Audio resumed")
    broker.start()
    process.stderr_reader.read_until("No audio from 24.0 s on: the stream ended")
    receive_until("gaps")
    process.send_signal(signal.SIGTERM)
    printed_lines = [line.strip() for line in process.stdout_reader.read_until()]
    while set(payloads_by_topic["site/a/events"]) != set(printed_lines):
        receive_until("events")
    assert process.wait() == 0

    notices = [notice for notice in map(json.loads, printed_lines) if notice["offset"]]
    assert sorted(
        (notice["event_label"], round(notice["onset"], 3), round(notice["offset"], 3))
        for notice in notices
    ) == sorted(expected_before + expected_after)
    (gap,) = map(json.loads, set(payloads_by_topic["site/a/gaps"]))
    assert (gap["cause"], gap["seconds"] >= 1) == ("the stream ended", True)
    gap_end = datetime.fromisoformat(gap["utc"])
    assert resume_time <= gap_end <= datetime.now(UTC)
    for notice in notices[len(expected_before) :]:
        elapsed_seconds = (datetime.fromisoformat(notice["onset_utc"]) - gap_end).total_seconds()
        assert elapsed_seconds == pytest.approx(notice["onset"] - 18, abs=0.01)
    assert "secret" not in repr([payloads_by_topic, process.stderr_reader.read_until()])


@pytest.mark.parametrize("scheme", ["rtsp", "http"])
def test_samples_are_exact_after_reconnecting(scheme, camera, monkeypatch, caplog):
    monkeypatch.setattr(network, "MIN_RETRY_SECONDS", 0.01)
    caplog.set_level("INFO")
    camera.add_session(RAMP)
    camera.add_session(-RAMP)
    with closing(NetworkStream(camera.get_url(scheme), stall_seconds=60).read_items()) as items:
        for expected_samples in (RAMP, -RAMP):
            samples, cause = read_segment(items)
            np.testing.assert_array_equal(samples, expected_samples)
            assert cause == "the stream ended"
        wait_for_log(caplog, "the server returned status 5")
    assert camera.requested_tracks <= {"audio"}
    assert "secret" not in caplog.text


def test_stalled_ffmpeg_is_replaced_and_has_no_url_in_its_command_line(camera, monkeypatch):
    monkeypatch.setattr(network, "MIN_RETRY_SECONDS", 0.01)
    camera.add_session(RAMP, stalls=True)
    camera.add_session(-RAMP - 1, stalls=True)
    source, processes = NetworkStream(camera.get_url("rtsp"), stall_seconds=0.2), set()
    command_lines, causes = [], set()
    with closing(source.read_items()) as items:
        for item in items:
            processes.add(source._process)
            with suppress(psutil.Error):
                command_lines += psutil.Process(source._process and source._process.pid).cmdline()
            if isinstance(item, Discontinuity):
                causes.add(item.cause)
            elif item.samples[0] < 0:
                break
    assert causes == {"the input stalled"}
    assert "concat" in command_lines
    assert "secret" not in " ".join(command_lines)
    assert all(process.poll() is not None for process in processes - {None})


def test_retry_interval_doubles_up_to_a_limit_and_resets_after_a_stable_connection(
    camera, monkeypatch, caplog
):
    source, intervals = NetworkStream(camera.get_url("rtsp")), []
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(network, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    # The duration and the block count of each connection.
    connections = [(20, 0)] * 6 + [(1, 5), (600, 5), (1, 5)]

    def read_connection():
        seconds, block_count = connections.pop(0)
        clock.seconds += seconds
        source.is_stopped = not connections
        return "connection refused", block_count

    source._read_connection, source._closed = (
        read_connection,
        SimpleNamespace(wait=intervals.append),
    )
    source._run_connections()
    assert intervals == [0.5, 1, 2, 4, 8, 15, 15, 0.5]
    assert caplog.text.count("connection refused") == 1


def test_initial_burst_becomes_one_block_that_ends_at_its_arrival_time():
    arrival_times = [5, 5.01, 5.02, 5.5, 6, 6.5]
    blocks = ((np.full(2, index), 8_000, seconds) for index, seconds in enumerate(arrival_times))
    assert [
        (samples.tolist(), seconds) for samples, _, seconds in network._merge_burst(blocks)
    ] == [([0, 0, 1, 1, 2, 2, 3, 3, 4, 4], 6), ([5, 5], 6.5)]


@pytest.mark.parametrize(("reconnects", "ping_count"), [(True, 3), (False, 0)])
def test_watchdog_is_pinged_in_an_outage_only_if_the_source_reconnects(
    reconnects, ping_count, monkeypatch
):
    states, heartbeats = [], []
    monkeypatch.setattr(health, "notify_systemd", states.append)
    source = SimpleNamespace(reconnects=reconnects, dropped_seconds=0, overflow_count=0)
    monitor = health.HealthMonitor(source, heartbeats.append, 3600)
    for _ in range(3):
        monitor.report_outage()
    assert states == ["WATCHDOG=1"] * ping_count
    assert [heartbeat.input for heartbeat in heartbeats] == ["stalled"]


@pytest.mark.parametrize(
    ("scheme", "password", "channel", "fragment"),
    [
        ("rtsp", "wrong secret", 0, r"refused the login \(401\)"),
        ("http", "wrong secret", 0, r"refused the login \(401\)"),
        ("rtsp", PASSWORD, 2, "channel"),
        ("RTSP", PASSWORD, None, "no audio track"),
    ],
)
def test_configuration_error_is_raised_without_the_url(scheme, password, channel, fragment, camera):
    camera.add_session(RAMP)
    if channel is None:
        camera.description = SESSION_DESCRIPTION.partition("m=audio")[0]
    source = NetworkStream(camera.get_url(scheme, password), stall_seconds=60)
    source.select_channel(channel or 0, allow_mono=False)
    with pytest.raises(InputError, match=fragment) as error:
        next(source.read_items())
    assert "secret" not in "".join(traceback.format_exception(error.value))


@pytest.mark.slow
def test_https_certificate_is_verified(camera, find_program, tmp_path, monkeypatch, caplog):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=a"
    request += " -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    camera.socket = context.wrap_socket(camera.socket, server_side=True)
    camera.add_session(RAMP)
    source = NetworkStream(camera.get_url("https"), stall_seconds=60)
    with ExitStack() as stack:
        source.open()
        stack.callback(source.close)
        stack.callback(source.stop)
        wait_for_log(caplog, "certificate is not trusted")
        assert not camera.sessions.empty()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert isinstance(source._queue.get(timeout=60), Block)


@pytest.mark.parametrize(
    "url",
    [
        "rtsp://admin:secret/word@127.0.0.1/stream",
        "rtsp://admin:12#secret@127.0.0.1/stream",
        "rtsp://admin:[secret]@127.0.0.1/stream",
        "rtsp://admin:secret",
        "rtsp://127.0.0.1/secret\nfile other",
        "admin:secret@127.0.0.1/stream",
        "file:///secret.wav",
    ],
)
def test_malformed_url_is_refused_without_quoting_it(url, live_export, run_cli):
    with pytest.raises(InputError, match="must be rtsp://") as error:
        NetworkStream(url)
    assert error.value.__context__ is None
    status, _, stderr = run_cli("listen", live_export, "--input", url)
    assert (status, "must be rtsp://" in stderr) == (1, True)
    assert "admin" not in stderr
    assert "secret" not in stderr.replace("a secret URL", "")


@given(st.text("ab1:@/?#[]%' \\", max_size=8))
def test_logged_part_of_a_url_is_independent_of_the_password(password):
    with suppress(InputError):
        _, origin = network._parse_url(f"rtsp://admin:{password}@127.0.0.1:554/stream")
        assert origin == "rtsp://127.0.0.1:554"


def test_url_as_the_model_is_refused_without_its_password(run_cli):
    status, _, stderr = run_cli("listen", "rtsp://admin:secret@127.0.0.1/stream")
    assert (status, "--input" in stderr, "secret" in stderr) == (2, True, False)


def test_rtsps_is_verified_or_refused(tmp_path, monkeypatch):
    program, url = tmp_path / "ffmpeg", "rtsps://admin:secret@127.0.0.1/stream"
    monkeypatch.setenv("PATH", str(tmp_path))
    program.write_text("#!/bin/sh\necho '  -timeout <int64>'\n")
    program.chmod(0o755)
    with pytest.raises(InputError, match=r"rtsps://127\.0\.0\.1: this ffmpeg cannot verify"):
        NetworkStream(url)
    program.write_text("#!/bin/sh\necho '  -tls_verify <boolean>'\n")
    NetworkStream(url)
    lines = network._create_script(url, 1).decode().splitlines()
    assert {"option tls_verify '1'", "option rtsp_transport 'tcp'"} <= set(lines)


def test_missing_ffmpeg_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"reading rtsp://127\.0\.0\.1 needs ffmpeg"):
        NetworkStream("rtsp://admin:secret@127.0.0.1/stream")
