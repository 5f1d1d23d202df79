"""Stands between a client and the S3 server, to record the requests and to break the connection at one."""

import contextlib
import http.client
import http.server
import socket
import threading
from datetime import timedelta
from typing import NamedTuple
from urllib.parse import unquote


class Request(NamedTuple):
    method: str
    path: str
    size: int
    is_copy: bool


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay, size = self.server, int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        with relay.lock:  # one at a time, so that none is still on its way once the client has given up
            request = Request(self.command, unquote(self.path), size, "x-amz-copy-source" in self.headers)
            relay.requests.append(request)
            verdict = relay.judge(len(relay.requests) - 1, request) if len(body) == size else "drop"
            if verdict != "drop":
                with contextlib.closing(http.client.HTTPConnection(relay.target)) as server:
                    server.request(self.command, self.path, body, dict(self.headers))
                    answer = server.getresponse()
                    data = answer.read()
        if verdict:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name.lower() not in ("transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST = do_DELETE = relay


class Relay(http.server.ThreadingHTTPServer):
    """`judge(number, request)` may return "drop" to lose the request, or "mute" to lose only its answer."""

    request_queue_size = 64

    def __init__(self, endpoint):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target, self.lock = endpoint.removeprefix("http://"), threading.Lock()
        self.start_again()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def start_again(self, judge=lambda number, request: None):
        with self.lock:
            self.requests, self.judge = [], judge

    def options(self, retries=0):
        return {"endpoint": f"http://127.0.0.1:{self.server_port}", "retry_config": _retries(retries)}

    def handle_error(self, *_):
        """A client that was killed has left its connections broken."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def _retries(count):
    backoff = {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=2), "base": 2}
    return {"max_retries": count, "backoff": backoff, "retry_timeout": timedelta(seconds=60)}
