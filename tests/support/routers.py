"""A real `specdecode-router` process on loopback, and a link to a server that fails on demand."""

import json
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from servers import wait_for
from specdecode_control import wire
from specdecode_control.activity import Activity
from specdecode_control.serving import relay

ROUTER = str(Path(sys.executable).with_name("specdecode-router"))


class Router:
    """A context manager, which is entered once it sees `ready` backends: by default, all."""

    def __init__(self, backends, *flags, ready=None):
        self._command = [ROUTER, "--port=0", "--log-level=info"]
        self._command += (f"--backend={each.url}" for each in backends)
        self._command += map(str, flags)
        self._awaited = len(backends) if ready is None else ready

    def __enter__(self):
        with ExitStack() as stack:
            self._log = stack.enter_context(tempfile.NamedTemporaryFile())
            self.process = stack.enter_context(subprocess.Popen(self._command, stderr=self._log))
            stack.callback(self.process.kill)
            self.url = wait_for(self._listening)
            self.http = stack.enter_context(httpx.Client(base_url=self.url, timeout=None))
            self.wait_for_backends(self._awaited)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        log = self.log_text()
        self._stack.close()
        assert "Traceback" not in log, log

    def log_text(self):
        return Path(self._log.name).read_text()

    def log_lines(self):
        return [json.loads(line) for line in self.log_text().split("\n")[:-1]]

    def activity(self):
        return wire.decode(Activity, self.http.get("/activity").content)

    def wait_for_backends(self, count):
        wait_for(lambda: self.activity().ready_backends == count)

    def metric(self, name, **labels):
        """The sum of the series that have those labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"specdecode_router_{name}"
            and labels.items() <= sample.labels.items()
        )

    def _listening(self):
        assert self.process.poll() is None, self.log_text()
        return next((line["url"] for line in self.log_lines() if "url" in line), None)


class Link(ThreadingHTTPServer):
    """Stands before a server. Each POST takes the first of `faults`, which is one of these:

    an int           the reply breaks off half-way through the frame or event with that index
    (status, code)   it is refused
    an Event         its last byte is held until that is set
    """

    daemon_threads = True

    def __init__(self, server, faults=None):
        """Links may share one list of faults."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.server = server
        self.faults = [] if faults is None else faults
        self.is_ready = True
        self.readiness = {}, b'{"status":"ready"}'
        self.is_old = False
        """A server of the first release ignores the router's headers, and lacks its route."""
        self.may_break = threading.Event()
        self.may_break.set()
        self.requests = []
        """The headers and the body of each POST."""
        self.has_cut = False

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/ready":
            return self._send(200 if self.server.is_ready else 503, *self.server.readiness)
        response = self.server.server.http.get(self.path)
        return self._send(response.status_code, response.headers, response.content)

    def do_POST(self):
        link = self.server
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        link.requests.append((headers, body))
        fault = link.faults.pop(0) if link.faults else None
        if link.is_old and self.path.startswith(relay.RESUME_PREFIX):
            fault = 404, None
        if isinstance(fault, tuple):
            status, code = fault
            return self._send(status, {}, json.dumps({"error": {"code": code}}).encode())
        passed = {
            name: value.encode("latin-1")
            for name, value in headers.items()
            if name != "connection" and not (link.is_old and name.startswith("x-specdecode"))
        }
        response = link.server.http.post(self.path, content=body, headers=passed)
        content, parts = response.content, _parts(response)
        whole = len(content)
        if isinstance(fault, threading.Event):
            self._send(response.status_code, response.headers, content[:-1], whole)
            fault.wait()
            with suppress(ConnectionError):
                self.wfile.write(content[-1:])
            return None
        if fault is not None and fault < len(parts):
            link.has_cut = True
            content = b"".join(parts[:fault]) + parts[fault][: len(parts[fault]) // 2]
        # After a broken connection, aiohttp drops what it has not yet handed over. Frames show
        # a cut by themselves, so they get a clean end, and the router sees exactly that cut.
        self._send(response.status_code, response.headers, content, link.is_old and whole)
        return link.may_break.wait()

    def _send(self, status, headers, content, length=None):
        self.send_response(status)
        for name, value in headers.items():
            if name not in ("content-length", "transfer-encoding", "date"):
                self.send_header(name, value)
        self.send_header("content-length", length or len(content))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(content)

    def log_message(self, *message):
        pass


def _parts(response):
    if response.headers["content-type"] == relay.MEDIA_TYPE:
        return [relay.frame(*each) for each in relay.take_frames(bytearray(response.content))]
    return [event + b"\n\n" for event in response.content.removesuffix(b"\n\n").split(b"\n\n")]
