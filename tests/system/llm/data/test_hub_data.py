"""Data sets from a stand-in for the hub, on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

FIRST, MAIN = "a" * 40, "b" * 40
COMMITS = {
    FIRST: {"train.csv": b"prompt,answer\na,007\n", "test.csv": b"prompt,answer\nb,1\n"},
    MAIN: {"train.csv": b"prompt,answer\na,1.50\n", "test.csv": b"prompt,answer\nb,1\n"},
}
READ = """if True:
    import sys
    import datasets
    from headrace.llm.data.reading import read_dataset
    from headrace.llm.data.rows import Keys

    # These two would contact servers other than HF_ENDPOINT.
    datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    for source in sys.argv[1:]:
        print(repr(read_dataset(source, "llm.data", Keys("prompt", "answer"))[0]["answer"]))
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        commit = FIRST if FIRST in path or "/v1" in path else MAIN
        files, name, status = COMMITS[commit], path.rpartition("/")[2], 200
        listing = [
            {"type": "file", "path": key, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for key, data in files.items()
        ]
        headers = {"X-Repo-Commit": commit}
        if "/resolve/" in path and name in files:
            body, headers["ETag"] = files[name], hashlib.sha1(files[name]).hexdigest()
            self.server.fetched.add(name)
        elif "/paths-info/" in path:
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            body = json.dumps([f for f in listing if f["path"] in asked["paths"]]).encode()
        elif "/tree/" in path and name == commit:
            body = json.dumps(listing).encode()
        elif "/resolve/" in path or "/tree/" in path:
            body, status, headers["X-Error-Code"] = b"", 404, "EntryNotFound"
        else:
            body = json.dumps({"id": "org/rows", "sha": commit}).encode()
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_HEAD = do_POST = do_GET  # noqa: N815

    def log_message(self, *_):
        pass


def test_one_split_of_a_revision_is_fetched_and_then_needs_no_network(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        command = [sys.executable, "-c", READ, "hf:org/rows", "hf:org/rows@v1:train"]
        for offline in "01":
            printed = subprocess.check_output(command, env=env | {"HF_HUB_OFFLINE": offline})
            assert printed.split() == [b"'1.50'", b"'007'"]
        server.shutdown()
    assert server.fetched == {"train.csv"}
