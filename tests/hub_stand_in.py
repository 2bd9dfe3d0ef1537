"""A local server that answers as the Hugging Face hub does, for the folders under one root.

Each state of a folder is a commit, and earlier ones stay. A file named `.gated` or `.private` makes
its repository so, for a client with no token.
"""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse


@contextlib.contextmanager
def serving(root, requests=None):
    """Serves `root/owner/name` as `owner/name`. Yields the address, and the files fetched.

    Any list given as `requests` gets the path of every request.
    """
    fetched, commits = [], {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if requests is not None:
                requests.append(self.path)
            parts = urllib.parse.unquote(urllib.parse.urlparse(self.path).path).split("/")[1:]
            is_api = parts[:2] == ["api", "models"]
            name, rest = "/".join(parts[2 * is_api :][:2]), parts[2 * is_api + 2 :]
            if not (root / name).is_dir() or (root / name / ".private").exists():
                return self.refuse(401, "RepoNotFound")
            newest = contents_of(root / name)
            commits[name, commit_of(newest)] = commits[name, "main"] = newest
            contents = commits.get((name, rest[1] if rest else "main"))
            if contents is None:
                return self.refuse(404, "RevisionNotFound")
            if is_api:
                return self.answer(json.dumps(listing(name, contents, rest)).encode(), contents)
            if ".gated" in contents:
                return self.refuse(401, "GatedRepo")
            if (file := "/".join(rest[2:])) not in contents:
                return self.refuse(404, "EntryNotFound")
            if self.command == "GET":
                fetched.append(f"{name}/{file}")
            return self.answer(contents[file], contents)

        do_HEAD = do_GET

        def answer(self, body, contents):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", commit_of(contents))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def refuse(self, status, code):
            self.send_response(status)
            self.send_header("Content-Length", "0")
            self.send_header("X-Error-Code", code)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def contents_of(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def commit_of(contents):
    hashes = sorted((name, hashlib.sha1(data).hexdigest()) for name, data in contents.items())
    return hashlib.sha1(repr(hashes).encode()).hexdigest()


def listing(name, contents, rest):
    if rest[:1] == ["tree"]:
        return [
            {"type": "file", "path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for path, data in contents.items()
        ]
    siblings = [{"rfilename": path} for path in contents]
    return {"id": name, "sha": commit_of(contents), "siblings": siblings}


class Hub:
    """Points this process's client at a stand-in, with an empty cache."""

    def __init__(self, root, address, fetched, requests, monkeypatch):
        import huggingface_hub.constants
        import huggingface_hub.hf_api

        self.root, self.fetched, self.requests = root, fetched, requests
        self._patch = lambda name, x: monkeypatch.setattr(huggingface_hub.constants, name, x)
        self._patch("ENDPOINT", address)
        self._patch(
            "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        self._patch("HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        self.use_cache("cache")

    def use_cache(self, name):
        """As another machine would."""
        self._patch("HF_HUB_CACHE", str(self.root.parent / name))

    @contextlib.contextmanager
    def offline(self):
        self._patch("HF_HUB_OFFLINE", True)
        yield
        self._patch("HF_HUB_OFFLINE", False)

    def commit(self, name):
        return commit_of(contents_of(self.root / name))


@contextlib.contextmanager
def as_the_hub(folder, monkeypatch):
    """Yields a `Hub` that serves the repositories under its `root`."""
    import huggingface_hub

    root, requests = folder / "served", []
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    with serving(root, requests) as (address, fetched):
        yield Hub(root, address, fetched, requests, monkeypatch)
    huggingface_hub.close_session()
