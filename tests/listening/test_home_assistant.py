"""`HomeAssistantPublisher` against a real mosquitto broker on the loopback interface."""

import json
import queue
import re
import threading
from datetime import UTC, datetime
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_sed import InputError
from keras_sed.listening import Gap, Heartbeat, HomeAssistantPublisher, Notice, home_assistant

pytestmark = pytest.mark.xdist_group("live")
NOW = datetime(2030, 1, 1, tzinfo=UTC)
# The topics that Home Assistant's mqtt/discovery.py accepts, with a node id.
DISCOVERY_TOPIC = re.compile(r"homeassistant/binary_sensor/[a-zA-Z0-9_-]+/[a-zA-Z0-9_-]+/config")


class Subscriber:
    """Tracks the sensors as Home Assistant does, from the discovery payloads alone."""

    client_ids = count()

    def __init__(self, broker):
        self.payloads_by_topic, self._messages = {}, queue.SimpleQueue()
        self.client = broker.connect_client(
            f"test{next(self.client_ids)}", ["#"], self._messages.put
        )

    def get_configs(self):
        return [
            json.loads(payload)
            for topic, payload in self.payloads_by_topic.items()
            if payload and DISCOVERY_TOPIC.fullmatch(topic)
        ]

    def get_state(self, config):
        assert config["availability_mode"] == "all"
        payloads = {self.payloads_by_topic.get(entry["topic"]) for entry in config["availability"]}
        state = self.payloads_by_topic.get(config["state_topic"])
        return state if payloads == {"online"} else "unavailable"

    def wait_for_states(self, expected_states):
        while {c["name"]: self.get_state(c) for c in self.get_configs()} != expected_states:
            self.receive_message()

    def receive_message(self):
        message = self._messages.get(timeout=60)
        self.payloads_by_topic[message.topic] = message.payload.decode()


def create_notice(label, offset):
    return Notice(label, 0.9, 1.0, offset, NOW, offset and NOW)


def create_heartbeat(state):
    return Heartbeat(NOW, state, None, 0.0, 0)


def test_sensors_follow_events_the_input_and_the_process(broker):
    broker.start()
    subscriber = Subscriber(broker)
    unavailable = {"dog": "unavailable", "cat": "unavailable"}
    with HomeAssistantPublisher(broker.url, ["dog", "cat"], hold_seconds=0.01) as publisher:
        subscriber.wait_for_states(unavailable)
        for message, expected_states in (
            (create_heartbeat("ok"), {"dog": "OFF", "cat": "OFF"}),
            (create_notice("dog", None), {"dog": "ON", "cat": "OFF"}),
            (create_notice("cat", 2.0), {"dog": "ON", "cat": "ON"}),
            (create_notice("unselected", None), {"dog": "ON", "cat": "OFF"}),
            (create_notice("dog", 2.0), {"dog": "OFF", "cat": "OFF"}),
            (create_heartbeat("stalled"), unavailable),
            (Gap(NOW, 3, "test"), {"dog": "OFF", "cat": "OFF"}),
        ):
            publisher.publish(message)
            subscriber.wait_for_states(expected_states)
    subscriber.wait_for_states(unavailable)
    attributes_topic = subscriber.get_configs()[0]["json_attributes_topic"]
    assert json.loads(subscriber.payloads_by_topic[attributes_topic])["offset"] == 2


def test_hold_time_restarts_with_each_event(monkeypatch):
    timers = []

    class ManualTimer(threading.Thread):
        """Fires on request, even after `cancel`, as a timer that was already running does."""

        def __init__(self, seconds, function, arguments):
            super().__init__(target=function, args=arguments)
            assert seconds == 45
            timers.append(self)

        def start(self):
            pass

        cancel = start

        def run_callback(self):
            super().start()
            self.join()

    monkeypatch.setattr(threading, "Timer", ManualTimer)
    publisher, states = HomeAssistantPublisher("mqtt://127.0.0.1", ["dog"], hold_seconds=45), []
    publisher._publish_retained = lambda topic, payload: (
        topic.endswith("/state") and states.append(payload)
    )
    for offset in (2.0, 3.0, None):
        publisher.publish(create_notice("dog", offset))
    timers[0].run_callback()
    timers[1].run_callback()
    publisher.publish(create_notice("dog", 9.0))
    assert states == ["ON"]
    timers[2].run_callback()
    assert states == ["ON", "OFF"]


def test_sensors_are_republished_at_birth_and_to_a_broker_that_lost_them(broker):
    broker.start()
    subscriber = Subscriber(broker)
    with HomeAssistantPublisher(broker.url, ["dog"]) as publisher:
        publisher.publish(create_notice("dog", None))
        subscriber.wait_for_states({"dog": "ON"})
        for topic in filter(DISCOVERY_TOPIC.fullmatch, subscriber.payloads_by_topic):
            subscriber.client.publish(topic, "", retain=True)
        subscriber.wait_for_states({})
        subscriber.client.publish("homeassistant/status", "online")
        subscriber.wait_for_states({"dog": "ON"})

        broker.stop()
        (broker.directory / "mosquitto.db").unlink()
        broker.start()
        Subscriber(broker).wait_for_states({"dog": "ON"})


def test_sensors_of_removed_classes_are_deleted_and_other_devices_are_kept(broker):
    broker.start()
    subscriber = Subscriber(broker)
    for url, classes in ((broker.url, ["dog", "cat"]), (broker.url.replace("/a", "_a"), ["owl"])):
        with HomeAssistantPublisher(url, classes):
            pass
    subscriber.wait_for_states(dict.fromkeys(["dog", "cat", "owl"], "unavailable"))
    with HomeAssistantPublisher(broker.url, ["dog"]):
        subscriber.wait_for_states(dict.fromkeys(["dog", "owl"], "unavailable"))


def test_class_names_stay_text_and_get_separate_sensors(broker):
    classes = ["a b", "a_b", "A/B", "a+b", "#", "$SYS", "{{ 1 }}", "犬", "猫", "a\0\n", "x" * 300]
    broker.start()
    subscriber = Subscriber(broker)
    with HomeAssistantPublisher(broker.url, classes) as publisher:
        publisher.publish(create_notice("A/B", None))
        subscriber.wait_for_states(dict.fromkeys(classes, "OFF") | {"A/B": "ON"})
    assert len({config["unique_id"] for config in subscriber.get_configs()}) == len(classes)


@given(st.sets(st.text("aA1 _/#+犬\0", max_size=3), max_size=20))
def test_identifiers_are_valid_and_distinct(names):
    identifiers = set(map(home_assistant.create_identifier, names))
    assert len(identifiers) == len(names)
    assert all(re.fullmatch(r"[a-z0-9_]{1,64}", identifier) for identifier in identifiers)


def test_identifiers_are_stable_because_home_assistant_stores_them():
    # printf dog | sha256sum
    assert home_assistant.create_identifier("dog") == "dog_cd6357efdd96"


@pytest.mark.slow
def test_command_creates_the_selected_sensors_and_its_last_will_disables_them(
    broker, start_listener, detector, concatenated_scenes
):
    label = detector.detect(concatenated_scenes[:160_000], 16_000)[0].label
    broker.start()
    subscriber = Subscriber(broker)
    options = ["--mqtt", broker.url, "--home-assistant", "--hold", 3600, "--classes", label]
    process = start_listener("--input", "-", "--rate", 16_000, "--heartbeat", 3600, *options)
    subscriber.wait_for_states({label: "unavailable"})
    process.stdin.write(concatenated_scenes[:192_000].tobytes())
    process.stdin.flush()
    while "ON" not in subscriber.payloads_by_topic.values():
        subscriber.receive_message()
    process.kill()
    while subscriber.payloads_by_topic.get("site/a/status") != "offline":
        subscriber.receive_message()
    subscriber.wait_for_states({label: "unavailable"})


@pytest.mark.parametrize(
    ("topic", "classes", "options", "fragment"),
    [
        ("a", [str(index) for index in range(521)], {}, "521 sensors.*--classes"),
        ("a", "dog", {}, "list of class names"),
        ("a", ["dog"], {"hold_seconds": float("nan")}, "hold_seconds"),
        ("a", ["dog"], {"discovery_prefix": "home/#"}, "discovery_prefix"),
        ("homeassistant", ["dog"], {}, "uses itself"),
    ],
)
def test_invalid_settings_are_refused(topic, classes, options, fragment):
    with pytest.raises(InputError, match=fragment):
        HomeAssistantPublisher(f"mqtt://127.0.0.1/{topic}", classes, **options)


def test_flag_requires_a_broker(live_export, run_cli):
    status, _, stderr = run_cli("listen", live_export, "--home-assistant")
    assert (status, "--mqtt" in stderr) == (2, True)
