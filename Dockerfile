# docker build -t infocensor .                              CPU
# docker build -t infocensor --build-arg FLAVOUR=cu130 .    CUDA; torch's wheel brings the runtime
FROM python:3.11.13-slim-bookworm AS build
ARG FLAVOUR=cpu
WORKDIR /source
COPY constraints.txt .
# uv knows where each build of torch is published. It would look for torchtext there too, so
# torch comes alone, and the rest from the usual index.
RUN pip install --no-cache-dir --constraint constraints.txt uv \
    && python -m venv /opt/infocensor \
    && uv pip install --no-cache --compile-bytecode --python /opt/infocensor \
        --torch-backend "${FLAVOUR}" --constraint constraints.txt torch
COPY . .
RUN uv pip install --no-cache --compile-bytecode --python /opt/infocensor \
    --constraint constraints.txt ".[backbones,cluster,export]"

FROM python:3.11.13-slim-bookworm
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
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY=false
USER 1000
WORKDIR /home/infocensor
ENTRYPOINT ["tini", "--"]
CMD ["infocensor", "--help"]
