"""A Prefect server, an MLflow server and workers, each in its own folder, all on loopback."""

import os
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
from harness import background, free_port, kill_tree, program, run, wait_for, wait_for_server

STORE_OPTIONS = ["-dir=.", "-ip=127.0.0.1", "-volume.max=0", "-master.volumeSizeLimitMB=64"]
STORE_OPTIONS += ["-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]


class Cluster(ExitStack):
    address = "127.0.0.1"

    def __init__(self, folder):
        super().__init__()
        self.folder, self.workers = folder, []
        self.prefect_port, self.mlflow_port = free_port(), free_port()
        self.api = f"http://{self.address}:{self.prefect_port}/api"
        self.mlflow_uri, self.login = f"http://{self.address}:{self.mlflow_port}", None
        self.mlflow_database, self.settings = "sqlite:///mlflow.db", {}

    def environment(self, name):
        home = str(self.folder / name / "prefect")
        return {"PREFECT_API_URL": self.api, "PREFECT_HOME": home} | self.settings

    def start(self, name, *command, cwd=None, env=None):
        (self.folder / name).mkdir(exist_ok=True)
        environment = self.environment(name) | (env or {})
        log = self.folder / f"{name}.log"
        return self.enter_context(
            background(*command, log=log, cwd=cwd or self.folder / name, env=environment)
        )

    def start_prefect(self, *more, wait=True, ui="--no-ui"):
        options = ["--host", self.address, "--port", self.prefect_port, ui, *more]
        eager = {"PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "5"}
        self.prefect = self.start("prefect", "prefect", "server", "start", *options, env=eager)
        if wait:
            wait_for_server(f"{self.api}/health", self.prefect)

    def start_mlflow(self, *more):
        options = ["--host", self.address, "--port", self.mlflow_port, "--workers", 1, *more]
        options += ["--backend-store-uri", self.mlflow_database]
        idle = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.mlflow = self.start("mlflow", "mlflow", "server", *options, env=idle)
        wait_for_server(f"{self.mlflow_uri}/health", self.mlflow)

    def start_store(self):
        """Starts SeaweedFS as an S3 server, and gives its credentials to all later commands."""
        ports = {
            f"-{service}.port{kind}": free_port()
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.settings |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": os.urandom(16).hex(),
        }
        options = [*STORE_OPTIONS, *(f"{name}={port}" for name, port in ports.items())]
        store = self.start("store", program("weed"), "server", *options)
        wait_for_server(f"{self.settings['AWS_ENDPOINT_URL']}/status", store)

    def start_worker(self):
        self.workers.append(
            self.start(f"worker{len(self.workers)}", "infocensor", "worker", "--workers", 1)
        )

    def run(self, *command, cwd, status=0):
        return run(*command, cwd=cwd, env=self.environment("driver"), status=status)

    def post(self, path, **body):
        def answered():
            asked = {"json": body, "auth": self.login, "trust_env": False, "timeout": 60}
            answer = httpx.post(f"{self.api}/{path}", **asked)
            # The server says 503 while its SQLite is locked.
            return answer.status_code != 503 and answer

        return wait_for(answered, path, seconds=120).raise_for_status().json()

    @contextmanager
    def proxy(self, fault):
        """Passes each request on to Prefect. `fault` may name a status to send back instead."""
        origin = self.api.removesuffix("/api")

        class Proxy(BaseHTTPRequestHandler):
            def do_GET(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                asked = {"content": body, "headers": dict(self.headers), "timeout": 60}
                answer = httpx.request(self.command, origin + self.path, trust_env=False, **asked)
                self.send_response(fault(self.path, answer) or answer.status_code)
                self.send_header("Content-Type", "application/json")
                self.end_headers()
                self.wfile.write(answer.content)

            do_POST = do_GET

        with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}/api"
            server.shutdown()

    def flow_runs(self, flow="infocensor-job", state=None):
        wanted = {"state": {"type": {"any_": [state]}}} if state else {}
        return self.post("flow_runs/filter", flows={"name": {"any_": [flow]}}, flow_runs=wanted)

    def runs_of(self, key):
        return [flow_run for flow_run in self.flow_runs() if flow_run["parameters"]["key"] == key]

    def running_job(self, key):
        """Waits until the job runs. Returns its worker and its process."""

        def find():
            pids = {
                r["infrastructure_pid"] for r in self.runs_of(key) if r["state_type"] == "RUNNING"
            }
            for worker in (w for w in self.workers if w.poll() is None):
                for process in psutil.Process(worker.pid).children(recursive=True):
                    if str(process.pid) in pids:
                        return worker, process

        return wait_for(find, "a running job")

    def kill(self, process):
        kill_tree(process.pid)
        process.wait()
