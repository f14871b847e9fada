"""The operator's process, as kopf's handlers.

They only index and enqueue. kopf drops an event handler's errors, and its timers and delete
handlers would add finalizers, on which a namespace hangs once the operator is uninstalled.
"""

import itertools
import logging
import os
import socket
from typing import Any

import kopf

from paceline_core.api import GROUP, PLURAL, VERSION
from paceline_core.kube import connect
from paceline_operator.cluster.job_cache import PAGE_SIZE
from paceline_operator.planning import quota
from paceline_operator.replica import Replica, ReplicaSettings

_WATCH_SECONDS, _RETRY_SECONDS = 60, 2


async def serve(settings: ReplicaSettings) -> None:
    logging.getLogger("kopf").setLevel(logging.WARNING)
    # Or kopf would look up the user's name, which OpenShift's assigned user may lack.
    os.environ.setdefault("POD_ID", socket.gethostname())
    async with connect("paceline-operator") as kube:
        replica = Replica(kube, settings)
        # kopf's peering is no lock, so each replica stands alone, and a Lease picks the leader.
        await kopf.operator(
            standalone=True,
            clusterwide=True,
            stop_flag=replica.ended,
            memo=kopf.Memo(replica=replica),
        )
        replica.raise_failure()


@kopf.on.login()
async def login(**arguments: Any) -> kopf.ConnectionInfo | None:
    return kopf.login_with_kubeconfig(**arguments) or kopf.login_with_service_account(**arguments)


@kopf.on.startup()
async def configure(settings: kopf.OperatorSettings, **_: Any) -> None:
    settings.posting.enabled = False  # it would post every log line as an Event
    settings.scanning.disabled = True  # it would need to watch all namespaces and CRDs
    # Without all three, a connection that dies silently is never noticed.
    settings.watching.server_timeout = _WATCH_SECONDS
    settings.watching.client_timeout = _WATCH_SECONDS + 15
    settings.networking.request_timeout = 30
    # By default it lists all jobs in one piece, and holds each for five seconds after its event.
    settings.watching.chunk_size = PAGE_SIZE
    settings.queueing.idle_timeout = 0.1
    # By default it gives up on an API server that stays slow.
    settings.networking.error_backoffs = itertools.repeat(_RETRY_SECONDS)


@kopf.on.startup()
async def start(memo: kopf.Memo, **indices: Any) -> None:
    memo.replica.start(indices["priority_classes"])


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    await memo.replica.stop()


@kopf.index("scheduling.k8s.io", "v1", "priorityclasses")
async def priority_classes(body: kopf.Body, **_: Any) -> quota.PriorityClass:
    return quota.read_class(dict(body))


@kopf.on.event(GROUP, VERSION, PLURAL)
async def job_changed(event: kopf.RawEvent, memo: kopf.Memo, **_: Any) -> None:
    memo.replica.hear(event["object"], deleted=event["type"] == "DELETED")
