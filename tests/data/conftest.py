import functools
import http.server
import threading

import pytest


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("WUDABENCH_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def server_url(tmp_path, data_directory, monkeypatch):
    """The URL of a local server of `tmp_path`."""
    monkeypatch.delenv("WUDABENCH_OFFLINE")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}"
        http_server.shutdown()
