# docker build -t infocensor .                              CPU
# docker build -t infocensor --build-arg FLAVOUR=cu130 .    CUDA; torch's wheel brings the runtime
FROM python:3.11.13-slim-bookworm AS build
ARG FLAVOUR=cpu
RUN pip install --no-cache-dir uv==0.13.15 && python -m venv /opt/infocensor
WORKDIR /source
COPY . .
# uv knows where each build of torch is published.
RUN uv pip install --no-cache --compile-bytecode --python /opt/infocensor/bin/python \
    --torch-backend "${FLAVOUR}" --constraint constraints.txt ".[backbones,cluster,export]"

FROM python:3.11.13-slim-bookworm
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
