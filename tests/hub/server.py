"""As much of the Hugging Face Hub as its real client needs, on loopback."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from functools import lru_cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_loopback"
REPO = r"(?P<repo>[^/]+/[^/]+?)"
API = rf"/api/(?P<kind>datasets|models)/{REPO}"
REVISION = r"(?P<revision>[^/]+)"


@lru_cache(maxsize=1024)
def sha1(content):
    return hashlib.sha1(content).hexdigest()


@dataclass
class Repo:
    """A repository: its files' contents by path."""

    private: bool
    files: dict = field(default_factory=dict)
    gated: bool = False
    revisions: dict = field(default_factory=dict)  # other branches and earlier commits, each a Repo

    def at(self, revision):
        """Return the repository at a revision, or None. A commit that was once served stays there."""
        self.revisions.setdefault(self.commit, Repo(self.private, dict(self.files), self.gated))
        by_commit = {other.commit: other for other in self.revisions.values()}
        return self if revision in (None, "main") else (by_commit | self.revisions).get(revision)

    @property
    def commit(self):
        digests = sorted((name, sha1(content)) for name, content in self.files.items())
        return sha1(repr(digests).encode())


class Hub(ThreadingHTTPServer):
    """The server, and the state that tests set up and inspect."""

    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}  # by kind and id
        self.blobs = {}
        self.uploads = 0  # of large files; the server never says that it already has one
        self.failing_upload = None  # the number of an upload to refuse
        self.downloads = []
        self.bytes_sent = 0  # of files
        self.commits = 0
        self.is_down = False
        self.fault = lambda _method, _path: None  # may give a status and its headers, or "drop"


class Handler(BaseHTTPRequestHandler):
    """Answers one request, with a method for each endpoint."""

    def log_message(self, *_):
        pass

    def route(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.is_down:
            return self.refuse(503, "ServiceUnavailable")
        if fault := self.server.fault(self.command, self.path):
            return None if fault == "drop" else self.send({"error": "Slow down, please"}, *fault)
        routes = {
            "/api/whoami-v2": self.whoami,
            "/api/validate-yaml": lambda: self.send({}),
            "/api/repos/create": self.create,
            "/blobs/(?P<oid>.+)": self.upload,
            rf"/(?P<kind>datasets/)?{REPO}\.git/info/lfs/objects/batch": self.batch,
            rf"{API}/preupload/{REVISION}": self.preupload,
            rf"{API}/commit/{REVISION}": self.commit,
            rf"{API}/branch/(?P<name>.+)": self.branch,
            rf"{API}/auth-check": self.check_access,
            rf"{API}/tree/{REVISION}/?(?P<folder>.*)": self.tree,
            rf"{API}/paths-info/{REVISION}": self.paths,
            rf"{API}(/revision/{REVISION})?": self.info,
            rf"/(?P<kind>datasets/)?{REPO}/resolve/{REVISION}/(?P<name>.+)": self.resolve,
        }
        for pattern, answer in routes.items():
            if match := re.fullmatch(pattern, unquote(urlsplit(self.path).path)):
                parameters = match.groupdict()
                if "repo" in parameters:
                    self.repo_id = parameters.pop("repo")
                    kind = "dataset" if parameters.pop("kind") in ("datasets", "datasets/") else "model"
                    self.repo = self.server.repos.get((kind, self.repo_id))
                    if self.repo is None or (self.repo.private and not self.is_authorized()):
                        return self.refuse(404, "RepoNotFound")
                    self.repo = self.repo.at(parameters.pop("revision", None))
                    if self.repo is None:
                        return self.refuse(404, "RevisionNotFound")
                return answer(**parameters)
        return self.refuse(404, "EntryNotFound")

    do_GET = do_HEAD = do_POST = do_PUT = route

    def is_authorized(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def send(self, content, status=200, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def refuse(self, status, code):
        self.send({"error": code}, status, {"X-Error-Code": code})

    def whoami(self):
        return self.send({"name": "me"}) if self.is_authorized() else self.refuse(401, "Unauthorized")

    def create(self):
        request = json.loads(self.body)
        kind = request.get("type", "model")
        repo_id = f"{request['organization']}/{request['name']}"
        private = request.get("private", request.get("visibility") == "private")
        self.server.repos.setdefault((kind, repo_id), Repo(private))
        prefix = "datasets/" if kind == "dataset" else ""
        self.send({"url": f"{self.server.url}/{prefix}{repo_id}"})

    def info(self):
        siblings = [{"rfilename": name} for name in self.repo.files]
        self.send(
            {"id": self.repo_id, "sha": self.repo.commit, "private": self.repo.private, "siblings": siblings}
            | {"gated": self.repo.gated and "manual"}
        )

    def check_access(self):
        return self.refuse(403, "GatedRepo") if self.repo.gated else self.send({})

    def branch(self, name):
        self.repo.revisions.setdefault(name, Repo(self.repo.private, dict(self.repo.files)))
        self.send({})

    def entries(self):
        folders = set()
        for name in self.repo.files:
            folders.update(name[: slash.start()] for slash in re.finditer("/", name))
        files = [
            {"type": "file", "path": name, "size": len(data), "oid": sha1(data)}
            for name, data in self.repo.files.items()
        ]
        return files + [{"type": "directory", "path": name, "oid": "0"} for name in folders]

    def tree(self, folder):
        depth = ".+" if "recursive=true" in self.path.lower() else "[^/]+"
        prefix = f"{re.escape(folder)}/" if folder else ""
        inside = [entry for entry in self.entries() if re.fullmatch(prefix + depth, entry["path"])]
        return self.send(inside) if inside or not folder else self.refuse(404, "EntryNotFound")

    def paths(self):
        paths = parse_qs(self.body.decode())["paths"]
        self.send([entry for entry in self.entries() if entry["path"] in paths])

    def resolve(self, name):
        if name not in self.repo.files:
            # With the commit, the client caches that the file is missing.
            return self.send({}, 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.repo.commit})
        content = self.repo.files[name]
        if self.command == "GET":
            self.server.downloads.append(name)
        headers = {"ETag": f'"{sha1(content)}"', "X-Repo-Commit": self.repo.commit}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            content = content[int(byte_range[1]) : int(byte_range[2]) + 1]
        if self.command == "GET":
            self.server.bytes_sent += len(content)
        return self.send(content, 206 if byte_range else 200, headers)

    def preupload(self):
        files = [
            {
                **file,
                "shouldIgnore": False,
                "uploadMode": "lfs" if file["path"].endswith((".parquet", ".safetensors")) else "regular",
            }
            for file in json.loads(self.body)["files"]
        ]
        self.send({"files": files})

    def batch(self):
        blobs = json.loads(self.body)["objects"]
        for blob in blobs:
            blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.send({"objects": blobs})

    def upload(self, oid):
        self.server.uploads += 1
        if self.server.uploads == self.server.failing_upload:
            return self.refuse(400, "Interrupted")
        self.server.blobs[oid] = self.body
        return self.send({})

    def commit(self):
        self.server.commits += 1
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del self.repo.files[value["path"]]
            elif kind == "lfsFile":
                self.repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "file":
                self.repo.files[value["path"]] = base64.b64decode(value["content"])
        self.send(
            {
                "commitUrl": f"{self.server.url}/{self.repo_id}/commit/{self.repo.commit}",
                "commitOid": self.repo.commit,
            }
        )
