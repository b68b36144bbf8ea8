"""Just enough of the Hugging Face hub's HTTP API to download from, on loopback."""

import hashlib
import http.server
import json
import re
import threading
import urllib.parse

TOKEN = "hf_for_tests"
_ROUTE = re.compile(
    r"(?P<api>/api/models)?/(?P<repo>[^/]+/[^/]+)"
    r"(/(?P<verb>revision|tree|resolve)/(?P<revision>[^/]+)/?(?P<file>.*))?"
)


def _digest(data):
    return hashlib.sha1(data).hexdigest()


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".md"}


class StubHub(http.server.ThreadingHTTPServer):
    """`repos` maps an id to its branches, and those to their files. "gated/..." needs TOKEN."""

    def __init__(self, repos):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos = repos
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.paths = []
        self.downloads = []
        self.ranges = []  # the file and the size of each part that was read
        self.answers_ranges = True
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, home):
        """For a process that is to use this hub, with its cache in `home`."""
        return {
            "HF_ENDPOINT": self.url,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_TOKEN": "",
            "NO_PROXY": "127.0.0.1",
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route = _ROUTE.fullmatch(urllib.parse.unquote(self.path.partition("?")[0]))
        if not route or route["repo"] not in self.server.repos:
            return self._refuse(404, "RepoNotFound")
        for branch, files in self.server.repos[route["repo"]].items():
            commit = _digest(branch.encode())
            if (route["revision"] or "main") in (branch, commit):
                return (self._describe if route["api"] else self._serve)(route, commit, files)
        return self._refuse(404, "RevisionNotFound")

    do_HEAD = do_GET

    def _describe(self, route, commit, files):
        tree = [
            {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
            for name, data in files.items()
        ]
        info = {"id": route["repo"], "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        self._reply(200, json.dumps(tree if route["verb"] == "tree" else info).encode(), {})

    def _serve(self, route, commit, files):
        if (
            route["repo"].startswith("gated/")
            and self.headers["Authorization"] != f"Bearer {TOKEN}"
        ):
            return self._refuse(401, "GatedRepo")
        data = files.get(route["file"])
        if data is None:
            return self._refuse(404, "EntryNotFound")
        span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        if span and self.server.answers_ranges:
            part = data[int(span[1]) : int(span[2]) + 1]
            self.server.ranges.append((route["file"], len(part)))
            return self._reply(206, part, {})
        if self.command == "GET":
            self.server.downloads.append(route["file"])
        return self._reply(200, data, {"X-Repo-Commit": commit, "ETag": f'"{_digest(data)}"'})

    def _refuse(self, status, code):
        self._reply(status, b"{}", {"X-Error-Code": code})

    def _reply(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
