"""As much of Cloud Storage's JSON API as gcsfs and TensorStore use, on loopback.

Like the real one it has whole objects with generations, and no folders, append or locks.
"""

import datetime
import http.server
import itertools
import json
import re
import threading
import urllib.parse

BUCKET = "stand-in"
FORBIDDEN_BUCKET = "private"


class Store:
    """Use it in a `with` block, and give `environment` to the processes that should reach it."""

    def __init__(self):
        self.objects, self.strange_requests = {}, []
        self._versions, self._uploads = {}, {}
        self._numbers, self._lock = itertools.count(1), threading.Lock()
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.store, self._server.handle_error = self, lambda *killed_client: None
        self._server.socket.listen(256)
        self._host = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    @property
    def environment(self):
        """No credentials are looked for, and a look for metadata would come here and be noted."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self._host}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self._host}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GOOGLE_APPLICATION_CREDENTIALS": "/nonexistent",
            **dict.fromkeys(
                ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), self._host
            ),
            "no_proxy": "127.0.0.1",
        }

    def put(self, name, data):
        self._versions[name] = next(self._numbers), datetime.datetime.now(datetime.UTC)
        self.objects[name] = data

    def download(self, prefix, folder):
        with self._lock:
            for name, data in self.objects.items():
                if name.startswith(f"{prefix}/"):
                    path = folder / name.removeprefix(f"{prefix}/")
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(data)
        return folder

    def answer(self, method, path, query, headers, body):
        """Returns a status, a body and headers."""
        if found := re.fullmatch(r"/resumable/(\d+)", path):
            return self._continue_upload(found[1], method, headers, body)
        found = re.fullmatch(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(.*)", path)
        if not found:
            self.strange_requests.append((method, path))
            return _error(400)
        bucket, is_of_objects, name, action = found.groups()
        name = urllib.parse.unquote(name) or query.get("name")
        if bucket != BUCKET:
            return _error(403 if bucket == FORBIDDEN_BUCKET else 404)
        if not is_of_objects:
            return 200, {"kind": "storage#bucket", "name": BUCKET}, {}
        if method == "GET" and not name:
            return 200, self._listing(query), {}
        generation = str(self._versions[name][0] if name in self.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return _error(412)
        if path.startswith("/upload"):
            return self._start_upload(name, query["uploadType"], body)
        if name not in self.objects or query.get("generation", generation) != generation:
            return _error(404)
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if method == "DELETE":
            del self.objects[name]
            return 204, b"", {}
        if action:
            target = urllib.parse.unquote(action.rpartition("/")[2])
            is_move = action.startswith("/moveTo")
            self.put(target, self.objects.pop(name) if is_move else self.objects[name])
            made = self._metadata(target)
            return 200, made if is_move else {"done": True, "resource": made}, {}
        if query.get("alt") == "media":
            return self._content(name, headers.get("Range"), {"x-goog-generation": generation})
        return 200, self._metadata(name), {}

    def _metadata(self, name):
        generation, time = self._versions[name]
        stamp = f"{time:%Y-%m-%dT%H:%M:%S.%f}Z"
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(self.objects[name])),
            "generation": str(generation),
            "metageneration": "1",
            "timeCreated": stamp,
            "updated": stamp,
        }

    def _listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            if name.startswith(prefix) and query.get("startOffset", "") <= name:
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                elif name < query.get("endOffset", f"{name}~"):
                    items.append(self._metadata(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _content(self, name, wanted, headers):
        data = self.objects[name]
        if not wanted:
            return 200, data, headers
        first, last = wanted.removeprefix("bytes=").split("-")
        start, stop = (int(first), int(last or len(data)) + 1) if first else (-int(last), None)
        span = range(len(data))[start:stop]
        if not span:
            return _error(416)
        extent = {"Content-Range": f"bytes {span[0]}-{span[-1]}/{len(data)}"}
        return 206, data[span.start : span.stop], headers | extent

    def _start_upload(self, name, kind, body):
        if kind == "resumable":
            number = str(next(self._numbers))
            self._uploads[number] = name or json.loads(body)["name"], bytearray()
            return 200, {}, {"Location": f"http://{self._host}/resumable/{number}"}
        if kind == "multipart":
            parts = body.split(b"\n" + body.partition(b"\n")[0])
            head, body = (part.partition(b"\n\n")[2] for part in parts[:2])
            name = json.loads(head)["name"]
        self.put(name, body)
        return 200, self._metadata(name), {}

    def _continue_upload(self, number, method, headers, body):
        name, data = self._uploads[number]
        if method == "DELETE":
            return 204, b"", {}
        data += body
        if headers["Content-Range"].endswith("/*"):
            return 308, b"", {"Range": f"bytes=0-{len(data) - 1}"}
        self.put(name, bytes(data))
        return 200, self._metadata(name), {}


def _error(status):
    return status, {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}, {}


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def _respond(self):
        url, store = urllib.parse.urlsplit(self.path), self.server.store
        length = int(self.headers.get("Content-Length") or 0)
        if len(body := self.rfile.read(length)) < length:
            return
        query = dict(urllib.parse.parse_qsl(url.query))
        with store._lock:
            status, reply, headers = store.answer(self.command, url.path, query, self.headers, body)
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(reply)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_POST = do_PUT = do_DELETE = _respond

    def log_message(self, *arguments):
        pass
