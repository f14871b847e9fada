"""A simulated driver is a folder, which containers see at /usr/local/nvidia as they do on GKE.

lib64/libnvidia-ml.so.1   nvml.c, compiled
version                   there while the driver is loaded
gpus/INDEX/FIELD          one value a file, as in sysfs
"""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from lab.gpus.models import Model
from lab.shell import run

VERSION = "580.0-simulated"
THERMAL_SLOWDOWN = 0x40
"""A bit of NVML's clock event reasons."""


@dataclass(frozen=True)
class Gpu:
    """One simulated device. Each fault lasts as long as its context."""

    folder: Path

    @property
    def uuid(self) -> str:
        return self._read("uuid")

    @property
    def is_lost(self) -> bool:
        return self._read("lost") == "1"

    def overheated(self) -> AbstractContextManager[None]:
        """It runs at a fifth of its clock."""
        slowed = int(self._read("max_clock_mhz")) // 5
        return self._changed(clock_mhz=slowed, clock_event_reasons=THERMAL_SLOWDOWN)

    def with_memory_errors(self, count: int) -> AbstractContextManager[None]:
        return self._changed(uncorrected_errors=count)

    def off_the_bus(self) -> AbstractContextManager[None]:
        return self._changed(lost=1)

    def write(self, **fields: object) -> None:
        for field, value in fields.items():
            # Renamed into place, so that no reader finds the file empty.
            draft = self.folder / f".{field}"
            draft.write_text(f"{value}\n")
            draft.replace(self.folder / field)

    def _read(self, field: str) -> str:
        return (self.folder / field).read_text().strip()

    @contextmanager
    def _changed(self, **fields: object) -> Iterator[None]:
        before = {field: self._read(field) for field in fields}
        self.write(**fields)
        try:
            yield
        finally:
            self.write(**before)


@dataclass(frozen=True)
class Driver:
    """The simulated driver of one node."""

    folder: Path

    @property
    def library(self) -> Path:
        return self.folder / "lib64" / "libnvidia-ml.so.1"

    @property
    def is_loaded(self) -> bool:
        return (self.folder / "version").exists()

    @property
    def gpus(self) -> list[Gpu]:
        """In the order of their indices. There are none unless the driver is loaded."""
        folders = self.folder.glob("gpus/*") if self.is_loaded else ()
        return [Gpu(folder) for folder in sorted(folders, key=lambda folder: int(folder.name))]

    def install(self, node: str, models: Sequence[Model]) -> None:
        """Put the library and idle, healthy devices in place, without loading the driver."""
        self.library.parent.mkdir(parents=True)
        source = Path(__file__).with_name("nvml.c")
        run("cc", "-shared", "-fPIC", "-Wall", "-o", self.library, source, "-ldl")
        for index, model in enumerate(models):
            gpu = Gpu(self.folder / "gpus" / str(index))
            gpu.folder.mkdir(parents=True)
            gpu.write(
                **asdict(model),
                uuid=f"GPU-simulated-{node}-{index}",
                memory_used_mib=0,
                utilization_percent=0,
                clock_mhz=model.max_clock_mhz,
                clock_event_reasons=0,
                uncorrected_errors=0,
                lost=0,
            )

    def load(self) -> None:
        (self.folder / "version").write_text(f"{VERSION}\n")

    def unload(self) -> None:
        (self.folder / "version").unlink(missing_ok=True)

    def uninstall(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)
