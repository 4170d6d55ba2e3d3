# docker build -t infocensor .                              CPU
# docker build -t infocensor --build-arg FLAVOUR=cu130 .    CUDA; torch's wheel brings the runtime
FROM python:3.11.13-slim-bookworm AS build
ARG FLAVOUR=cpu
RUN python -m venv /opt/infocensor
ENV PATH=/opt/infocensor/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /source
COPY constraints.txt .
# Torch comes from PyTorch's own index, which has both builds. Its dependencies come with the rest.
RUN pip install --no-deps --constraint constraints.txt \
    --index-url "https://download.pytorch.org/whl/${FLAVOUR}" torch
COPY . .
RUN pip install --constraint constraints.txt ".[cluster,export]"

FROM python:3.11.13-slim-bookworm
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git tini \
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
