#!/usr/bin/env python3
"""Keeps a node's tenants in step with a source, one by one, through the admin API.

The source has the last word: a tenant that it lacks is removed. Pools and platform policies are
left alone, so give the node a rule set that has them first. To follow your own control plane,
replace `read_source`. It needs Python 3.10, and nothing else.
"""

import argparse
import json
import signal
import socket
import sys
import time
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote

Object = dict[str, Any]


def read_source(path: Path) -> dict[str, Object]:
    """Gives every tenant by name. It must raise rather than give a partial or outdated list."""
    try:
        return {
            name: {**tenant} for name, tenant in json.loads(path.read_bytes())["tenants"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} is not {{"tenants": {{NAME: {{...}}}}}}: {error}') from error


class Node:
    def __init__(self, admin_socket: str) -> None:
        self.admin_socket = admin_socket

    def request(self, method: str, path: str, body: Object | None = None) -> tuple[int, Object]:
        # Only a new connection reaches a process that has taken over.
        with socket.socket(socket.AF_UNIX) as stream:
            stream.settimeout(60)
            stream.connect(self.admin_socket)
            connection = HTTPConnection("namegate")
            connection.sock = stream
            text = None if body is None else json.dumps(body)
            connection.request(method, path, text, {"Change-Reason": "sync_tenants"})
            response = connection.getresponse()
            reply: Object = json.load(response)
        if response.status >= 500:
            raise ConnectionError(reply["error"])
        return response.status, reply

    def get(self, path: str) -> Object:
        status, reply = self.request("GET", path)
        if status != 200:
            raise ConnectionError(f"{path}: {reply['error']}")
        return reply

    def state(self) -> Object:
        status = self.get("/v1/status")
        return {key: status[key] for key in ("digest", "gated", "retrying")}

    def change(self, what: str, method: str, path: str, body: Object | None = None) -> bool:
        """Gives whether the change is saved and served."""
        status, reply = self.request(method, path, body)
        if reply.get("outcome") != "unchanged":
            log(f"{method} {what}: {reply.get('outcome') or reply['error']}")
        for error in reply.get("errors", []):
            log(f"  {error['cause']}; fix: {error['fix']}")
        return status == 200


class Synchronizer:
    def __init__(self, node: Node) -> None:
        self.node = node
        # The node respells a tenant, so each is remembered both as sent and as served.
        self.in_step: dict[str, tuple[Object, Object]] = {}

    def sync(self, wanted: dict[str, Object], gated: list[str]) -> bool:
        """Gives whether every tenant is now as `wanted` has it."""
        served = self.node.get("/v1/rules")["tenants"]
        is_done = True
        # Removals go first: they are the most urgent, and they free addresses.
        for name in served.keys() - wanted.keys():
            self.in_step.pop(name, None)
            is_done &= self.node.change(repr(name), "DELETE", tenant_path(name))

        failed = {}
        for name, tenant in wanted.items():
            if name not in gated and self.in_step.get(name) == (tenant, served.get(name)):
                continue
            # Even a tenant with a mistake is sent, since what it withdraws must take effect.
            if not self.node.change(repr(name), "PUT", tenant_path(name), tenant):
                self.in_step.pop(name, None)
                failed[name] = tenant
                continue
            if name in gated:
                # This lifts what a failed change left, and never an operator's gate.
                self.node.request("DELETE", tenant_path(name) + "/gate?failed_only=true")
            self.in_step[name] = (tenant, self.node.get(tenant_path(name)))

        # Tenants that exchange addresses can only change together.
        if len(failed) > 1 and self.node.change(
            "together", "PATCH", "/v1/rules", {"tenants": failed}
        ):
            return is_done
        return is_done and not failed


def tenant_path(name: str) -> str:
    return "/v1/tenants/" + quote(name, safe="")


def log(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help='a JSON file: {"tenants": {NAME: {...}}}')
    parser.add_argument("admin_socket")
    parser.add_argument("--interval", type=float, help="seconds between passes; default: one pass")
    arguments = parser.parse_args()
    if arguments.interval is not None:
        # As a container's first process, it gets only the signals that it handles.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    node = Node(arguments.admin_socket)
    synchronizer = Synchronizer(node)
    settled = None
    while True:
        is_done = False
        try:
            wanted = read_source(arguments.source)
            before = node.state()
            if (wanted, before) != settled:
                is_done = synchronizer.sync(wanted, before["gated"])
                # A pass that changed nothing would only repeat its failures.
                settled = (wanted, before) if node.state() == before else None
        except (HTTPException, OSError, ValueError) as error:
            log(f"not in step: {error}")
            settled = None
        if arguments.interval is None:
            return 0 if is_done else 1
        time.sleep(arguments.interval)


if __name__ == "__main__":
    sys.exit(main())
