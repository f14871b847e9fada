"""The sites of one model. All ranks change them together, so they always have the same."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from paceline.common.log import logger
from paceline.hardware.devices import Device
from paceline.job.peers import Peers
from paceline.lending.calls import UnfitError
from paceline.lending.sites import LargeOutputError, NotFiniteError, Site, first_sites


class Search:
    def __init__(
        self, root: nn.Module, peers: Peers, device: Device, on_site: Callable[[Site], None]
    ) -> None:
        self._root, self._peers, self._device, self._on_site = root, peers, device, on_site
        self.sites: list[Site] = []
        self.reason = "the model has no part with parameters of its own to call"
        """Why the outermost module that failed did."""
        self.difference = 0.0
        self._has_failed = False
        self._begin(first_sites(root.module if isinstance(root, DistributedDataParallel) else root))

    @property
    def proven(self) -> list[Site]:
        return [site for site in self.sites if site.has_proof]

    @property
    def has_news(self) -> bool:
        return any(site.probe or site.fault or not site.has_proof for site in self.sites)

    def go_on(self, step: int, prover: int, enter: Callable[[], Any]) -> None:
        """Collective. Compare what awaits it. `enter` calls the root as the script has."""
        sites = [*self.sites]
        told = self._peers.gather([(bool(s.probe), s.fault, s.was_called) for s in sites])
        for site, reports in zip(sites, zip(*told, strict=True), strict=True):
            probes, faults, calls = zip(*reports, strict=True)
            fault = next(filter(None, faults), None if any(calls) else "is not called")
            if site.has_too_many_kinds(step) and any(probes):
                fault = "is called with ever new arguments or settings"
            if fault:
                self._give_up(site, UnfitError(fault))
            elif any(probes):
                source, had_proof, kinds = probes.index(True), site.has_proof, site.kinds
                try:
                    proof = site.compare(self._peers, source, prover, step, enter)
                    self.difference = max(self.difference, proof.difference)
                except NotFiniteError as error:
                    if site.has_too_many_kinds(0):
                        self._give_up(site, error)
                except UnfitError as error:
                    # A new kind of call may be a rare one, such as a last batch.
                    if not had_proof or kinds == site.kinds:
                        self._give_up(site, error)

    def _begin(self, modules: list[tuple[str, nn.Module]]) -> None:
        for name, module in modules:
            if all(site.module is not module for site in self.sites):
                self.sites.append(Site(name, module, self._root, self._device))
                self._on_site(self.sites[-1])

    def _give_up(self, site: Site, error: UnfitError) -> None:
        logger.debug("%s %s", site, error)
        if not self._has_failed:
            self._has_failed, self.reason = True, f"{site} {error}"
        self.sites.remove(site)
        self._begin(site.children(only_backbone=isinstance(error, LargeOutputError)))
