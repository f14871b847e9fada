"""Installs the programs that the lab runs: from conda-forge below `build/`, and Debian packages."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from lab.paths import BIN, OTHER_KUBERNETES, PROGRAMS, ROOT
from lab.shell import LabError, run, step, succeeds

KUBERNETES_VERSION = OTHER_KUBERNETES or "1.34.3"

# Each has a prefix of its own, since some cannot be solved together.
_CONDA = {
    "kubernetes-client": (KUBERNETES_VERSION, ["kubectl"]),
    "kubernetes-server": (
        KUBERNETES_VERSION,
        ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy"],
    ),
    "kubernetes-helm": ("4.2.0", ["helm"]),
    "kubernetes-kind": ("0.31.0", ["kind"]),
    "etcd": ("3.4.16", ["etcd"]),
    "coredns": ("1.8.4", ["coredns"]),
    "prometheus": ("2.34.0", ["prometheus"]),
    "nodejs": ("22", ["node", "npm"]),
}
CLIENTS = ["kubernetes-client", "kubernetes-helm"]
CONTROL_PLANE = [*CLIENTS, "kubernetes-server", "etcd", "prometheus"]
GRAFANA_SOURCES, GRAFANA = ROOT / "tests/monitoring/grafana", ROOT / "build/grafana"

# Each package, and a program or file that shows that it is there.
_DEBIAN = {
    "buildah": "buildah",
    "catatonit": "catatonit",
    "conntrack": "conntrack",
    "containerd": "containerd",
    "containernetworking-plugins": "/usr/lib/cni/bridge",
    "iproute2": "tc",
    "iptables": "iptables",
    "mmdebstrap": "mmdebstrap",
    "runc": "runc",
}


def missing_conda(packages: Iterable[str]) -> list[str]:
    return [
        package
        for package in packages
        if not all(
            (BIN / name).exists()
            and (BIN / name).resolve().is_relative_to(_prefix(package).resolve())
            for name in _CONDA[package][1]
        )
    ]


def missing_debian() -> list[str]:
    return [package for package, program in _DEBIAN.items() if not shutil.which(program)]


def install_conda(packages: Iterable[str]) -> None:
    if missing := missing_conda(packages):
        with step(f"installing from conda-forge: {', '.join(missing)}"):
            asyncio.run(_install_all(missing))


def install_debian() -> None:
    if missing := missing_debian():
        _apt_install(missing)


def has_compiler() -> bool:
    return succeeds("cc", "-E", "-x", "c", "-include", "stdio.h", os.devnull)


def install_compiler() -> None:
    """For the library of the simulated GPUs."""
    if has_compiler():
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise LabError("simulated GPUs need a C compiler; install gcc and the C library's headers")
    _apt_install(["gcc", "libc6-dev"])


def promtool() -> str | None:
    return shutil.which("promtool", path=f"{BIN}{os.pathsep}{os.environ['PATH']}")


def install_promtool() -> None:
    """conda-forge's Prometheus lacks it. Debian's is only unpacked, so that no service starts."""
    if promtool() or not shutil.which("apt-get"):
        return
    with step("unpacking promtool"), tempfile.TemporaryDirectory() as folder:
        if not succeeds("apt-cache", "show", "prometheus"):
            run("apt-get", "update")
        own_package = succeeds("apt-cache", "show", "promtool")
        run("env", "-C", folder, "apt-get", "download", "promtool" if own_package else "prometheus")
        run("dpkg-deb", "--extract", next(Path(folder).glob("*.deb")), folder)
        BIN.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(folder) / "usr/bin/promtool", BIN)


def has_grafana_packages() -> bool:
    installed = GRAFANA / "installed.json"
    wanted = (GRAFANA_SOURCES / "package-lock.json").read_bytes()
    return not missing_conda(["nodejs"]) and installed.exists() and installed.read_bytes() == wanted


def install_grafana_packages() -> None:
    if has_grafana_packages():
        return
    install_conda(["nodejs"])
    with step("installing Grafana's packages from npm"):
        shutil.copytree(GRAFANA_SOURCES, GRAFANA, dirs_exist_ok=True)
        flags = "--ignore-scripts", "--no-audit", "--no-fund", f"--prefix={GRAFANA}"
        run(BIN / "node", BIN / "npm", "ci", *flags)
        shutil.copy(GRAFANA / "package-lock.json", GRAFANA / "installed.json")


def browser() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)


def install_browser() -> None:
    """For the test of the reports."""
    if browser():
        return
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        raise LabError("install Chromium or Google Chrome")
    _apt_install(["chromium", "fonts-dejavu-core"])


def _apt_install(packages: list[str]) -> None:
    with step(f"installing with apt: {', '.join(packages)}"):
        run("apt-get", "update")
        install = ["apt-get", "install", "--yes", "--no-install-recommends", *packages]
        run(*install, env={"DEBIAN_FRONTEND": "noninteractive"})


def _prefix(package: str) -> Path:
    return PROGRAMS / f"{package}-{_CONDA[package][0]}"


async def _install_all(packages: list[str]) -> None:
    import rattler

    BIN.mkdir(parents=True, exist_ok=True)
    gateway = rattler.Gateway(cache_dir=PROGRAMS / "index")

    async def install(package: str) -> None:
        version, names = _CONDA[package]
        try:
            records = await rattler.solve(
                ["conda-forge"],
                [f"{package}={version}"],
                gateway=gateway,
                virtual_packages=rattler.VirtualPackage.detect(),
            )
            await rattler.install(
                records, _prefix(package), cache_dir=PROGRAMS / "cache", show_progress=False
            )
        except Exception as error:  # rattler's errors share no other base
            raise LabError(f"cannot install {package} {version}: {error}") from error
        for name in names:
            (BIN / name).unlink(missing_ok=True)
            (BIN / name).symlink_to(_prefix(package) / "bin" / name)

    await asyncio.gather(*map(install, packages))
