"""A real S3 server (moto) on the loopback, which lists its requests and fails when told to."""

import logging
import os
import threading
from contextlib import contextmanager

KEY, SECRET = "AKIATESTONLYKEY00000", "a-secret-that-no-file-may-hold"


def environment(port=9):
    """Return the settings that keep S3 clients on the loopback, and from the metadata address."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Server:
    """`fault(method, path)` may wait, and may return the HTTP status with which a request fails.

    It may also return a tuple of the status and S3's error code.
    """

    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests, self.fault = [], None
        self._app, self._one_at_a_time = create_backend_app("s3"), threading.Lock()
        self.http = make_server("127.0.0.1", 0, self._answer, threaded=True)

    def _answer(self, request, start):
        self.requests.append(asked := (request["REQUEST_METHOD"], request["PATH_INFO"]))
        if status := self.fault and self.fault(*asked):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            code = "AccessDenied" if status == 403 else "InternalError"
            if isinstance(status, tuple):
                status, code = status
            start(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        with self._one_at_a_time:  # moto's conditional write is not atomic by itself
            return list(self._app(request, start))


@contextmanager
def serving():
    server = Server()
    threading.Thread(target=server.http.serve_forever, daemon=True).start()
    try:
        yield server
    finally:
        server.http.shutdown()
