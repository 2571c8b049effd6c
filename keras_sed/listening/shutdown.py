"""Graceful shutdown on SIGINT and SIGTERM, within a bounded time."""

import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

BLOCKED_OUTPUT_TIMEOUT_SECONDS = 3.0
SHUTDOWN_TIMEOUT_SECONDS = 30.0


@contextmanager
def stop_on_signal(stop: Callable[[], None]) -> Iterator[None]:
    """Call `stop` on the first SIGINT or SIGTERM. A second signal has its usual effect.

    Python retries an interrupted write, so a full pipe would block the shutdown forever. After the
    signal, an interval timer therefore redirects blocked output streams to the null device, and
    terminates the process after `SHUTDOWN_TIMEOUT_SECONDS`.

    Raises:
        TimeoutError: On exit, if standard output was blocked and lines may have been discarded.
    """
    previous_handlers: dict[int, Any] = {}
    discarded_streams: list[TextIO] = []
    deadline: float | None = None

    def restore_handlers(*signal_numbers: int) -> None:
        for signal_number in signal_numbers:
            signal.signal(signal_number, previous_handlers[signal_number])

    def handle_stop_signal(*_: object) -> None:
        nonlocal deadline
        restore_handlers(signal.SIGINT, signal.SIGTERM)
        stop()
        deadline = time.monotonic() + SHUTDOWN_TIMEOUT_SECONDS
        set_timer(BLOCKED_OUTPUT_TIMEOUT_SECONDS)

    def set_timer(interval_seconds: float) -> None:
        if sys.platform != "win32":  # Windows has no interval timer, and cannot send SIGTERM.
            signal.setitimer(signal.ITIMER_REAL, interval_seconds, interval_seconds)

    def handle_timer(*_: object) -> None:
        if deadline is None:
            return
        if time.monotonic() > deadline:
            signal.raise_signal(signal.SIGTERM)
        discarded_streams.extend(_redirect_blocked_streams())

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        previous_handlers[signal_number] = signal.signal(signal_number, handle_stop_signal)
    if sys.platform != "win32":
        previous_handlers[signal.SIGALRM] = signal.signal(signal.SIGALRM, handle_timer)
    # A signal that arrives just before a blocking write is only handled once that is interrupted.
    set_timer(BLOCKED_OUTPUT_TIMEOUT_SECONDS)
    try:
        yield
    finally:
        set_timer(0)
        restore_handlers(*previous_handlers)
    if sys.stdout in discarded_streams:
        raise TimeoutError("standard output was blocked at shutdown, so its last lines were lost")


def _redirect_blocked_streams() -> list[TextIO]:
    """Redirect each of stdout and stderr that is not writable to the null device. Return those."""
    streams = [sys.stdout, sys.stderr]
    _, writable_streams, _ = select.select([], streams, [], 0)
    blocked_streams = [stream for stream in streams if stream not in writable_streams]
    with Path(os.devnull).open("wb") as null_device:
        for stream in blocked_streams:
            os.dup2(null_device.fileno(), stream.fileno())
    return blocked_streams
