"""Home Assistant's MQTT discovery: a binary sensor for each class, with a hold time."""

import hashlib
import json
import re
import threading
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from keras_sed.errors import InputError
from keras_sed.listening.messages import Heartbeat, Message, Notice, to_json
from keras_sed.listening.mqtt import MAX_QUEUED, Publisher

HOLD_SECONDS, MAX_HOLD_SECONDS = 30.0, 86_400.0
MAX_SENSORS = 50
DISCOVERY_PREFIX = "homeassistant"
_MAX_SLUG_LENGTH, _DIGEST_LENGTH = 40, 12


class HomeAssistantPublisher(Publisher):
    """A `Publisher` that also gives Home Assistant an on/off sensor for each class.

    A sensor is on from an event's first `Notice` until `hold_seconds` after its last. The sensors
    are unavailable while the input or the process is down. Sensors that an earlier run with the
    same topic created for other classes are removed.

    Args:
        url: As for `Publisher`. Its topic identifies and names the device.
        classes: The class names, such as `detector.selected_classes`.
        hold_seconds: How long a sensor stays on after an event has ended.
        discovery_prefix: The discovery prefix of Home Assistant's MQTT integration.
        max_sensors: The limit on `classes`, against creating hundreds of sensors by accident.
        max_queued: As for `Publisher`.
        allow_plaintext_password: As for `Publisher`.

    Raises:
        InputError: If an argument is invalid, or for the same causes as `Publisher`.

    Example:
        ```python
        classes = detector.selected_classes
        with HomeAssistantPublisher("mqtt://localhost/porch", classes) as publisher:
            listen(detector, Microphone(), publisher.publish)
        ```
    """

    def __init__(
        self,
        url: str,
        classes: Sequence[str],
        *,
        hold_seconds: float = HOLD_SECONDS,
        discovery_prefix: str = DISCOVERY_PREFIX,
        max_sensors: int = MAX_SENSORS,
        max_queued: int = MAX_QUEUED,
        allow_plaintext_password: bool = False,
    ) -> None:
        super().__init__(
            url, max_queued=max_queued, allow_plaintext_password=allow_plaintext_password
        )
        _check_settings(classes, hold_seconds, discovery_prefix, max_sensors)
        self._birth_topics = {f"{DISCOVERY_PREFIX}/status", f"{discovery_prefix}/status"}
        if f"{self._topic}/status" in self._birth_topics:
            raise InputError(
                f"the topic in url (--mqtt) is {self._topic}, which Home Assistant uses itself. "
                "Choose a name for this device, such as porch"
            )
        self._hold_seconds, self._version = hold_seconds, version("keras-sed")
        self._device_id = f"keras_sed_{create_identifier(self._topic)}"
        self._discovery_topic = f"{discovery_prefix}/binary_sensor/{self._device_id}"
        self._ids_by_class = {label: create_identifier(label) for label in classes}
        # The caller's thread, paho's and the timers' all publish states. The lock orders them.
        self._lock = threading.Lock()
        self._active_classes: set[str] = set()
        self._timers_by_class: dict[str, threading.Timer] = {}
        self._has_input = False
        self._client.on_message = self._handle_message

    def publish(self, message: Message) -> None:
        """Send `message` as `Publisher` does, and update the sensors."""
        super().publish(message)
        has_input = not (isinstance(message, Heartbeat) and message.input == "stalled")
        with self._lock:
            if has_input != self._has_input:
                self._has_input = has_input
                self._publish_availability()
            if isinstance(message, Notice) and message.event_label in self._ids_by_class:
                self._activate_sensor(message)

    def __exit__(self, *exception_info: object) -> None:
        """Turn the sensors off, and disconnect as `Publisher` does."""
        with self._lock:
            while self._timers_by_class:
                self._timers_by_class.popitem()[1].cancel()
            while self._active_classes:
                self._publish_state(self._active_classes.pop())
            self._has_input = False
            self._publish_availability()
        super().__exit__(*exception_info)

    def _activate_sensor(self, notice: Notice) -> None:
        label = notice.event_label
        if timer := self._timers_by_class.pop(label, None):
            timer.cancel()
        sensor_topic = self._get_sensor_topic(self._ids_by_class[label])
        self._publish_retained(f"{sensor_topic}/attributes", to_json(notice))
        if label not in self._active_classes:
            self._active_classes.add(label)
            self._publish_state(label)
        if notice.offset is not None:
            timer = threading.Timer(self._hold_seconds, self._deactivate_sensor, [label])
            timer.daemon = True
            self._timers_by_class[label] = timer
            timer.start()

    def _deactivate_sensor(self, label: str) -> None:
        with self._lock:
            # A timer that was cancelled while it waited for the lock is no longer listed.
            if self._timers_by_class.get(label) is threading.current_thread():
                del self._timers_by_class[label]
                self._active_classes.remove(label)
                self._publish_state(label)

    def _start_session(self) -> None:
        topics = [*self._birth_topics, f"{self._discovery_topic}/+/config"]
        self._client.subscribe([(topic, 0) for topic in topics])
        self._publish_sensors()  # Before the status, or a crashed run's ON would show again.
        super()._start_session()

    def _handle_message(self, client: object, user_data: object, message: Any) -> None:
        """Answer Home Assistant's birth message, and remove retained sensors of other classes."""
        if message.topic in self._birth_topics:
            if message.payload == b"online":
                self._publish_sensors()
            return
        sensor_id = message.topic.split("/")[-2]
        if message.retain and sensor_id not in self._ids_by_class.values():
            sensor_topic = self._get_sensor_topic(sensor_id)
            for topic in (message.topic, f"{sensor_topic}/state", f"{sensor_topic}/attributes"):
                self._publish_retained(topic, "")

    def _publish_sensors(self) -> None:
        with self._lock:
            for label, sensor_id in self._ids_by_class.items():
                config_topic = f"{self._discovery_topic}/{sensor_id}/config"
                self._publish_retained(config_topic, json.dumps(self._create_config(label)))
                self._publish_state(label)
            self._publish_availability()

    def _create_config(self, label: str) -> dict[str, object]:
        sensor_id = self._ids_by_class[label]
        sensor_topic = self._get_sensor_topic(sensor_id)
        return {
            "name": label,
            "unique_id": f"{self._device_id}_{sensor_id}",
            "device_class": "sound",
            "state_topic": f"{sensor_topic}/state",
            "json_attributes_topic": f"{sensor_topic}/attributes",
            "availability": [{"topic": f"{self._topic}/{name}"} for name in ("status", "input")],
            "availability_mode": "all",
            "device": {"identifiers": [self._device_id], "name": self._topic, "model": "keras-sed"},
            "origin": {"name": "keras-sed", "sw_version": self._version},
        }

    def _get_sensor_topic(self, sensor_id: str) -> str:
        return f"{self._topic}/sensors/{sensor_id}"

    def _publish_state(self, label: str) -> None:
        topic = f"{self._get_sensor_topic(self._ids_by_class[label])}/state"
        self._publish_retained(topic, "ON" if label in self._active_classes else "OFF")

    def _publish_availability(self) -> None:
        self._publish_retained(f"{self._topic}/input", "online" if self._has_input else "offline")

    def _publish_retained(self, topic: str, payload: str) -> None:
        # With QoS 1, paho would resend old states after the current ones that a reconnect sends.
        if self._is_online:
            self._client.publish(topic, payload, qos=0, retain=True)


def create_identifier(name: str) -> str:
    """Return an identifier for topics and Home Assistant, which allows only `[a-zA-Z0-9_-]`.

    The digest separates names with the same slug, whichever other names are in use.

    >>> create_identifier("Baby cry/#1")[:-12]
    'baby_cry_1_'
    """
    slug = "_".join(re.findall(r"[a-z0-9]+", name.lower()))[:_MAX_SLUG_LENGTH]
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_DIGEST_LENGTH]
    return f"{slug}_{digest}" if slug else digest


def _check_settings(
    classes: Sequence[str], hold_seconds: float, discovery_prefix: str, max_sensors: int
) -> None:
    if isinstance(classes, str) or not classes:
        raise InputError(f"classes must be a non-empty list of class names; got {classes!r}")
    if len(classes) > max_sensors:
        raise InputError(
            f"Home Assistant would get {len(classes)} sensors, one for each class. Select classes "
            f"with --classes, or in Python increase max_sensors={max_sensors}"
        )
    if not 0 <= hold_seconds <= MAX_HOLD_SECONDS:
        raise InputError(
            f"hold_seconds (--hold) must be from 0 to {MAX_HOLD_SECONDS:.0f}; got {hold_seconds}"
        )
    if not re.fullmatch(r"[\w.-]+(/[\w.-]+)*", discovery_prefix):
        raise InputError(
            "discovery_prefix (--discovery-prefix) must be an MQTT topic without wildcards; got "
            f"{discovery_prefix!r}"
        )
