import json
import re
import socket
import subprocess
import time

import pytest
from playwright.sync_api import sync_playwright

DEVICES = {
    "desktop": {"viewport": {"width": 1280, "height": 800}},
    "phone": {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True},
}


@pytest.fixture(scope="module")
def browser(find_program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


@pytest.fixture(params=DEVICES)
def device(request):
    """Runs a test at each screen size."""
    return request.param


@pytest.fixture
def open_page(request, browser):
    """Opens a file offline, on `device` if the test uses that fixture.

    Any script error, dialog or network request fails the test.
    """
    device = request.getfixturevalue("device") if "device" in request.fixturenames else "desktop"
    page, errors = browser.new_context(offline=True, **DEVICES[device]).new_page(), []
    page.on("pageerror", errors.append)
    page.on("dialog", errors.append)
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("http") and errors.append(sent.url))

    def open_file(path, init_script=None):
        if init_script:
            page.add_init_script(init_script)
        page.goto(path.as_uri())
        return page

    yield open_file
    page.context.close()
    assert errors == []


@pytest.fixture
def read_page_data():
    def read_json(path):
        return json.loads(re.search(r'application/json">(.*?)</script>', path.read_text())[1])

    return read_json


def wait_for_text(path, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (path.exists() and path.read_text()):
        assert time.monotonic() < deadline, f"{path} was not written"
        time.sleep(0.1)
    return path.read_text()


class Firefox:
    """A client of Firefox's Marionette protocol. Playwright 1.66 cannot drive a stock Firefox."""

    def __init__(self, stream, download_directory):
        self._stream, self._download_directory = stream, download_directory
        self._read_message()  # The greeting.
        self.send("NewSession")
        self.send("SetTimeouts", implicit=60_000)

    def send(self, command, **parameters):
        message = json.dumps([0, 0, f"WebDriver:{command}", parameters]).encode()
        self._stream.write(b"%d:%b" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result

    def find_element(self, selector):
        """Wait for an element, and return its ID."""
        element = self.send("FindElement", using="css selector", value=selector)["value"]
        return next(iter(element.values()))

    def press_keys(self, *keys):
        codes = {"Enter": "\ue007", "ArrowRight": "\ue014"}
        actions = [
            {"type": action, "value": codes.get(key, key)}
            for key in keys
            for action in ("keyDown", "keyUp")
        ]
        self.send("PerformActions", actions=[{"type": "key", "id": "keys", "actions": actions}])

    def read_download(self, filename):
        return wait_for_text(self._download_directory / filename)

    def _read_message(self):
        length = b"".join(iter(lambda: self._stream.read(1) or b":", b":"))
        return json.loads(self._stream.read(int(length)))


@pytest.fixture
def firefox(find_program, tmp_path):
    preferences = {
        "marionette.port": 0,
        "browser.download.folderList": 2,
        "browser.download.dir": str(tmp_path),
        "network.dns.disabled": True,
    }
    profile = tmp_path / "profile"
    profile.mkdir()
    lines = (f"user_pref({json.dumps(item)[1:-1]});\n" for item in preferences.items())
    (profile / "user.js").write_text("".join(lines))
    command = find_program("firefox-esr"), "--headless", "--marionette", "--profile", profile
    with subprocess.Popen(command) as process:
        try:
            port = int(wait_for_text(profile / "MarionetteActivePort"))
            with (
                socket.create_connection(("127.0.0.1", port), timeout=120) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream, tmp_path)
        finally:
            process.kill()
