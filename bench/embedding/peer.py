"""TorchRec, and what it needs beside our own packages."""

PACKAGES = (
    *("torchrec==1.8.0", "fbgemm-gpu-cpu==1.8.0", "tensordict==0.15.7", "torchmetrics==1.9.0"),
    *("cloudpickle==3.1.3", "importlib-metadata==10.2.0", "iopath==0.1.10", "portalocker==4.5.0"),
    *("lightning-utilities==0.15.3", "mypy-extensions==1.2.0", "pyre-extensions==0.0.32"),
    *("pyvers==0.2.3", "tqdm==4.70.2", "typing-inspect==0.9.0", "zipp==4.1.2"),
)
