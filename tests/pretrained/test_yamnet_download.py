import hashlib
import http.server
import socket
import threading
from functools import partial

import pooch
import pytest

from keras_sed import InputError
from keras_sed.pretrained import yamnet


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    """Serve a file with a known hash on loopback, at YAMNet's `URL`, and yield its path."""
    (tmp_path / "model").write_bytes(b"weights")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(yamnet, "URL", f"http://127.0.0.1:{server.server_port}/model")
        monkeypatch.setattr(yamnet, "SHA256", hashlib.sha256(b"weights").hexdigest())
        monkeypatch.setattr(pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "model"
        server.shutdown()


def test_download_is_repeated_only_if_cache_is_corrupt(served_file):
    yamnet.download_model().write_bytes(b"damaged")
    path = yamnet.download_model()
    served_file.unlink()
    assert (yamnet.download_model(), path.read_bytes()) == (path, b"weights")


def test_file_with_wrong_hash_is_not_cached(served_file):
    served_file.write_bytes(b"other")
    with pytest.raises(InputError, match="wrong hash"):
        yamnet.download_model()
    assert not list(served_file.with_name("cache").iterdir())


def test_connection_error_names_file_and_option(served_file, monkeypatch):
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setattr(
            yamnet, "URL", f"http://127.0.0.1:{unused_socket.getsockname()[1]}/model"
        )
        with pytest.raises(InputError, match=r"yamnet\.tflite could not .*--pretrained FILE"):
            yamnet.download_model()
