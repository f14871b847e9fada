"""Creates jobs and the ConfigMaps that they own: all of them, or none."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from paceline_cli import interruption
from paceline_cli.cluster import Cluster
from paceline_cli.errors import CliError
from paceline_cli.submit import allowance, parts, references
from paceline_core.contract import gang, submission
from paceline_core.kube import ApiError, path
from paceline_core.pods import Json
from paceline_core.times import format_time

# The operator waits this long for the next sign of life. One request may take half of it.
_OPEN_SECONDS, _RENEW_SECONDS = 60, 10
_AUTHENTICATION = "authentication.k8s.io/v1"


async def create(cluster: Cluster, jobs: Sequence[Json], code: Sequence[Json] = ()) -> list[Json]:
    """`code` is the ConfigMaps of their project."""
    claims = await references.check(cluster, jobs[0])
    jobs = await _signed(cluster, jobs)
    jobs, code = list(map(allowance.weighed, jobs)), list(map(allowance.weighed, code))
    present = await allowance.config_maps(cluster)
    absent = [part for part in code if part["metadata"]["name"] not in present]
    await allowance.check(cluster, [*jobs, *absent], present)
    if len(jobs) == 1 and not code and not claims:
        return [await _create(cluster, jobs[0])]
    with interruption.deferred() as exit_if_interrupted:
        return await _Submission(cluster, exit_if_interrupted).make(jobs, code, present, claims)


class _Submission:
    """Follows the contract's protocol, so the operator tidies up if this process cannot."""

    def __init__(self, cluster: Cluster, exit_if_interrupted: Callable[[], None]) -> None:
        self._cluster, self._exit_if_interrupted = cluster, exit_if_interrupted
        self._id, self._renewed = secrets.token_hex(8), cluster.kube.clock.now()
        self._made: list[Json] = []

    async def make(
        self,
        jobs: Sequence[Json],
        code: Sequence[Json],
        present: Mapping[str, Json],
        claims: Sequence[str],
    ) -> list[Json]:
        """The jobs come first, so that no ConfigMap is ever without an owner."""
        try:
            for job in jobs:
                self._made.append(await _create(self._cluster, self._opened(job)))
                await self._go_on()
            await references.share(self._cluster, claims, self._made)
            async for _ in parts.store(self._cluster, code, self._made, present):
                await self._go_on()
            first = await self._patch(self._made[0], submission.RELEASE)
        except BaseException:
            await self._undo()
            raise
        try:
            return [first, *[await self._patch(job, submission.RELEASE) for job in self._made[1:]]]
        except ApiError as error:
            if error.status != 404:
                late = "all the jobs are created, and the operator will start them in a minute"
                raise CliError(f"{error}; but {late}") from None
            await self._undo()
            raise CliError(f"{error}: it was deleted meanwhile, so the others are too") from None

    def _opened(self, job: Json) -> Json:
        metadata = job["metadata"] | {
            "labels": job["metadata"].get("labels", {}) | {submission.ID: self._id},
            "annotations": job["metadata"].get("annotations", {}) | self._sign_of_life(),
        }
        policy = job["spec"].get("runPolicy", {}) | {"suspend": True}
        return job | {"metadata": metadata, "spec": job["spec"] | {"runPolicy": policy}}

    def _sign_of_life(self) -> dict[str, str]:
        return {submission.OPEN_UNTIL: format_time(self._cluster.kube.clock.now() + _OPEN_SECONDS)}

    async def _go_on(self) -> None:
        self._exit_if_interrupted()
        if (now := self._cluster.kube.clock.now()) > self._renewed + _RENEW_SECONDS:
            self._renewed = now
            await self._patch(self._made[0], {"metadata": {"annotations": self._sign_of_life()}})

    async def _patch(self, job: Json, patch: Json) -> Json:
        return await self._cluster.kube.patch(
            self._cluster.jobs_path(job["metadata"]["name"]), patch
        )

    async def _undo(self) -> None:
        """By their label, since a request whose answer was lost may have made one more."""
        kube, jobs = self._cluster.kube, self._cluster.jobs_path()
        with suppress(ApiError):
            for job in await kube.metadata(jobs, labelSelector=f"{submission.ID}={self._id}"):
                await kube.delete(f"{jobs}/{job['name']}", job["uid"])


async def _create(cluster: Cluster, job: Json) -> Json:
    try:
        # An older installation would otherwise drop a field that it lacks, and run the job.
        return await cluster.kube.create(cluster.jobs_path(), job, fieldValidation="Strict")
    except ApiError as error:
        if error.status == 409 and (name := job["metadata"].get("name")):
            raise CliError(
                f"the job {name} already exists in the namespace {cluster.namespace}. Choose "
                f"another --name, or remove it with `paceline delete {name}`"
            ) from None
        raise


async def _signed(cluster: Cluster, jobs: Sequence[Json]) -> Sequence[Json]:
    """With the name by which the cluster knows this user, for the record of usage."""
    try:
        review = await cluster.kube.create(path("selfsubjectreviews", group=_AUTHENTICATION), {})
    except ApiError:
        return jobs
    user = {gang.USER: review["status"]["userInfo"].get("username", "")}
    notes = (job["metadata"].get("annotations", {}) | user for job in jobs)
    return [
        job | {"metadata": job["metadata"] | {"annotations": own}}
        for job, own in zip(jobs, notes, strict=True)
    ]
