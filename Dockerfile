# docker build --target control-plane .   the operator, the scheduler and the agent; no torch
# docker build --target train .           the runtime, torch and the examples
#
# Dependencies lie in layers below the code, so a change of code rebuilds in seconds.
ARG BASE=python:3.11-slim

FROM ${BASE} AS builder
RUN pip install --no-cache-dir hatchling
WORKDIR /src
COPY pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /requirements.txt
COPY . ./
RUN pip install --no-cache-dir --no-deps --no-build-isolation --root /installed .

FROM ${BASE} AS dependencies
ENV PYTHONUNBUFFERED=1
COPY --from=builder /requirements.txt /tmp/paceline.txt
RUN pip install --no-cache-dir -r /tmp/paceline.txt && useradd --uid 65532 --create-home paceline

FROM dependencies AS control-plane
COPY --from=builder /installed /
USER 65532
ENTRYPOINT ["paceline"]

FROM dependencies AS train
# Names an index with another build of torch, such as PyTorch's own for CPUs.
ARG PIP_EXTRA_INDEX_URL
COPY requirements/train.txt /tmp/train.txt
RUN pip install --no-cache-dir -r /tmp/train.txt
COPY requirements/image.txt /tmp/image.txt
RUN pip install --no-cache-dir -r /tmp/image.txt && ldconfig
COPY --from=builder /installed /
COPY examples /examples
USER 65532
WORKDIR /home/paceline
