"""Copies the growth of the scheduler's counters of usage from Prometheus into their record."""

import asyncio
import logging

from paceline_core.api import usage_record
from paceline_core.api.usage_record import UsageRecord
from paceline_core.kube import ApiError, Kube, path
from paceline_core.prometheus import Prometheus, PrometheusError

_log = logging.getLogger(__name__)
_POLLS_A_WRITE = 4


class UsageKeeper:
    def __init__(self, kube: Kube, namespace: str, prometheus: Prometheus) -> None:
        self._kube, self._namespace, self._prometheus = kube, namespace, prometheus
        self._record: UsageRecord | None = None

    async def run(self, poll_seconds: float) -> None:
        well = True
        while True:
            try:
                await self.update()
                well = True
            except (
                Exception
            ) as error:  # the counters wait, and accounting must not end the operator
                if well:
                    odd = not isinstance(error, ApiError | PrometheusError | ValueError)
                    _log.warning("usage is not recorded for now: %s", error, exc_info=odd)
                well = False
            await asyncio.sleep(poll_seconds * (_POLLS_A_WRITE if well else 1))

    async def update(self) -> None:
        """A damaged record is left for someone to mend, and an idle cluster costs no write."""
        readings = await usage_record.read_counters(self._prometheus.query)
        own = path("configmaps", self._namespace, usage_record.CONFIG_MAP)
        old = self._record or usage_record.read(await self._kube.find(own))
        now = round(self._kube.clock.now())
        new = old.advance(readings, now) if old else UsageRecord.begin(readings, now)
        if old is None or new.counters != old.counters:
            new = await asyncio.to_thread(new.compact)
            data = {usage_record.KEY: new.model_dump_json()}
            await self._kube.store(self._namespace, usage_record.CONFIG_MAP, data)
        self._record = new
