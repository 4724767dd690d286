"""A stand-in for W&B's server on loopback: it keeps what the client sends, and serves it back."""

import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = 2  # a server may send fewer runs than were asked for
FIELDS = ("displayName", "config", "summaryMetrics", "jobType")


class Store:
    def __init__(self):
        self.runs, self.histories, self.uploads, self.cursors = {}, {}, {}, []
        self.url, self.command, self.sweep = "", [], []  # what an agent runs, and is yet to be told

    def add(self, name, **fields):
        blank = {"id": name, "name": name, "state": "finished", "group": None, "jobType": None}
        blank |= {"displayName": name, "config": "{}", "summaryMetrics": "{}"}
        self.runs.setdefault(name, blank).update(fields)
        return self.runs[name]

    def answer(self, operation, given):
        if operation == "UpsertBucket":
            name = given.get("name") or given["id"]
            fields = {key: given[key] for key in FIELDS if given.get(key)}
            run = self.add(name, **fields)
            run["group"] = given.get("groupName") or run["group"]
            project = {"id": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
            return {"upsertBucket": {"bucket": run | {"project": project}, "inserted": True}}
        if operation == "RunResumeStatus":
            return {"model": {"bucket": self.resumed(given["name"])}}
        if operation == "SweepWithRuns":
            sweep = {"config": json.dumps({"command": self.command}), "runs": {"edges": []}}
            return {"project": {"sweep": sweep}}
        if operation == "CreateAgent":
            return {"createAgent": {"agent": {"id": "agent"}}}
        if operation == "Heartbeat":
            commands = [self.sweep.pop(0)] if self.sweep else []
            return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}
        if operation == "CreateRunFiles":
            files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in given["files"]]
            return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}
        if operation == "CreateArtifact":  # as if it held these files already
            artifact = {"id": "a", "state": "COMMITTED", "artifactSequence": {}}
            return {"createArtifact": {"artifact": artifact}}
        if operation == "Runs":
            return {"project": self.page(given) if given["project"] == "project" else None}
        if operation == "RunFullHistory":
            return {"project": {"run": {"history": self.histories.get(given["name"], [])}}}
        viewer = {"id": "v", "entity": "team", "username": "user", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "model": None, "project": None}

    def resumed(self, name):
        if name not in self.runs:
            return None
        history = self.histories.get(name, [])
        counts = {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
        tails = {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]"}
        return self.runs[name] | counts | tails | {"tags": [], "wandbConfig": '{"t": {}}'}

    def page(self, given):
        self.cursors.append(given.get("cursor"))
        start, runs = int(given.get("cursor") or 0), list(self.runs.values())
        edges = [{"node": run, "cursor": str(n + 1)} for n, run in enumerate(runs)][start:][:PAGE]
        more = {"hasNextPage": start + PAGE < len(runs), "endCursor": str(start + PAGE)}
        return {"runCount": len(runs), "runs": {"edges": edges, "pageInfo": more}}

    def stream(self, name, files):
        if summary := files.get("wandb-summary.json"):
            self.add(name, summaryMetrics=summary["content"][-1])
        if history := files.get("wandb-history.jsonl"):
            start, lines = history["offset"], history["content"]  # lines there are overwritten
            self.histories.setdefault(name, [])[start : start + len(lines)] = lines


@contextmanager
def serving():
    store = Store()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request, reply = json.loads(self.body()), {}
            if self.path.endswith("/file_stream"):
                store.stream(self.path.split("/")[-2], request.get("files") or {})
            else:
                operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
                reply = {"data": store.answer(operation, request.get("variables") or {})}
            self.reply(reply)

        def do_PUT(self):
            store.uploads[self.path] = self.body()
            self.reply({})

        def body(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            return gzip.decompress(raw) if self.headers.get("Content-Encoding") == "gzip" else raw

        def reply(self, content):
            text = json.dumps(content).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        store.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield store
        server.shutdown()
