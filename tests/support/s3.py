"""A real S3 server, SeaweedFS, on loopback; and a relay that makes it die in mid-reply."""

import json
import random
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from support.challenges import tool, wait_for
from support.hidden import MARKER

KEY, SECRET, BUCKET = f"{MARKER}key", f"{MARKER}/secret+0123456789", "hidden"


@dataclass
class S3:
    port: int

    @property
    def env(self):
        """The endpoint is as R2 documents it, with no bucket on its end."""
        return {
            "R2_ACCESS_KEY_ID": KEY,
            "R2_SECRET_ACCESS_KEY": SECRET,
            "R2_BUCKET_ENDPOINT": f"http://127.0.0.1:{self.port}",
        }

    @property
    def client(self):
        config = Config(
            retries={"total_max_attempts": 1}, request_checksum_calculation="when_required"
        )
        address = f"http://127.0.0.1:{self.port}"
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        return boto3.client("s3", endpoint_url=address, region_name="auto", config=config, **keys)

    def put(self, key, content):
        self.client.put_object(Bucket=BUCKET, Key=key, Body=content)


def _free_ports(count):
    """Below the range that the kernel hands out, so that nothing takes one meanwhile."""
    ports = []
    with ExitStack() as stack:
        for port in random.SystemRandom().sample(range(10_000, 20_000), 200):
            with suppress(OSError):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
                ports.append(port)
    return ports[:count]


@contextmanager
def running_s3(folder):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [
        f"-{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = _free_ports(len(flags))
    command = [
        tool("weed"),
        "server",
        f"-dir={folder}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
    ]
    command += [f"-s3.config={folder}/s3.json", "-master.telemetry=false", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=16", "-volume.max=40", "-volume.minFreeSpace=0"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    server = S3(ports[0])

    def ready():
        with suppress(BotoCoreError, ClientError):
            server.client.create_bucket(Bucket=BUCKET)
        with suppress(BotoCoreError, ClientError):
            server.put("ready", b"x")
            return True

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as weed,
    ):
        try:
            wait_for(ready, seconds=120)
            yield server
        finally:
            weed.kill()


@contextmanager
def dying(server, after_bytes, comes_back):
    """The server as seen through a relay that drops dead partway through its first reply."""
    listener = socket.create_server(("127.0.0.1", 0))

    def relay():
        with suppress(OSError):
            for limit in [after_bytes, float("inf")][: 1 + comes_back]:
                client, _ = listener.accept()
                with (
                    client,
                    socket.create_connection(("127.0.0.1", server.port), timeout=60) as upstream,
                ):
                    upstream.sendall(client.recv(65536))
                    while limit > 0 and (data := upstream.recv(1024)):
                        client.sendall(data)
                        limit -= len(data)
        listener.close()

    threading.Thread(target=relay, daemon=True).start()
    with listener:
        yield S3(listener.getsockname()[1])
