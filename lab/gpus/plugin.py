"""A device plugin that offers one node's simulated GPUs to its kubelet as `nvidia.com/gpu`.

Usage: python -m lab.gpus.plugin DRIVER_FOLDER KUBELET_PLUGIN_FOLDER
"""

import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

from lab.gpus.driver import Driver

_SOCKET = "simulated-gpus.sock"
_POLL_SECONDS = 0.5
_messages, _services = grpc.protos_and_services("lab/gpus/plugin.proto")


class DevicePlugin:
    """Answers the kubelet's calls. A device's id is its UUID."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def GetDevicePluginOptions(self, request: Any, context: grpc.ServicerContext) -> Any:
        return _messages.Nothing()

    def ListAndWatch(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        sent = None
        while context.is_active():
            devices = [
                {"id": gpu.uuid, "health": "Unhealthy" if gpu.is_lost else "Healthy"}
                for gpu in self._driver.gpus
            ]
            if devices != sent:
                yield _messages.Inventory(devices=devices)
                sent = devices
            time.sleep(_POLL_SECONDS)

    def Allocate(self, request: Any, context: grpc.ServicerContext) -> Any:
        return _messages.Grants(
            containers=[
                {"environment": {"NVIDIA_VISIBLE_DEVICES": ",".join(container.device_ids)}}
                for container in request.containers
            ]
        )


def serve(driver: Driver, sockets: Path) -> None:
    # A socket's path has room for about 100 bytes, which a deep checkout would exceed.
    os.chdir(sockets)
    server = grpc.server(ThreadPoolExecutor(4))
    _services.add_DevicePluginServicer_to_server(DevicePlugin(driver), server)
    server.add_insecure_port(f"unix:{_SOCKET}")
    server.start()
    registrant = _messages.Registrant(
        api_version="v1beta1", socket=_SOCKET, resource="nvidia.com/gpu"
    )
    with grpc.insecure_channel("unix:kubelet.sock") as kubelet:
        _services.RegistrationStub(kubelet).Register(registrant, wait_for_ready=True, timeout=60)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(Driver(Path(sys.argv[1])), Path(sys.argv[2]))
