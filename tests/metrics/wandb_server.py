"""As much of a W&B server, on loopback, as the real client needs to log one run and resume it."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.lines, self.summary, self.config = [], "{}", None
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    @property
    def history(self):
        return list(map(json.loads, self.lines))

    def stream(self, files):
        if chunk := files.get("wandb-history.jsonl"):
            self.lines[chunk["offset"] :] = chunk["content"]
        if chunk := files.get("wandb-summary.json"):
            self.summary = chunk["content"][-1]
        return {"exitcode": None, "limits": {}}

    def query(self, query, variables):
        project = {"id": "1", "name": "project", "entity": {"id": "1", "name": "user"}}
        run = {"id": "1", "name": variables.get("name"), "displayName": "run", "project": project}
        run["historyLineCount"] = len(self.lines)
        if "upsertBucket" in query:
            self.config = variables.get("config") or self.config
            return {"upsertBucket": {"bucket": run | {"config": self.config}}}
        if "RunResumeStatus" in query:
            run |= {"summaryMetrics": self.summary, "historyTail": json.dumps(self.lines[-1:])}
            run |= {"config": self.config, "wandbConfig": '{"t": {}}', "eventsTail": "[]"}
            run |= {"logLineCount": 0, "eventsLineCount": 0}
            return {"model": project | {"bucket": self.config and run}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.address}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "1", "entity": "user", "username": "user", "teams": {"edges": []}}}
        return {}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        answer = {}
        if self.path.endswith("/file_stream"):
            answer = self.server.stream(json.loads(body).get("files", {}))
        elif self.path.endswith("/graphql"):
            request = json.loads(body)
            answer = {"data": self.server.query(request["query"], request.get("variables") or {})}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
