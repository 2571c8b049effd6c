"""`Publisher` against a real mosquitto broker on the loopback interface."""

import json
import subprocess
import time
from datetime import UTC, datetime

import pytest

from keras_sed import InputError
from keras_sed.listening import Gap, Publisher, mqtt

pytestmark = pytest.mark.xdist_group("live")


def create_gap(seconds):
    return Gap(datetime.now(UTC), seconds, "test")


def test_every_event_arrives_when_the_broker_restarts_mid_stream(
    broker, start_listener, concatenated_scenes
):
    broker.start()
    receive_message = broker.subscribe()
    process = start_listener(
        "--input", "-", "--rate", 16_000, "--mqtt", broker.url, "--heartbeat", 0.1
    )
    assert receive_message("status") == "online"
    time.sleep(0.2)
    process.stdin.write(concatenated_scenes[: len(concatenated_scenes) // 2].tobytes())
    received_lines = {receive_message("events")}
    assert json.loads(receive_message("heartbeat"))["input"] == "ok"

    broker.stop()
    process.stderr_reader.read_until("Disconnected from the broker")
    process.stdin.write(concatenated_scenes[len(concatenated_scenes) // 2 :].tobytes())
    broker.start()
    process.stderr_reader.read_until("Publishing")
    process.stdin.close()
    printed_lines = {line.strip() for line in process.stdout_reader.read_until()}
    while received_lines != printed_lines:
        received_lines.add(receive_message("events"))
    assert (process.wait(), len(printed_lines) > 20) == (0, True)
    assert "did not reach" not in "".join(process.stderr_reader.read_until())


def test_last_will_reports_a_killed_listener(broker, start_listener):
    broker.start()
    receive_message = broker.subscribe()
    process = start_listener("--input", "-", "--mqtt", broker.url)
    assert receive_message("status") == "online"
    process.kill()
    assert receive_message("status") == "offline"


def test_bounded_queue_is_delivered_to_a_broker_that_starts_late(broker, caplog):
    broker.start()
    receive_message = broker.subscribe()
    broker.stop()
    with Publisher(broker.url, max_queued=3) as publisher:
        for seconds in range(8):
            publisher.publish(create_gap(seconds))
        broker.start()
        assert [json.loads(receive_message("gaps"))["seconds"] for _ in range(3)] == [0, 1, 2]
    assert "5 messages did not reach the broker" in caplog.text


def test_exit_counts_lost_messages_when_the_broker_is_unreachable(broker, caplog, monkeypatch):
    monkeypatch.setattr(mqtt, "_BROKER_TIMEOUT_SECONDS", 0.1)
    with Publisher(broker.url) as publisher:
        publisher.publish(create_gap(1))
    assert "1 messages did not reach the broker" in caplog.text


def test_exit_times_out_when_the_broker_stops_responding(broker, caplog, monkeypatch):
    broker.start()
    with Publisher(broker.url) as publisher:
        monkeypatch.setattr(mqtt, "_BROKER_TIMEOUT_SECONDS", 0.1)
        broker.suspend_process()
        publisher.publish(create_gap(1))
    assert "1 messages did not reach the broker" in caplog.text


def test_new_connection_replaces_a_stale_one_before_publishing_its_status(broker):
    broker.start()
    receive_message = broker.subscribe()
    stale_publisher = Publisher(broker.url).__enter__()
    stale_publisher._client.loop_stop()
    assert receive_message("status") == "online"
    with Publisher(broker.url):
        assert [receive_message("status") for _ in range(2)] == ["offline", "online"]


def test_tls_verifies_the_certificate_and_credentials_come_from_the_environment(
    broker, find_program, monkeypatch, caplog
):
    key, certificate, password_file = (broker.directory / name for name in ("key", "crt", "users"))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    for arguments in (
        [find_program("openssl"), *request.split(), "-keyout", key, "-out", certificate],
        [find_program("mosquitto_passwd"), "-c", "-b", password_file, "pi", "secret"],
    ):
        subprocess.run(arguments, check=True, capture_output=True)
    broker.start(f"keyfile {key}", f"certfile {certificate}", f"password_file {password_file}")
    url = broker.url.replace("mqtt", "mqtts")
    monkeypatch.setenv("KERAS_SED_MQTT_USERNAME", "pi")
    monkeypatch.setenv("KERAS_SED_MQTT_PASSWORD", "wrong")
    for fragment, name, value in (
        ("certificate verify failed", "CA", certificate),
        ("Not authorized", "PASSWORD", "secret"),
    ):
        with pytest.raises(InputError, match=fragment), Publisher(url):
            pass
        monkeypatch.setenv(f"KERAS_SED_MQTT_{name}", str(value))
    with (
        pytest.raises(InputError, match="mismatch"),
        Publisher(url.replace("127.0.0.1", "localhost")),
    ):
        pass
    caplog.set_level("INFO")
    with Publisher(url) as publisher:
        publisher.publish(create_gap(1))
    assert caplog.messages == [
        "The broker refused the connection: Not authorized",
        "Publishing to site/a/ at 127.0.0.1",
    ]


def test_tls_accepts_the_certificates_of_man_mosquitto_tls_and_still_verifies_them(
    broker, find_program, monkeypatch
):
    """The CA has no key usage, and the server's certificate has only a common name."""
    new_key = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    new_ca = f"req -new -x509 -days 1 -extensions v3_ca {new_key} -subj /CN=authority"
    for arguments in (
        f"{new_ca} -keyout ca.key -out ca.crt",
        f"{new_ca} -keyout other_ca.key -out other_ca.crt",
        f"req -new {new_key} -subj /CN=localhost -keyout server.key -out server.csr",
        "x509 -req -in server.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out server.crt -days 1",
    ):
        openssl = [find_program("openssl"), *arguments.split()]
        subprocess.run(openssl, check=True, capture_output=True, cwd=broker.directory)
    server = broker.directory / "server"
    broker.start(f"keyfile {server}.key", f"certfile {server}.crt", "allow_anonymous true")

    def connect(host, ca_name):
        monkeypatch.setenv("KERAS_SED_MQTT_CA", str(broker.directory / ca_name))
        with Publisher(f"mqtts://{host}:{broker.port}") as publisher:
            return publisher._is_online

    assert connect("localhost", "ca.crt")
    with pytest.raises(InputError, match=r"verify failed.*KERAS_SED_MQTT_CA"):
        connect("localhost", "other_ca.crt")
    with pytest.raises(InputError, match=r"mismatch.*Use the host name"):
        connect("127.0.0.1", "ca.crt")


def test_plaintext_password_is_sent_only_with_the_flag(
    broker, find_program, start_listener, run_cli, live_export, monkeypatch
):
    password_file = broker.directory / "users"
    create_user = [find_program("mosquitto_passwd"), "-c", "-b", password_file, "pi", "secret"]
    subprocess.run(create_user, check=True, capture_output=True)
    broker.start(f"password_file {password_file}")
    monkeypatch.setenv("KERAS_SED_MQTT_USERNAME", "pi")
    monkeypatch.setenv("KERAS_SED_MQTT_PASSWORD", "secret")

    status, _, stderr = run_cli("listen", live_export, "--mqtt", broker.url)
    assert status == 1
    assert "--mqtt-plaintext-password" in stderr
    assert "secret" not in stderr
    process = start_listener("--input", "-", "--mqtt", broker.url, "--mqtt-plaintext-password")
    assert process.stderr_reader.read_until("Publishing") == [
        "Publishing to site/a/ at 127.0.0.1\n"
    ]


@pytest.mark.parametrize(
    ("url", "fragment"),
    [
        ("mqtt://pi:secret@127.0.0.1", "KERAS_SED_MQTT_PASSWORD"),
        ("mqtt://pi:secret", "mqtt://HOST"),
        ("mqtt://127.0.0.1/a?password=secret", "topic"),
        ("127.0.0.1:1883", "mqtt://HOST"),
        ("mqtt://a..b", "mqtt://HOST"),
        ("mqtt://127.0.0.1:port", "mqtt://HOST"),
        ("mqtt://127.0.0.1/a/#", "topic"),
        ("mqtt://127.0.0.1/%2B", "topic"),
    ],
)
def test_invalid_url_error_names_the_cause_without_the_password(url, fragment):
    with pytest.raises(InputError, match=fragment) as error:
        Publisher(url)
    assert "secret" not in str(error.value)
