"""A Hub on loopback. It serves folders as models, and fails the requests that a test chooses."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

DROP, HANG = "drop", "hang"
"""Faults other than a status: the connection is closed at once, or never answered."""


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.main, self.commits, self.requests = {}, {}, []
        self.mend()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def upload(self, name, folder):
        """Makes a new commit on the branch main."""
        commit = self.main[name] = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        files = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.commits[commit] = {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}
        return commit

    def fail(self, part, fault, times=float("inf"), code=""):
        """The next requests that have `part` in their path. `code` is the Hub's name for the error."""
        self.part, self.fault, self.times, self.code = part, fault, times, code

    def mend(self):
        self.fail("", None, 0)

    def close(self):
        self.shutdown()
        self.server_close()

    def settings(self, cache):
        """What HF_ENDPOINT and HF_HUB_CACHE set, for a process that has already imported the libraries."""
        return {
            "huggingface_hub.constants.ENDPOINT": self.url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": self.url
            + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_CACHE": str(cache),
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "huggingface_hub.hf_api.api.endpoint": self.url,
            "transformers.utils.hub._hf_api": None,
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        hub.requests.append(path)
        if hub.part not in path or hub.times <= 0:
            self.answer(*self.find(*path.removeprefix("/api/models").split("/")[1:]))
            return
        hub.times -= 1
        if hub.fault == HANG:
            self.rfile.read()  # until the client gives up
        elif hub.fault != DROP:
            self.answer(hub.fault, {"X-Error-Code": hub.code})

    do_HEAD = do_GET

    def find(self, owner, model="", action="revision", revision="main", *parts):
        hub, name, file = self.server, f"{owner}/{model}", "/".join(parts)
        if name not in hub.main:
            return 401, {"X-Error-Code": "RepoNotFound"}
        commit = hub.main[name] if revision == "main" else revision
        if commit not in hub.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}
        files, headers = hub.commits[commit], {"X-Repo-Commit": commit}
        if action == "revision":
            about = {"id": name, "sha": commit, "siblings": [{"rfilename": one} for one in files]}
            return 200, {}, json.dumps(about).encode()
        if action == "tree" and (found := [one for one in files if one.startswith(file)]):
            tree = [{"type": "file", "path": one, "size": len(files[one]), "oid": commit} for one in found]
            return 200, {}, json.dumps(tree).encode()
        if file not in files:
            return 404, {}  # as a mirror does: without the commit, the cache can't record that it is absent
        return 200, headers | {"ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
