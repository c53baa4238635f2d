"""The two ends of a message connection with failure detection. An empty frame is a heartbeat."""

from __future__ import annotations

import pickle
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

from orchestrator.utils.fork_safety import close_in_forked_children

HEARTBEAT_INTERVAL_SECONDS = 0.25
_HEARTBEAT_FRAME = b""
_MAX_MESSAGE_BYTES = 8 << 30  # enough for the logits of a long row
_STARTUP_TIMEOUT_SECONDS = 30  # the minimum timeout for the first frame, which follows the peer's imports


class DisconnectReason(Enum):
    """The last value that a `MonitoredChannel` passes to its callback."""

    CLOSED = auto()
    TIMEOUT = auto()
    DECODE_ERROR = auto()


class MonitoredChannel:
    """The end that enforces the heartbeat timeout. Threads do all I/O, so an unresponsive peer blocks no caller.

    `on_message` runs on the reader thread. `codec` has `dumps` and `loads`: pickle for this process's own children,
    or a `MessageCodec` for the network. `sends_heartbeats` is for a peer that is a `MonitoredChannel` too. Child
    processes apply no timeout to the driver, which the user may suspend.
    """

    def __init__(
        self,
        peer_socket: socket.socket,
        on_message: Callable[[Any], None],
        timeout_seconds: float,
        codec: Any = pickle,
        sends_heartbeats: bool = False,
    ) -> None:
        peer_socket.setblocking(True)
        self.timeout_seconds = timeout_seconds
        self._socket = peer_socket
        self._on_message = on_message
        self._codec = codec
        self._connection = Connection(peer_socket.dup().detach())
        close_in_forked_children(self._socket, self._connection)
        self._send_queue: SimpleQueue[bytes | None] = SimpleQueue()
        self._heartbeat_interval = HEARTBEAT_INTERVAL_SECONDS if sends_heartbeats else None
        self._reader_thread = threading.Thread(target=self._read_frames, daemon=True)
        self._writer_thread = threading.Thread(target=self._write_frames, daemon=True)
        self._reader_thread.start()
        self._writer_thread.start()

    def send_message(self, message: Any) -> None:
        self._send_queue.put(self._codec.dumps(message))

    def close(self, linger_seconds: float = 0) -> None:
        """Wait up to `linger_seconds` for the peer to read the queued messages and close its end."""
        self._on_message = lambda message: None
        self._send_queue.put(None)
        # A finalizer may call this on one of the channel's own threads, which cannot join itself.
        current_thread = threading.current_thread()
        threads = [thread for thread in (self._reader_thread, self._writer_thread) if thread is not current_thread]
        threads[0].join(linger_seconds)
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        for thread in threads:
            thread.join()
        self._connection.close()
        self._socket.close()

    def _read_frames(self) -> None:
        try:
            self._set_receive_timeout(max(self.timeout_seconds, _STARTUP_TIMEOUT_SECONDS))
            while True:
                frame = self._connection.recv_bytes(_MAX_MESSAGE_BYTES)
                if frame != _HEARTBEAT_FRAME:
                    self._on_message(self._codec.loads(frame))
                self._set_receive_timeout(self.timeout_seconds)
        except (BlockingIOError, TimeoutError):
            self._on_message(DisconnectReason.TIMEOUT)
        except (EOFError, OSError):
            self._on_message(DisconnectReason.CLOSED)
        except ValueError:
            self._on_message(DisconnectReason.DECODE_ERROR)

    def _set_receive_timeout(self, timeout_seconds: float) -> None:
        """SO_RCVTIMEO also covers a partly received frame, and restarts when this process is suspended and resumed."""
        seconds, microseconds = divmod(int(timeout_seconds * 1e6) + 1, 10**6)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", seconds, microseconds))

    def _write_frames(self) -> None:
        with suppress(OSError):  # the reader thread reports the disconnection
            for frame in iter(self._get_next_frame, None):
                self._connection.send_bytes(frame)
            self._socket.shutdown(socket.SHUT_WR)

    def _get_next_frame(self) -> bytes | None:
        try:
            return self._send_queue.get(timeout=self._heartbeat_interval)
        except Empty:
            return _HEARTBEAT_FRAME


class WorkerConnection:
    """The end that a fork server or a worker holds."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._send_lock = threading.Lock()

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self._connection.close()

    def send_message(self, message: Any) -> None:
        with self._send_lock:
            self._connection.send(message)

    def receive_message(self) -> Any:
        return self._connection.recv()

    def send_heartbeat(self) -> None:
        with self._send_lock:
            self._connection.send_bytes(_HEARTBEAT_FRAME)

    @contextmanager
    def run_heartbeat_thread(self) -> Iterator[None]:
        """Send heartbeats during the block. The thread is joined on exit, so that the process can fork afterwards."""
        stop_event = threading.Event()

        def send_heartbeats() -> None:
            with suppress(OSError):
                while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
                    self.send_heartbeat()

        thread = threading.Thread(target=send_heartbeats, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()
