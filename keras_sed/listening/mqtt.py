"""Publishing `listen`'s messages to an MQTT broker, with TLS and a queue for outages."""

import hashlib
import logging
import os
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from keras_sed.errors import InputError, explain_missing_extra
from keras_sed.listening.messages import Gap, Heartbeat, Message, Notice, to_json

logger = logging.getLogger(__name__)

MAX_QUEUED = 10_000
_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_SUBTOPICS = {Notice: "events", Gap: "gaps", Heartbeat: "heartbeat"}
_BROKER_TIMEOUT_SECONDS = 5.0
_MAX_CLIENT_ID_LENGTH = 23  # The longest that MQTT 3.1.1 requires brokers to accept.
# OpenSSL's verification codes.
_NOT_YET_VALID, _EXPIRED, _HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH = 9, 10, 62, 64


class Publisher:
    """A context manager that publishes messages to an MQTT broker.

    The subtopics are `events`, `gaps`, `heartbeat` and `status`. Credentials come from the
    environment variables `KERAS_SED_MQTT_USERNAME` and `KERAS_SED_MQTT_PASSWORD`, and the file of a
    private certificate authority from `KERAS_SED_MQTT_CA`.

    Args:
        url: `mqtt://HOST[:PORT][/TOPIC]`, or `mqtts://` for TLS. The default topic is `keras-sed`.
        max_queued: How many events and gaps are buffered while the broker is unreachable.
        allow_plaintext_password: Send the password over `mqtt://`, which is not encrypted.

    Raises:
        InputError: If `url` is malformed, or on entry if the login or the certificate is rejected.

    Example:
        ```python
        with Publisher("mqtt://localhost/garden") as publisher:
            listen(detector, Microphone(), publisher.publish)
        ```
    """

    def __init__(
        self, url: str, *, max_queued: int = MAX_QUEUED, allow_plaintext_password: bool = False
    ) -> None:
        uses_tls, self._host, self._port, self._topic = _parse_url(url)
        username = os.environ.get("KERAS_SED_MQTT_USERNAME")
        password = os.environ.get("KERAS_SED_MQTT_PASSWORD")
        # Loopback is not exempt: the port may be forwarded, and any local user can bind 1883.
        if username and password and not (uses_tls or allow_plaintext_password):
            raise InputError(
                "mqtt:// would send KERAS_SED_MQTT_PASSWORD unencrypted. Use mqtts://, or on a "
                "trusted network pass --mqtt-plaintext-password (allow_plaintext_password=True)"
            )
        with explain_missing_extra():
            from paho.mqtt import client as paho

        # With a stable client id, a new connection replaces a dead one at once. Otherwise the dead
        # one's last will would later overwrite the new status.
        digest = hashlib.sha256(f"{socket.gethostname()} {url}".encode()).hexdigest()
        client_id = f"kerassed{digest}"[:_MAX_CLIENT_ID_LENGTH]
        self._client = client = paho.Client(paho.CallbackAPIVersion.VERSION2, client_id)  # type: ignore[attr-defined]
        if uses_tls:
            client.tls_set_context(_create_tls_context())
        if username:
            client.username_pw_set(username, password)
        client.will_set(f"{self._topic}/status", "offline", qos=1, retain=True)
        client.reconnect_delay_set(1, 30)
        client.on_connect, client.on_disconnect = self._handle_connect, self._handle_disconnect
        client.on_connect_fail = lambda *_: self._log_connection_error(sys.exception())
        self._logged_errors: set[str] = set()
        self._connack_received, self._refusal_reason = threading.Event(), ""
        self._is_online, self._status, self._max_queued = False, "online", max_queued
        self.dropped_count = 0

    def __enter__(self) -> Self:
        """Connect. If the broker is unreachable, as it may be at boot, retry in the background."""
        broker = f"the broker at {self._host}:{self._port}"
        try:
            self._client.connect(self._host, self._port)
        except OSError as error:
            if isinstance(error, ssl.SSLCertVerificationError):
                _check_certificate_error(error, broker)
            self._log_connection_error(error)
            self._client.connect_async(self._host, self._port)
            self._client.loop_start()
            return self
        self._client.loop_start()
        if not self._connack_received.wait(_BROKER_TIMEOUT_SECONDS):
            logger.warning("Queueing events: %s does not respond. Does it need mqtts?", broker)
        if self._refusal_reason in ("Not authorized", "Bad user name or password"):
            self._client.loop_stop()
            raise InputError(
                f"{broker} refused the login: {self._refusal_reason}. Set "
                "KERAS_SED_MQTT_USERNAME and KERAS_SED_MQTT_PASSWORD"
            )
        return self

    def publish(self, message: Message) -> None:
        """Send `message` without blocking. During an outage, queue it unless it is a heartbeat."""
        topic = f"{self._topic}/{_SUBTOPICS[type(message)]}"
        if isinstance(message, Heartbeat):
            # A stale heartbeat is useless, and would use up paho's message ids.
            if self._is_online:
                self._client.publish(topic, to_json(message))
        # paho has no public count of queued messages, and its own limit would also reject the
        # final status message.
        elif len(self._client._out_messages) < self._max_queued:
            self._client.publish(topic, to_json(message), qos=1)
        else:
            self.dropped_count += 1
            if self.dropped_count.bit_count() == 1:  # Log at powers of two.
                logger.warning("The MQTT queue is full: %d messages dropped", self.dropped_count)

    def __exit__(self, *_: object) -> None:
        """Publish the status "offline", flush the queue until a timeout, and disconnect."""
        self._status = "offline"
        self._client.publish(f"{self._topic}/status", self._status, qos=1, retain=True)
        deadline = time.monotonic() + _BROKER_TIMEOUT_SECONDS
        while self._client._out_messages and time.monotonic() < deadline:
            time.sleep(0.02)
        pending_messages = self._client._out_messages.values()
        # Only status messages are retained, and they do not count as lost.
        unsent_count = sum(not message.retain for message in list(pending_messages))
        if lost_count := self.dropped_count + unsent_count:
            logger.warning("%d messages did not reach the broker", lost_count)
        self._is_online = False
        if not pending_messages:
            self._client.disconnect()
        elif connection := self._client.socket():
            # `disconnect` would block on the unresponsive broker. The last will sets the status.
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # type: ignore[attr-defined]
        self._client.loop_stop()

    def _log_connection_error(self, error: BaseException | None) -> None:
        if str(error) not in self._logged_errors:
            self._logged_errors.add(str(error))
            logger.warning("Queueing events: cannot connect to %s: %s", self._host, error)

    def _handle_connect(
        self, client: Any, user_data: object, flags: object, reason: Any, properties: object
    ) -> None:
        refusal_reason = str(reason) if reason.is_failure else ""
        if not refusal_reason:
            self._is_online = True
            self._logged_errors.clear()
            self._start_session()
            logger.info("Publishing to %s/ at %s", self._topic, self._host)
        elif refusal_reason != self._refusal_reason:
            logger.warning("The broker refused the connection: %s", refusal_reason)
        self._refusal_reason = refusal_reason
        self._connack_received.set()

    def _start_session(self) -> None:
        """Publish the retained state. Called after every connection, on paho's thread."""
        self._client.publish(f"{self._topic}/status", self._status, qos=1, retain=True)

    def _handle_disconnect(self, *_: object) -> None:
        if self._is_online:
            self._is_online = False
            logger.warning("Disconnected from the broker. Queueing events until it reconnects")


def _create_tls_context() -> ssl.SSLContext:
    """Create a context that verifies the broker's certificate chain and host name."""
    ca_file = os.environ.get("KERAS_SED_MQTT_CA") or None
    try:
        context = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"KERAS_SED_MQTT_CA: {ca_file}: {error.strerror}") from error
    # Python 3.13 and later require X.509 extensions, such as key usage, that the certificates of
    # `man mosquitto-tls` lack.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _check_certificate_error(error: ssl.SSLCertVerificationError, broker: str) -> None:
    """Raise `InputError`, unless a clock that is not yet set after boot can explain `error`."""
    if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
        return
    if error.verify_code in (_HOSTNAME_MISMATCH, _IP_ADDRESS_MISMATCH):
        remedy = "Use the host name that its certificate has. An IP address needs a subjectAltName"
    else:
        remedy = "For a private certificate authority, name its file in KERAS_SED_MQTT_CA"
    raise InputError(f"TLS with {broker} failed: {error}. {remedy}") from error


def _parse_url(url: str) -> tuple[bool, str, int, str]:
    """Return whether `url` uses TLS, and its host, port and topic.

    No error quotes `url`, because a malformed one may contain a password.
    """
    if "@" in url:
        raise InputError(
            "url (--mqtt) must not contain credentials, because other users can read a command "
            "line. Set KERAS_SED_MQTT_USERNAME and KERAS_SED_MQTT_PASSWORD"
        )
    try:
        parts = urlsplit(url)
        port = parts.port or _DEFAULT_PORTS[parts.scheme]
        (parts.hostname or "").encode("idna")
    except (ValueError, KeyError):
        parts = None
    if not (parts and parts.hostname and parts.scheme in _DEFAULT_PORTS):
        raise InputError("url (--mqtt) must be mqtt://HOST[:PORT][/TOPIC], or mqtts:// for TLS")
    topic = unquote(parts.path).strip("/") or "keras-sed"
    if set(topic + url) & set("+#?\0") or topic.startswith("$"):
        raise InputError("the topic in url (--mqtt) may not contain +, # or ?, or start with $")
    return parts.scheme == "mqtts", parts.hostname, port, topic
