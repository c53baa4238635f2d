"""Connects a launcher's processes: they exchange handshakes through a torch store, then open sockets to rank 0.

torch is imported inside functions, because the driver of a local job imports this module and must not wait for it.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

from orchestrator.errors import JobError
from orchestrator.executor.cluster.handshake import ConfigFingerprint, build_handshake, describe_first_mismatch
from orchestrator.executor.cluster.launcher_environment import LOOPBACK_ADDRESS, RankInfo
from orchestrator.utils.formatting import format_ranges

if TYPE_CHECKING:
    from torch.distributed import Store, TCPStore

_POLL_INTERVAL_SECONDS = 0.05
_WAIT_NOTICE_DELAY_SECONDS = 20
_AUTH_TOKEN_BYTES = 16
_AUTH_TIMEOUT_SECONDS = 5
_REPLY_GRACE_SECONDS = 5  # lets rank 0 time out first, since it can name the missing ranks


class ClusterMember(NamedTuple):
    hostname: str
    node_index: int
    agent_socket: socket.socket | None  # None for rank 0


def accept_members(rank_info: RankInfo, fingerprint: ConfigFingerprint, timeout_seconds: float) -> list[ClusterMember]:
    """On rank 0: wait for every other rank to connect. The result is indexed by rank."""
    agent_ranks = range(1, rank_info.world_size)
    with _open_store(rank_info, timeout_seconds) as store:

        def wait_for_keys(prefix: str) -> None:
            _wait_for_ranks(
                lambda: [rank for rank in agent_ranks if not store.check([f"{prefix}/{rank}"])], timeout_seconds
            )

        wait_for_keys("handshake")
        handshakes = [build_handshake(fingerprint)]
        handshakes += [json.loads(store.get(f"handshake/{rank}")) for rank in agent_ranks]
        mismatch = describe_first_mismatch(handshakes)
        if mismatch:
            store.set("reply", json.dumps({"error": mismatch}))
            wait_for_keys("acknowledged")  # this process may host the store
            raise JobError(mismatch)

        node_ids = list(dict.fromkeys(handshake["node_id"] for handshake in handshakes))
        is_single_node = len(node_ids) == 1
        rank_by_token = {secrets.token_bytes(_AUTH_TOKEN_BYTES): rank for rank in agent_ranks}
        with _create_server_socket(LOOPBACK_ADDRESS if is_single_node else "") as server_socket:
            reply = {
                "host": LOOPBACK_ADDRESS if is_single_node else rank_info.master_address or socket.gethostname(),
                "port": server_socket.getsockname()[1],
                "auth_tokens": [token.hex() for token in rank_by_token],
            }
            store.set("reply", json.dumps(reply))
            agent_sockets = _accept_agents(server_socket, rank_by_token, timeout_seconds)
    return [
        ClusterMember(handshake["hostname"], node_ids.index(handshake["node_id"]), agent_sockets.get(rank))
        for rank, handshake in enumerate(handshakes)
    ]


def connect_to_driver(rank_info: RankInfo, fingerprint: ConfigFingerprint, timeout_seconds: float) -> socket.socket:
    """On any other rank: return an authenticated connection to rank 0."""
    with _open_store(rank_info, timeout_seconds) as store:
        store.set(f"handshake/{rank_info.rank}", json.dumps(build_handshake(fingerprint)))
        _wait_for_ranks(lambda: [] if store.check(["reply"]) else [0], timeout_seconds + _REPLY_GRACE_SECONDS)
        reply = json.loads(store.get("reply"))
        store.set(f"acknowledged/{rank_info.rank}", "")
        if "error" in reply:
            raise JobError(reply["error"])
        driver_socket = socket.create_connection((reply["host"], reply["port"]), timeout_seconds)
        driver_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        driver_socket.sendall(bytes.fromhex(reply["auth_tokens"][rank_info.rank - 1]))
        return driver_socket


def start_tcp_store(host: str, port: int = 0) -> TCPStore:
    """Listen only on `host`. Without `master_listen_fd`, a TCPStore listens on every interface."""
    from torch.distributed import TCPStore

    server_socket = _create_server_socket(host, port)
    port = server_socket.getsockname()[1]
    return TCPStore(
        host or LOOPBACK_ADDRESS, port, is_master=True, wait_for_workers=False, master_listen_fd=server_socket.detach()
    )


def _create_server_socket(host: str, port: int = 0) -> socket.socket:
    """An empty `host` listens on every interface."""
    is_dual_stack = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=is_dual_stack)


@contextmanager
def _open_store(rank_info: RankInfo, timeout_seconds: float) -> Iterator[Store]:
    """Yield a key namespace for this rendezvous, and translate connection errors in the block to JobError."""
    import torch.distributed as dist

    host = rank_info.master_address
    port = rank_info.master_port
    try:
        if port is None:
            store = dist.distributed_c10d._get_default_store()
        elif rank_info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = start_tcp_store(LOOPBACK_ADDRESS if host in (LOOPBACK_ADDRESS, "localhost") else "", port)
        else:  # TCPStore's own retries cannot be interrupted, and print stack traces
            _wait_for_ranks(lambda: [] if _is_listening(host, port) else [0], timeout_seconds)
            store = dist.TCPStore(host, port, timeout=timedelta(seconds=timeout_seconds))
        prefix = f"orchestrator/{rank_info.launch_id}"
        rendezvous_index = store.add(f"{prefix}/rendezvous_count/{rank_info.rank}", 1)  # a store may serve many jobs
        yield dist.PrefixStore(f"{prefix}/{rendezvous_index}", store)
    except (OSError, dist.DistError) as error:
        endpoint = "their process group" if port is None else f"{host}:{port}"
        cause = str(error).partition("\n")[0]
        raise JobError(
            f"rank {rank_info.rank} could not connect to the other ranks through {endpoint} ({cause}); "
            "check that they are running, or set MASTER_ADDR and MASTER_PORT to a free port that all can reach"
        ) from error


def _is_listening(host: str, port: int) -> bool:
    with suppress(ConnectionError, TimeoutError), socket.create_connection((host, port), timeout=1):
        return True
    return False


def _wait_for_ranks(list_missing_ranks: Callable[[], list[int]], timeout_seconds: float) -> None:
    start_time = time.monotonic()
    has_printed_notice = False
    while missing_ranks := list_missing_ranks():
        elapsed_seconds = time.monotonic() - start_time
        if elapsed_seconds > _WAIT_NOTICE_DELAY_SECONDS and not has_printed_notice:
            print(f"Waiting for rank {format_ranges(missing_ranks)} to join", file=sys.stderr, flush=True)
            has_printed_notice = True
        if elapsed_seconds > timeout_seconds:
            raise JobError(
                f"rank {format_ranges(missing_ranks)} did not join within {timeout_seconds:g} s. Every rank must run "
                "the same command, or create the same Orchestrator; if one is only slow, raise timeout"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)


def _accept_agents(
    server_socket: socket.socket, rank_by_token: dict[bytes, int], timeout_seconds: float
) -> dict[int, socket.socket]:
    """Return each rank's socket. Connections that send no valid token are closed."""
    agent_sockets: dict[int, socket.socket] = {}
    server_socket.settimeout(timeout_seconds)
    while len(agent_sockets) < len(rank_by_token):
        agent_socket, _ = server_socket.accept()
        agent_socket.settimeout(_AUTH_TIMEOUT_SECONDS)
        token = b""
        with suppress(OSError):
            token = agent_socket.recv(_AUTH_TOKEN_BYTES, socket.MSG_WAITALL)
        if token in rank_by_token:
            agent_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            agent_sockets[rank_by_token[token]] = agent_socket
        else:
            agent_socket.close()
    return agent_sockets
