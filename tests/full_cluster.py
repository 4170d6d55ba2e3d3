"""A cluster as it is deployed: PostgreSQL, an S3 store, and a proxy in front of Prefect."""

import os
import select
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from contextlib import suppress

import psycopg
from cluster import Cluster
from harness import free_port, wait_for, wait_for_server


def program(name):
    path = shutil.which(name)
    assert path, f"{name} is not on the PATH: see docs/development.md"
    return path


class Relay(socketserver.BaseRequestHandler):
    """Passes bytes on, and so websockets too."""

    def handle(self):
        with suppress(OSError):
            if self.server.refusing:
                return self.refuse(503)
            try:
                origin = socket.create_connection(("127.0.0.1", self.server.origin))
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
    def start_servers(self):
        self.start_gateway()
        self.start_postgres()
        self.store_ports = {
            f"-{service}.port{kind}": free_port()
            for service in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        self.settings |= {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.store_ports['-s3.port']}",
            "AWS_ACCESS_KEY_ID": "drill",
            "AWS_SECRET_ACCESS_KEY": os.urandom(16).hex(),
        }
        self.start_store()
        self.start_prefect()
        self.start_mlflow()

    def start_gateway(self):
        self.gateway = self.enter_context(Gateway(("127.0.0.1", 0), Relay))
        self.gateway.origin = self.prefect_port
        threading.Thread(target=self.gateway.serve_forever, daemon=True).start()
        self.callback(self.gateway.shutdown)
        self.settings["PREFECT_API_URL"] = f"http://127.0.0.1:{self.gateway.server_address[1]}/api"

    def start_postgres(self):
        data, port = self.enter_context(tempfile.TemporaryDirectory()), free_port()
        # PostgreSQL refuses to run as root.
        owner = {"cwd": data, "user": "nobody" if os.geteuid() == 0 else None}
        shutil.chown(data, owner["user"] or os.geteuid())
        create = [program("initdb"), "-D", data, "-U", "drill", "-A", "trust", "-E", "UTF8"]
        subprocess.run(create, check=True, stdout=subprocess.DEVNULL, **owner)
        log = self.enter_context((self.folder / "postgres.log").open("w"))
        serve = [program("postgres"), "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        server = self.enter_context(subprocess.Popen(serve, stderr=log, **owner))
        self.callback(server.terminate)
        address = f"drill@127.0.0.1:{port}"

        def connect():
            with suppress(psycopg.OperationalError):
                return psycopg.connect(f"postgresql://{address}/postgres", autocommit=True)

        with wait_for(connect, "PostgreSQL", seconds=60) as connection:
            connection.execute("CREATE DATABASE prefect")
            connection.execute("CREATE DATABASE mlflow")
        self.mlflow_database = f"postgresql+psycopg://{address}/mlflow"
        self.settings["PREFECT_SERVER_DATABASE_CONNECTION_URL"] = (
            f"postgresql+asyncpg://{address}/prefect"
        )

    def start_store(self):
        options = ["-dir=.", "-ip=127.0.0.1", "-volume.max=0", "-master.volumeSizeLimitMB=64"]
        options += ["-master.telemetry=false", "-s3", "-s3.port.iceberg=0"]
        options += [f"{name}={port}" for name, port in self.store_ports.items()]
        self.store = self.start("store", program("weed"), "server", *options)
        wait_for_server(f"{self.settings['AWS_ENDPOINT_URL']}/status", self.store)
