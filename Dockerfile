# docker build --target control-plane .   the operator, the scheduler and the agent; no torch
# docker build --target train .           the runtime, torch and the examples; no control plane
#
# Dependencies lie in layers below the code, so a change of code rebuilds in seconds.
# BASE must have Python 3.11 or later, and apt for the training image.
ARG BASE=python:3.11-slim

FROM ${BASE} AS builder
RUN pip install --no-cache-dir hatchling
WORKDIR /src
COPY pyproject.toml ./
COPY runtime/pyproject.toml runtime/
RUN list="import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" && \
    python -c "$list" < pyproject.toml > /all.txt && \
    python -c "$list" < runtime/pyproject.toml > /runtime.txt
COPY . ./
RUN pip install --no-cache-dir --no-deps --no-build-isolation --root /installed/all . && \
    pip install --no-cache-dir --no-deps --no-build-isolation --root /installed/runtime ./runtime

FROM ${BASE} AS common
ENV PYTHONUNBUFFERED=1
# GKE mounts NVIDIA's driver here, and leaves it to the image to find it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} \
    PATH=$PATH:/usr/local/nvidia/bin
RUN useradd --uid 65532 --create-home paceline

FROM common AS control-plane
COPY --from=builder /all.txt /tmp/paceline.txt
RUN pip install --no-cache-dir -r /tmp/paceline.txt
COPY --from=builder /installed/all /
USER 65532
ENTRYPOINT ["paceline"]

FROM common AS train
# Triton and torch.compile build C and C++ against Python's headers while a job runs. The official
# Python images have the headers already. Without libibverbs and its providers, NCCL uses TCP.
RUN headers=$(python -c "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'))") && \
    apt-get update && \
    apt-get install --yes --no-install-recommends gcc g++ libibverbs1 ibverbs-providers \
        $(test -e "$headers/Python.h" || echo python3-dev) && \
    rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin
# The build of torch, such as cu126 or cpu. docs/install.md says which GPUs each serves.
ARG TORCH_FLAVOUR
# Where that build is, if not in PyTorch's own index.
ARG PIP_EXTRA_INDEX_URL
COPY requirements/pin_torch.py requirements/train.txt /tmp/
RUN python /tmp/pin_torch.py > /tmp/torch.txt && \
    pip install --no-cache-dir -r /tmp/torch.txt -r /tmp/train.txt
COPY requirements/image.txt /tmp/image.txt
COPY --from=builder /runtime.txt /tmp/paceline.txt
# torch is named again, so that no package here can replace it.
RUN pip install --no-cache-dir -r /tmp/torch.txt -r /tmp/paceline.txt -r /tmp/image.txt && ldconfig
COPY --from=builder /installed/runtime /
COPY examples /examples
USER 65532
WORKDIR /home/paceline
