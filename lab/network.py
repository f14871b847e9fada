"""Hosts in network namespaces, joined by a bridge in a namespace of its own.

There is no route out, and nothing on the machine's own network changes.
"""

from dataclasses import dataclass
from pathlib import Path

from lab.shell import Argv, run

HUB_ADDRESS = "10.201.0.1"
_NAMESPACES = Path("/run/netns")


@dataclass(frozen=True)
class Host:
    """A namespace whose link, if it has one, is `eth0`."""

    namespace: str
    number: int

    @property
    def address(self) -> str:
        return f"10.201.0.{self.number}"

    def command(self, argv: Argv) -> list[str]:
        # Unlike `ip netns exec`, nsenter leaves /sys and so the cgroups in sight.
        return ["nsenter", f"--net={_NAMESPACES / self.namespace}", *map(str, argv)]

    def run(self, *argv: str | Path) -> str:
        return run(*self.command(argv))

    def sysctl(self, name: str, value: int) -> None:
        """Set one of this namespace's own `net.*` settings, if the kernel has it."""
        path = "/proc/sys/net/" + name.replace(".", "/")
        self.run("sh", "-c", '[ ! -e "$1" ] || echo "$2" > "$1"', "-", path, str(value))


def token_bucket(bits_per_second: float) -> list[str]:
    """The queueing discipline that every shaped link uses."""
    return ["tbf", "rate", f"{bits_per_second:.0f}bit", "burst", "256kb", "latency", "50ms"]


class Network:
    """Owns the namespaces called `NAME.*`. Any process can make one of these to reach them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.hub = Host(f"{name}.hub", 1)

    def host(self, index: int) -> Host:
        return Host(f"{self._name}.{index}", 10 + index)

    def create(self, hosts: int) -> list[Host]:
        self.destroy()
        self._add(self.hub)
        self.hub.sysctl("bridge.bridge-nf-call-iptables", 0)
        _ip(
            self.hub,
            "link add br0 type bridge",
            f"address add {HUB_ADDRESS}/24 dev br0",
            "link set br0 up",
        )
        made = [self.host(index) for index in range(hosts)]
        for host in made:
            self._add(host)
            _ip(
                self.hub,
                f"link add {_port(host)} type veth peer name eth0 netns {host.namespace}",
                f"link set {_port(host)} master br0 up",
            )
            _ip(host, f"address add {host.address}/24 dev eth0", "link set eth0 up")
        return made

    def shape(self, host: Host, bits_per_second: float | None) -> None:
        """Limit a host's link in both directions. None lifts the limit."""
        discipline = token_bucket(bits_per_second) if bits_per_second else ["pfifo"]
        for side, device in ((host, "eth0"), (self.hub, _port(host))):
            side.run("tc", "qdisc", "replace", "dev", device, "root", *discipline)

    def plug(self, host: Host, plugged: bool) -> None:
        """The link stays up, so that the host keeps its routes and its peers hear nothing."""
        _ip(self.hub, f"link set {_port(host)} {'master br0' if plugged else 'nomaster'}")

    def exists(self) -> bool:
        return (_NAMESPACES / self.hub.namespace).exists()

    def destroy(self) -> None:
        for namespace in _NAMESPACES.glob(f"{self._name}.*"):
            run("ip", "netns", "delete", namespace.name)

    def _add(self, host: Host) -> None:
        run("ip", "netns", "add", host.namespace)
        _ip(host, "link set lo up")


def _port(host: Host) -> str:
    return f"port{host.number}"


def _ip(host: Host, *commands: str) -> None:
    run(*host.command(["ip", "-batch", "-"]), stdin="\n".join(commands) + "\n")
