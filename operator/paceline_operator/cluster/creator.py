"""Creates a gang's objects, and says why if it cannot."""

import asyncio
import logging
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from paceline_core.api.spec import TrainingJobSpec
from paceline_core.kube import ApiError, Kube, path
from paceline_core.pods import Json
from paceline_operator.builders import manifests
from paceline_operator.cluster import claims, volumes
from paceline_operator.cluster.job_cache import Tracked
from paceline_operator.model import history, obstacles, reasons
from paceline_operator.model.job import Job
from paceline_operator.model.roster import Newcomer
from paceline_operator.planning import quota
from paceline_operator.planning.records import Refusal

_log = logging.getLogger(__name__)
ECHO_SECONDS = 10
"""How long a pod that we created may take to show in the watch before we ask again."""
SPARE_SECONDS = 30
"""How often a full quota is asked for a spare."""
_REPLACEMENT_SECONDS = 2
_AT_ONCE = 32
_PLURALS = {"NetworkPolicy": "networkpolicies"}


async def create(kube: Kube, tracked: Tracked, indices: Sequence[int]) -> None:
    """Leaves the outcome in `tracked.refusal`."""
    job, now = tracked.job, kube.clock.now()
    spec, attempt = job.spec, job.status.attempt
    if spec is None or attempt is None or job.digest != attempt.spec_digest:
        return
    due = [
        index
        for index in indices
        if now >= tracked.created.get(job.pod_name(attempt.number, index), 0) + ECHO_SECONDS
    ]
    if not due:
        return
    if missing := await _still_missing(kube, job):
        _refuse(tracked, now, reasons.CANNOT_START, missing)
        return
    size = attempt.size or spec.workers
    try:
        pods, gpus = await _pods(kube, job, spec, attempt.number, due, size)
    except claims.UnusableError as why:
        _refuse(tracked, now, reasons.CLAIM_UNUSABLE, str(why))
        return
    # One pod first: if the template is refused, the rest would be too.
    batches = [manifests.companions(job, spec, gpus), pods[:1]]
    batches += [pods[start : start + _AT_ONCE] for start in range(1, len(pods), _AT_ONCE)]
    for batch in batches:
        errors = await asyncio.gather(*(_create_one(kube, tracked, body) for body in batch))
        if error := next(filter(None, errors), None):
            if error.status in (0, 409, 429):
                raise error
            lacking = sum(tracked.created.get(pod["metadata"]["name"], 0) < now for pod in pods)
            await _take_refusal(kube, tracked, spec, error, size - lacking)
            return
    tracked.refusal, tracked.refusals = None, 0


async def add_spare(kube: Kube, tracked: Tracked, index: int) -> None:
    """A refusal changes nothing: the gang goes on at its size."""
    job, now = tracked.job, kube.clock.now()
    if job.spec and (attempt := job.status.attempt) and now >= tracked.spare_at:
        with suppress(claims.UnusableError):
            (body,), _ = await _pods(kube, job, job.spec, attempt.number, [index], index + 1)
            if not await _create_one(kube, tracked, body):
                return
        tracked.spare_at = now + SPARE_SECONDS


async def add_newcomers(kube: Kube, tracked: Tracked, newcomers: Sequence[Newcomer]) -> float:
    """In order, until one is refused. Returns the seconds after which to look again."""
    job, now = tracked.job, kube.clock.now()
    if not job.spec or not (attempt := job.status.attempt) or now < tracked.spare_at:
        return max(1, tracked.spare_at - now)
    for each in newcomers:
        name = job.pod_name(attempt.number, each.worker, each.generation)
        if now < tracked.created.get(name, 0) + ECHO_SECONDS:
            continue
        size = max(attempt.size or job.spec.workers, each.worker + 1)
        error: Exception | None
        try:
            (body,), _ = await _pods(kube, job, job.spec, attempt.number, [each.worker], size, each)
            error = await _create_one(kube, tracked, body)
        except claims.UnusableError as why:
            error = why
        if error:
            # A quota has room for a replacement once the pod before it has stopped.
            pause = _REPLACEMENT_SECONDS if attempt.short_time else SPARE_SECONDS
            tracked.spare_at = now + pause
            level = logging.INFO if attempt.short_time else logging.DEBUG
            _log.log(level, "the pod %s/%s cannot be made yet: %s", job.namespace, name, error)
            return pause
    return ECHO_SECONDS


async def _pods(
    kube: Kube,
    job: Job,
    spec: TrainingJobSpec,
    attempt: int,
    indices: Sequence[int],
    size: int,
    newcomer: Newcomer | None = None,
) -> tuple[list[Json], int]:
    """Also how many GPUs each gets through resource claims."""
    found = await volumes.prepare(kube, job, spec, indices)
    gpus = await claims.claimed_gpus(kube, job.namespace, spec)
    build = partial(manifests.pod, job, spec, attempt, size=size, claimed_gpus=gpus, claims=found)
    return [build(index, newcomer=newcomer) for index in indices], gpus


async def _take_refusal(
    kube: Kube, tracked: Tracked, spec: TrainingJobSpec, error: ApiError, made: int
) -> None:
    # A webhook's refusal may come with any code, and may be lifted.
    final = error.status in (400, 422) and "admission webhook" not in str(error)
    least, allowance, shortfall = spec.min_workers or spec.workers, None, None
    if (full := quota.read_exceeded(str(error))) and made >= least:
        allowance = quota.Allowance(full, made)
    elif full and (short := quota.read_shortfall(str(error), least)):
        found = await kube.find(path("resourcequotas", tracked.job.namespace, full))
        shortfall = short if found and quota.is_shared(found) else None
    refusal = _refuse(tracked, kube.clock.now(), reasons.CREATE_REFUSED, str(error))
    tracked.refusal = replace(refusal, final=final, shortfall=shortfall, allowance=allowance)


async def _create_one(kube: Kube, tracked: Tracked, body: Json) -> ApiError | None:
    plural = _PLURALS.get(body["kind"], body["kind"].lower() + "s")
    group = body["apiVersion"] if "/" in body["apiVersion"] else ""
    try:
        # Strict, or a misspelt field of the template would be dropped without a word.
        await kube.create(
            path(plural, tracked.job.namespace, group=group), body, fieldValidation="Strict"
        )
    except ApiError as error:
        if error.status != 409 or "already exists" not in str(error):
            return error
    if body["kind"] == "Pod":
        tracked.created[body["metadata"]["name"]] = kube.clock.now()
    return None


async def _still_missing(kube: Kube, job: Job) -> str | None:
    """If the last gang could not start for lack of an object, the next would hold nodes in vain."""
    loop = history.streak(job.status)
    if not loop or loop[-1].reason != reasons.CANNOT_START:
        return None
    if not (missing := obstacles.missing_object(loop[-1].message)):
        return None
    kind, name = missing
    body = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}
    try:
        # Only a name that is free passes. This needs no right to read Secrets.
        await kube.create(path(kind.lower() + "s", job.namespace), body, dryRun="All")
    except ApiError as error:
        if error.status in (0, 429):
            raise
        return None
    return f"the {kind} {name} does not exist, and the pods cannot start without it"


def _refuse(tracked: Tracked, now: float, reason: str, message: str) -> Refusal:
    tracked.refusals += 1
    tracked.created.clear()
    # Two jobs that retry in step would each take half of a quota that holds one, for ever.
    retry_at = now + min(60, 2 ** min(tracked.refusals, 10)) * random.uniform(0.5, 1)
    tracked.refusal = Refusal(message, False, retry_at, reason)
    return tracked.refusal
