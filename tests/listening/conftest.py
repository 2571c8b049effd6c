import getpass
import json
import queue
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest
from paho.mqtt import client as paho

import keras_sed


@pytest.fixture(scope="session")
def live_export(get_model):
    return get_model("live", "edge")


@pytest.fixture(scope="session")
def detector(live_export):
    return keras_sed.load(live_export)


@pytest.fixture(scope="session")
def expected_spans(detector, concatenated_scenes):
    """The label, onset and offset of each event in `concatenated_scenes`, sorted by offset."""
    events = sorted(
        detector.detect(concatenated_scenes, 16_000), key=lambda event: (event.offset, event.label)
    )
    assert len(events) > 10
    return [(event.label, event.onset, event.offset) for event in events]


class LineReader:
    """Reads the lines of a pipe in a background thread."""

    def __init__(self, pipe):
        self._queue, self._lines = queue.SimpleQueue(), []
        threading.Thread(target=self._read_pipe, args=[pipe], daemon=True).start()

    def _read_pipe(self, pipe):
        for line in pipe:
            self._queue.put(line.decode())
        self._queue.put(None)

    def read_until(self, fragment=None):
        """Read to the next line with `fragment`, or to the end. Return all lines so far."""
        while (line := self._queue.get(timeout=60)) is not None:
            self._lines.append(line)
            if fragment and fragment in line:
                return self._lines
        assert not fragment, self._lines
        return self._lines


@pytest.fixture
def start_listener(live_export):
    """Starts `keras-sed listen`, with a `LineReader` for each of its output streams."""
    with ExitStack() as stack:

        def start_process(*options, stdin=subprocess.PIPE, model=live_export):
            arguments = [sys.executable, "-m", "keras_sed", "listen", model, *map(str, options)]
            pipes = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(arguments, **pipes))
            stack.callback(process.kill)
            process.stdout_reader = LineReader(process.stdout)
            process.stderr_reader = LineReader(process.stderr)
            process.read_notices = lambda: [
                json.loads(line) for line in process.stdout_reader.read_until()
            ]
            return process

        yield start_process


class Broker:
    def __init__(self, find_program, directory, stack):
        self._find_program, self.directory, self._stack = find_program, directory, stack
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}/site/a"

    def start(self, *settings):
        lines = [f"user {getpass.getuser()}", f"listener {self.port} 127.0.0.1"]
        lines += ["persistence true", f"persistence_location {self.directory}/"]
        lines += settings or ["allow_anonymous true"]
        (self.directory / "conf").write_text("\n".join(lines))
        command = [self._find_program("mosquitto"), "-c", self.directory / "conf"]
        self._process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        self._stack.enter_context(self._process)
        self._stack.callback(self._process.kill)
        assert any("running" in line for line in self._process.stderr)

    def suspend_process(self):
        self._process.send_signal(signal.SIGSTOP)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def connect_client(self, client_id, topics, handle_message):
        """Subscribe to `topics` in a persistent session, and return the client."""
        subscribed = threading.Event()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, client_id, clean_session=False)
        client.on_message = lambda _, __, message: handle_message(message)
        client.on_subscribe = lambda *_: subscribed.set()
        client.reconnect_delay_set(0.1, 0.1)
        client.connect("127.0.0.1", self.port)
        client.subscribe([(topic, 1) for topic in topics])
        client.loop_start()
        self._stack.callback(client.loop_stop)
        self._stack.callback(client.disconnect)  # Otherwise `loop_stop` waits for a second.
        assert subscribed.wait(30)
        return client

    def subscribe(self):
        """Subscribe in a persistent session. Return a function that reads a topic's messages."""
        queues_by_topic = {
            topic: queue.SimpleQueue() for topic in ("status", "events", "gaps", "heartbeat")
        }
        self.connect_client(
            "test",
            ["site/a/#"],
            lambda message: queues_by_topic[message.topic.split("/")[2]].put(
                message.payload.decode()
            ),
        )
        return lambda topic: queues_by_topic[topic].get(timeout=30)


@pytest.fixture
def broker(find_program, tmp_path):
    with ExitStack() as stack:
        yield Broker(find_program, tmp_path, stack)
