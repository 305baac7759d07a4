"""A stand-in for the model hub, with one private repository at one revision."""

import hashlib
import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_COMMIT = "c0ffee" + "0" * 34


@contextmanager
def private_hub(
    host: str, folder: Path, name: str, revision: str, token: str
) -> Iterator[tuple[str, list[str]]]:
    """Gives its address, and a list of the files that were downloaded."""
    files, downloads = {path.name: path.read_bytes() for path in folder.iterdir()}, []
    tree = [
        {"type": "file", "path": file, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
        for file, data in files.items()
    ]
    info = {"id": name, "sha": _COMMIT, "siblings": [{"rfilename": file} for file in files]}
    pages = {}
    for ref in (revision, _COMMIT):
        pages[f"/api/models/{name}/revision/{ref}"] = json.dumps(info).encode()
        pages[f"/api/models/{name}/tree/{ref}"] = json.dumps(tree).encode()
        pages |= {f"/{name}/resolve/{ref}/{file}": data for file, data in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self) -> bytes:
            page = pages.get(self.path.partition("?")[0])
            if self.headers["Authorization"] != f"Bearer {token}":
                page, status, error = b"", 401, "RepoNotFound"
            elif page is None:
                page, status, error = b"", 404, "RevisionNotFound"
            else:
                status, error = 200, ""
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("X-Repo-Commit", _COMMIT)
            self.send_header("ETag", f'"{hashlib.sha1(page).hexdigest()}"')
            self.send_header("Content-Length", str(len(page)))
            self.end_headers()
            return page

        def do_GET(self) -> None:
            self.wfile.write(self.do_HEAD())
            if "/resolve/" in self.path:
                downloads.append(self.path.rpartition("/")[2])

    with ThreadingHTTPServer((host, 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://{host}:{server.server_port}", downloads
        finally:
            server.shutdown()
