"""Keeps a sweep's last session open, so that the next job can reuse its workers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from orchestrator.config.schema import JobConfig
from orchestrator.job.planning.plan_reuse import may_share_workers
from orchestrator.job.session import Session

if TYPE_CHECKING:  # it imports torch
    from orchestrator.executor.cluster.coordinator import ClusterCoordinator


class SessionCache:
    def __init__(self, swept_keys: Iterable[str], cluster: ClusterCoordinator | None) -> None:
        self._overprovision = may_share_workers(swept_keys)
        self._cluster = cluster
        self._session: Session | None = None

    def get_session(self, config: JobConfig) -> Session:
        """Return the cached session if it can run `config`. Otherwise close it, and create another."""
        if self._session is None or not self._session.try_reuse(config):
            self.close()
            self._session = Session(config, self._cluster, self._overprovision)
        return self._session

    def close(self) -> None:
        if self._session:
            self._session.close()
        self._session = None
