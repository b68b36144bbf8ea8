"""Logs the loss of replicas, since the engine itself has no log."""

import logging

from graft import _core

logger = logging.getLogger(__name__)


class ReplicaLog:
    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._has_replicas = engine.info.num_replicas > 1
        self._logged = {""}  # the failure of a replica that is up

    def update(self) -> None:
        if not self._has_replicas:
            return
        failures = self._engine.stats().replica_failures
        for failure in failures:
            if failure not in self._logged:
                self._logged.add(failure)
                logger.error(
                    "%s Replicas left: %d of %d.", failure, failures.count(""), len(failures)
                )
