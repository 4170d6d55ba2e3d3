"""A cluster as it is deployed: five hosts with no shared folder, and a password on every server.

Each host is a network namespace. They meet on a bridge that leads nowhere else.
"""

import ctypes
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg
from cluster import STORE_OPTIONS, Cluster
from harness import BIN, free_port, program, wait_for, wait_for_server

# The test itself runs among the servers.
HOSTS = ["servers", "store", "driver", "first", "second"]
ADDRESSES = {host: f"10.213.0.{number}" for number, host in enumerate(HOSTS, 1)}
# It hides every folder under $1 but $2, in which it then runs the rest.
APART = """cd "$2" && mount -t tmpfs none "$1" && mkdir -p "$2" &&
    mount --no-canonicalize --bind . "$2" && cd "$3" && shift 3 && exec "$@" """


def ip(*arguments):
    done = subprocess.run([program("ip"), *arguments], capture_output=True, text=True)
    assert not done.returncode, f"The drill needs root, to make network namespaces: {done.stderr}"


@contextmanager
def inside(namespace):
    setns = ctypes.CDLL(None).setns
    with (
        Path("/proc/thread-self/ns/net").open() as ours,
        Path("/run/netns", namespace).open() as new,
    ):
        assert setns(new.fileno(), 0) == 0
        try:
            yield
        finally:
            setns(ours.fileno(), 0)


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes on, and so websockets too."""

    def handle(self):
        with suppress(OSError):
            if self.server.refusing:
                return self.refuse(503)
            try:
                origin = socket.create_connection(self.server.origin)
            except ConnectionRefusedError:
                return self.refuse(502)
            with origin:
                other = {origin: self.request, self.request: origin}
                while not self.server.refusing:
                    for side in select.select(list(other), [], [], 1)[0]:
                        if not (data := side.recv(1 << 16)):
                            return None
                        other[side].sendall(data)

    def refuse(self, status):
        self.server.refused += 1
        self.request.recv(1 << 20)
        self.request.sendall(
            b"HTTP/1.1 %d No\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status
        )


class Gateway(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512
    refusing, refused = False, 0


class FullCluster(Cluster):
    address = ADDRESSES["servers"]

    def namespace(self, host):
        return f"drill-{os.getpid()}-{host}"

    def start_network(self):
        hub = self.namespace("servers")
        for host, address in ADDRESSES.items():
            ip("netns", "add", name := self.namespace(host))
            self.callback(ip, "netns", "delete", name)
            if host == "servers":
                ip("-n", hub, "link", "add", "eth0", "type", "bridge")
            else:
                ip(
                    "-n",
                    hub,
                    "link",
                    "add",
                    f"to-{host}",
                    "type",
                    "veth",
                    "peer",
                    "eth0",
                    "netns",
                    name,
                )
                ip("-n", hub, "link", "set", f"to-{host}", "master", "eth0", "up")
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                ip("-n", name, "link", "set", device, "up")
        self.enter_context(inside(hub))

    def connect(self, host, connected):
        """Off the bridge, its packets vanish, and neither side is told."""
        ip("link", "set", f"to-{host}", *(["master", "eth0"] if connected else ["nomaster"]))

    def throttle_store(self, rate):
        for where, device in (([], "to-store"), (["-n", self.namespace("store")], "eth0")):
            limit = ["tbf", "rate", rate, "burst", "4kb", "latency", "2s"] if rate else []
            change = ["qdisc", "add" if rate else "delete", "dev", device, "root", *limit]
            subprocess.run([program("tc"), *where, *change], check=True)

    def on(self, host, *command, cwd=""):
        (own := self.folder / "hosts" / host).mkdir(parents=True, exist_ok=True)
        enter = [program("ip"), "netns", "exec", self.namespace(host), "sh", "-c", APART, "-"]
        private = [f"{name}={own}" for name in ("HOME", "TMPDIR", "PREFECT_HOME")]
        return *enter, self.folder, own, own / cwd, "env", *private, *command

    def start_worker(self, host):
        command = self.on(host, BIN / "infocensor", "worker", "--workers", 1)
        self.workers[host] = self.start(host, *command)

    def start_servers(self):
        self.start_network()
        self.workers, password = {}, os.urandom(16).hex()
        self.store_ports = {
            f"-{service}.port{kind}": free_port()
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.login = "admin", password
        secrets = ["PGPASSWORD", "AWS_SECRET_ACCESS_KEY", "MLFLOW_FLASK_SERVER_SECRET_KEY"]
        secrets += ["MLFLOW_AUTH_ADMIN_PASSWORD", "MLFLOW_TRACKING_PASSWORD"]
        self.settings |= dict.fromkeys(secrets, password) | {
            "AWS_ENDPOINT_URL": f"http://{ADDRESSES['store']}:{self.store_ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": "drill",
            "MLFLOW_TRACKING_USERNAME": "admin",
            "MLFLOW_SERVER_ALLOWED_HOSTS": f"{self.address}:{self.mlflow_port}",
            "PREFECT_API_AUTH_STRING": f"admin:{password}",
            "PREFECT_SERVER_API_AUTH_STRING": f"admin:{password}",
        }
        self.start_gateway()
        self.create_databases()
        self.start_store()
        self.start_prefect()
        self.start_mlflow()

    def start_mlflow(self):
        super().start_mlflow("--app-name", "basic-auth")

    def start_gateway(self):
        self.gateway = self.enter_context(Gateway((self.address, 0), Relay))
        self.gateway.origin = self.address, self.prefect_port
        threading.Thread(target=self.gateway.serve_forever, daemon=True).start()
        self.callback(self.gateway.shutdown)
        self.settings["PREFECT_API_URL"] = (
            f"http://{self.address}:{self.gateway.server_address[1]}/api"
        )

    def create_databases(self):
        data = self.enter_context(tempfile.TemporaryDirectory())
        # PostgreSQL refuses to run as root.
        self.as_owner, self.postgres_port = {"cwd": data, "user": "nobody"}, free_port()
        shutil.chown(data, "nobody")
        Path(data, "password").write_text(self.settings["PGPASSWORD"])
        create = [program("initdb"), "-D", "pg", "-U", "drill", "-E", "UTF8", "--pwfile=password"]
        subprocess.run(
            [*create, "-A", "scram-sha-256"], check=True, capture_output=True, **self.as_owner
        )
        with self.start_postgres() as connection:
            connection.execute("CREATE DATABASE prefect")
            connection.execute("CREATE DATABASE mlflow")
        address = f"drill@127.0.0.1:{self.postgres_port}"
        self.mlflow_database = f"postgresql+psycopg://{address}/mlflow"
        self.settings["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = (
            f"postgresql+asyncpg://{address}/prefect"
        )

    def start_postgres(self):
        log, port = self.enter_context((self.folder / "postgres.log").open("a")), self.postgres_port
        serve = [program("postgres"), "-D", "pg", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        self.postgres = self.enter_context(subprocess.Popen(serve, stderr=log, **self.as_owner))
        self.callback(self.postgres.send_signal, signal.SIGQUIT)

        def connect():
            with suppress(psycopg.OperationalError):
                address = f"postgresql://drill@127.0.0.1:{port}/postgres"
                return psycopg.connect(
                    address, password=self.settings["PGPASSWORD"], autocommit=True
                )

        return wait_for(connect, "PostgreSQL", seconds=120)

    def start_store(self):
        options = [*STORE_OPTIONS, f"-s3.ip.bind={ADDRESSES['store']}"]
        options += [f"{name}={port}" for name, port in self.store_ports.items()]
        self.store = self.start("store", *self.on("store", program("weed"), "server", *options))
        wait_for_server(f"{self.settings['AWS_ENDPOINT_URL']}/status", self.store)
