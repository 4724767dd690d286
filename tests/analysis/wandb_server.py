"""A stand-in for W&B's server on loopback: it keeps what the client sends, and serves it back."""

import base64
import gzip
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PAGE = 2  # a server may send fewer runs than were asked for
FIELDS = ("displayName", "config", "summaryMetrics", "jobType")
PROJECT = {"id": "p", "internalId": "p", "name": "project", "entity": {"id": "e", "name": "team"}}
WHEN = "2026-01-01T00:00:00"


class Store:
    def __init__(self):
        self.runs, self.histories, self.uploads, self.views = {}, {}, {}, []
        self.made, self.used = [], []  # pairs of a run's id and an artifact's name
        self.artifacts, self.served, self.received = {}, [], []
        self.url, self.command, self.sweep = "", [], []  # what an agent runs, and is yet to be told
        self.refused = set()  # operations

    def add(self, name, **fields):
        blank = {"id": name, "name": name, "state": "finished", "group": None, "jobType": None}
        blank |= {"displayName": name, "config": "{}", "summaryMetrics": "{}"}
        self.runs.setdefault(name, blank).update(fields)
        return self.runs[name]

    def summary(self, id):
        return json.loads(self.runs[id]["summaryMetrics"])

    def config(self, id):
        return {key: each["value"] for key, each in json.loads(self.runs[id]["config"]).items()}

    def table(self, id, key):
        return json.loads(self.uploads["/upload/" + self.summary(id)[key]["path"]])["data"]

    def answer(self, operation, given):
        if method := getattr(self, f"on_{operation}", None):
            return method(given.get("input", given))
        viewer = {"id": "v", "entity": "team", "username": "user", "teams": {"edges": []}}
        return {"viewer": viewer, "serverInfo": {"features": []}, "model": None, "project": None}

    def on_UpsertBucket(self, given):
        fields = {key: given[key] for key in FIELDS if given.get(key)}
        run = self.add(given.get("name") or given["id"], **fields)
        run["group"] = given.get("groupName") or run["group"]
        return {"upsertBucket": {"bucket": run | {"project": PROJECT}, "inserted": True}}

    def on_RunResumeStatus(self, given):
        if given["name"] not in self.runs:
            return {"model": {"bucket": None}}
        history = self.histories.get(given["name"], [])
        bucket = self.runs[given["name"]] | {"tags": [], "wandbConfig": '{"t": {}}'}
        bucket |= {"historyLineCount": len(history), "logLineCount": 0, "eventsLineCount": 0}
        bucket |= {"historyTail": json.dumps(history[-1:]), "eventsTail": "[]"}
        return {"model": {"bucket": bucket}}

    def on_CreateRunFiles(self, given):
        files = [{"name": n, "uploadUrl": f"{self.url}/upload/{n}"} for n in given["files"]]
        return {"createRunFiles": {"runID": given["run"], "uploadHeaders": [], "files": files}}

    def on_SweepWithRuns(self, given):
        sweep = {"config": json.dumps({"command": self.command}), "runs": {"edges": []}}
        return {"project": {"sweep": sweep}}

    def on_CreateAgent(self, given):
        return {"createAgent": {"agent": {"id": "agent"}}}

    def on_Heartbeat(self, given):
        commands = [self.sweep.pop(0)] if self.sweep else []
        return {"agentHeartbeat": {"agent": {"id": "agent"}, "commands": json.dumps(commands)}}

    def on_CreateArtifact(self, given):
        """As if it held the files already."""
        name = given["artifactCollectionName"]
        self.artifacts[name] = given
        if given.get("runName"):
            self.made.append((given["runName"], name))
        artifact = {"id": name, "state": "COMMITTED", "artifactSequence": {}}
        return {"createArtifact": {"artifact": artifact}}

    def on_UseArtifact(self, given):
        self.used.append((given["runName"], given["artifactID"]))
        return {"useArtifact": {"artifact": {"id": given["artifactID"]}}}

    def on_ArtifactByID(self, given):
        made = self.artifacts[given["id"]]
        sequence = {"__typename": "ArtifactSequence", "name": given["id"], "project": PROJECT}
        artifact = dict.fromkeys(["description", "historyStep", "commitHash", "updatedAt"])
        artifact |= {"__typename": "Artifact", "id": given["id"], "artifactSequence": sequence}
        artifact |= {"artifactType": {"name": made["artifactTypeName"]}, "digest": made["digest"]}
        artifact |= {"metadata": made["metadata"], "state": "COMMITTED", "createdAt": WHEN}
        artifact |= {"versionIndex": 0, "size": 0, "fileCount": 0, "tags": [], "aliases": []}
        return {"artifact": artifact | {"ttlDurationSeconds": -2, "ttlIsInherited": False}}

    def on_Runs(self, given):
        if given["project"] != "project":
            return {"project": None}
        filters, first = json.loads(given.get("filters") or "{}"), int(given.get("cursor") or 0)
        runs = [run for run in self.runs.values() if _passes(run, filters)]
        self.served += [run["name"] for run in runs[first:][:PAGE]]
        edges = [{"node": run, "cursor": str(n + 1)} for n, run in enumerate(runs)][first:][:PAGE]
        more = {"hasNextPage": first + PAGE < len(runs), "endCursor": str(first + PAGE)}
        return {"project": {"runCount": len(runs), "runs": {"edges": edges, "pageInfo": more}}}

    def on_RunFullHistory(self, given):
        return {"project": {"run": {"history": self.histories.get(given["name"], [])}}}

    def on_GetProjects(self, given):
        project = {"__typename": "Project", "id": "p", "name": "project", "entityName": "team"}
        project |= {"createdAt": WHEN, "isBenchmark": False, "user": None}
        page = {"__typename": "PageInfo", "endCursor": None, "hasNextPage": False}
        return {"models": {"pageInfo": page, "edges": [{"node": project}]}}

    def on_upsertView(self, given):
        assert not given.get("id"), "a view was overwritten"
        id = base64.b64encode(f"View:{len(self.views)}".encode()).decode()
        project = {"id": "p", "name": given["projectName"], "entityName": given["entityName"]}
        self.views.append(given | {"id": id, "project": project, "updatedAt": WHEN})
        return {"upsertView": {"view": self.views[-1], "inserted": True}}

    on_UpsertView2 = on_upsertView

    def on_View(self, given):
        edges = [{"node": view} for view in self.views if view["name"] == given["viewName"]]
        return {"project": {"allViews": {"edges": edges}}}

    def on_SpecificReport(self, given):
        return {"view": next(view for view in self.views if view["id"] == given["reportId"])}

    def stream(self, name, files):
        if summary := files.get("wandb-summary.json"):
            self.add(name, summaryMetrics=summary["content"][-1])
        if history := files.get("wandb-history.jsonl"):
            first, lines = history["offset"], history["content"]  # lines there are overwritten
            self.histories.setdefault(name, [])[first : first + len(lines)] = lines


def _passes(run, filters):
    """The part of MongoDB's query language that heldout uses."""
    fields = run | {"display_name": run["displayName"]}
    fields |= {f"summary_metrics.{k}": v for k, v in json.loads(run["summaryMetrics"]).items()}
    operators = {
        "$in": lambda value, among: value in among,
        "$nin": lambda value, among: value not in among,
        "$gt": lambda value, least: value is not None and value > least,
        "$exists": lambda value, wanted: (value is not None) == wanted,
    }
    for key, condition in filters.items():
        if key in ("$or", "$and"):
            holds = (any if key == "$or" else all)(_passes(run, part) for part in condition)
        else:
            holds = all(operators[op](fields.get(key), given) for op, given in condition.items())
        if not holds:
            return False
    return True


@contextmanager
def serving():
    store = Store()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.body())
            if self.path.endswith("/file_stream"):
                store.stream(self.path.split("/")[-2], request.get("files") or {})
                return self.reply({})
            operation = re.search(r"(?:query|mutation) (\w+)", request["query"])[1]
            if operation in store.refused:
                return self.reply({"errors": [{"message": "refused"}]})
            return self.reply({"data": store.answer(operation, request.get("variables") or {})})

        def do_PUT(self):
            store.uploads[self.path] = self.body()
            self.reply({})

        def body(self):
            raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            is_zipped = self.headers.get("Content-Encoding") == "gzip"
            store.received.append(gzip.decompress(raw) if is_zipped else raw)
            return gzip.decompress(raw) if is_zipped else raw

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
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield store
        server.shutdown()
