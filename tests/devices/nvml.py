"""What the agent needs of nvidia-ml-py, for a machine without that package."""

import ctypes
from ctypes import POINTER, byref, c_int, c_uint, c_ulonglong, c_void_p

_TEXT_BYTES = 96


class _Memory(ctypes.Structure):
    _fields_ = (("total", c_ulonglong), ("free", c_ulonglong), ("used", c_ulonglong))


class _Utilisation(ctypes.Structure):
    _fields_ = (("gpu", c_uint), ("memory", c_uint))


_Handle = POINTER(c_void_p)
_Text = ctypes.c_char * _TEXT_BYTES
# What each call writes through its last arguments, unless that is one unsigned int.
_OUTPUTS = {
    "nvmlInitWithFlags": (),
    "nvmlShutdown": (),
    "nvmlSystemGetDriverVersion": (_Text,),
    "nvmlDeviceGetName": (_Text,),
    "nvmlDeviceGetUUID": (_Text,),
    "nvmlDeviceGetHandleByIndex": (_Handle,),
    "nvmlDeviceGetMigDeviceHandleByIndex": (_Handle,),
    "nvmlDeviceGetCudaComputeCapability": (c_int, c_int),
    "nvmlDeviceGetMemoryInfo": (_Memory,),
    "nvmlDeviceGetUtilizationRates": (_Utilisation,),
    "nvmlDeviceGetCurrentClocksEventReasons": (c_ulonglong,),
    "nvmlDeviceGetCurrentClocksThrottleReasons": (c_ulonglong,),
    "nvmlDeviceGetTotalEccErrors": (c_ulonglong,),
}
_SECOND_VERSIONS = {"nvmlDeviceGetCount", "nvmlDeviceGetHandleByIndex"}


class Nvml:
    """Stands for the `pynvml` module, and calls `library` through ctypes."""

    NVML_VOLATILE_ECC = 0
    NVML_MEMORY_ERROR_TYPE_UNCORRECTED = 1
    NVML_CLOCK_SM = 1
    NVML_ERROR_DRIVER_NOT_LOADED = 9
    NVML_ERROR_LIBRARY_NOT_FOUND = 12
    NVML_ERROR_FUNCTION_NOT_FOUND = 13
    NVML_ERROR_GPU_IS_LOST = 15
    NVML_ERROR_LIB_RM_VERSION_MISMATCH = 18

    class NVMLError(Exception):
        def __init__(self, value):
            super().__init__(value)
            self.value = value

    def __init__(self, library):
        self._library = library

    def nvmlInit(self):
        self.nvmlInitWithFlags(0)

    def __getattr__(self, name):
        if not name.startswith("nvml"):
            raise AttributeError(name)
        return lambda *inputs: self._call(name, inputs)

    def _call(self, name, inputs):
        outputs = [kind() for kind in _OUTPUTS.get(name, (c_uint,))]
        lengths = [_TEXT_BYTES for output in outputs if isinstance(output, _Text)]
        if code := self._function(name)(*inputs, *map(byref, outputs), *lengths):
            raise self.NVMLError(code)
        values = tuple(map(_plain, outputs))
        return values[0] if len(values) == 1 else values

    def _function(self, name):
        try:
            return self._library[name + "_v2" * (name in _SECOND_VERSIONS)]
        except AttributeError:
            raise self.NVMLError(self.NVML_ERROR_FUNCTION_NOT_FOUND) from None


def _plain(output):
    if isinstance(output, _Text):
        return output.value.decode()
    return output if isinstance(output, ctypes.Structure | _Handle) else output.value
