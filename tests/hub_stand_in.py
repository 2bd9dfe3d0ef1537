"""A local server that answers as the Hugging Face hub does, for the folders under one root."""

import contextlib
import hashlib
import http.server
import json
import threading
import urllib.parse

COMMIT = "a" * 40


@contextlib.contextmanager
def serving(root):
    """Serves `root/owner/name` as `owner/name`. Yields the address, and the files fetched."""
    fetched = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urllib.parse.unquote(urllib.parse.urlparse(self.path).path).split("/")[1:]
            if parts[:2] == ["api", "models"] and root.joinpath(*parts[2:4]).is_dir():
                self.answer(json.dumps(listing(root.joinpath(*parts[2:4]), parts[2:])).encode())
            elif (file := root.joinpath(*parts[:2], *parts[4:])).is_file():
                if self.command == "GET":
                    fetched.append("/".join(parts[:2] + parts[4:]))
                self.answer(file.read_bytes())
            else:
                self.send_error(404)

        do_HEAD = do_GET

        def answer(self, body):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()


def listing(folder, parts):
    contents = {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file()
    }
    if parts[2:3] == ["tree"]:
        return [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in contents.items()
        ]
    siblings = [{"rfilename": name} for name in contents]
    return {"id": "/".join(parts[:2]), "sha": COMMIT, "siblings": siblings}
