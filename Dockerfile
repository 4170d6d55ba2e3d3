# docker build -t infocensor .                              CPU
# docker build -t infocensor --build-arg FLAVOUR=cu130 .    CUDA; torch's wheel brings the runtime
# FLAVOUR=index takes torch from the usual index too, as behind a mirror.
# BASE is any Debian image with Python 3.11.
ARG BASE=python:3.11.13-slim-bookworm

FROM ${BASE} AS build
ARG FLAVOUR=cpu
WORKDIR /source
COPY constraints.txt .
RUN python3 -m venv /opt/uv && /opt/uv/bin/pip install --no-cache-dir --constraint constraints.txt uv
ENV PATH=/opt/uv/bin:$PATH
# uv knows where each build of torch is published. It would look for torchtext there too, so
# torch comes alone, and the rest from the usual index.
RUN python3 -m venv /opt/infocensor \
    && if [ "${FLAVOUR}" != index ]; then export UV_TORCH_BACKEND="${FLAVOUR}"; fi \
    && uv pip install --no-cache --compile-bytecode --python /opt/infocensor \
        --constraint constraints.txt torch
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/infocensor \
    --constraint constraints.txt ".[backbones,cluster,export]"

FROM ${BASE}
# Debian drops old versions from its mirrors, so a pin would soon break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git socat tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 infocensor
COPY --from=build /opt/infocensor /opt/infocensor
ENV PATH=/opt/infocensor/bin:$PATH \
    DVC_NO_ANALYTICS=1 \
    MLFLOW_DISABLE_TELEMETRY=true \
    MLFLOW_MODEL_CATALOG_URI="" \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false \
    TORCH_DISABLE_NATIVE_JIT=1
# GKE mounts the GPU's driver here, and sets no path to it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/infocensor
ENTRYPOINT ["tini", "--"]
CMD ["infocensor", "--help"]
