# A cluster on one host, with authentication on. docs/cluster.md lists the variables to set.
name: infocensor

x-image: &image
  image: infocensor:${FLAVOUR:-cpu}
  pull_policy: never
  restart: unless-stopped

x-worker: &worker
  <<: *image
  command: [infocensor, worker]
  environment:
    PREFECT_API_URL: http://prefect:4200/api
    PREFECT_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
    AWS_ENDPOINT_URL: http://store:8333
    AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
    AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    AWS_EC2_METADATA_DISABLED: "true"
    # Passed on only if you have set it. `encode --pool` needs it.
    INFOCENSOR_NOISE_KEY:
  depends_on:
    pools: {condition: service_completed_successfully}
    store-gate: {condition: service_started}

services:
  postgres:
    image: postgres:15.14-bookworm
    restart: unless-stopped
    environment:
      POSTGRES_USER: infocensor
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    configs:
      - {source: databases, target: /docker-entrypoint-initdb.d/databases.sql}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=infocensor]
      interval: 5s
      retries: 30

  store:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Only S3's HTTP port checks credentials, and its gRPC port would follow it onto the network.
    # So all of it stays on the container's loopback, and `store-gate` passes that one port on.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -volume.max=0
      - -master.volumeSizeLimitMB=256
      - -master.telemetry=false
      - -s3
      - -s3.port=8334
      - -s3.port.iceberg=0
    environment:
      # By default each bucket would reserve seven volumes at once.
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
      AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?}
      AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?}
    volumes: ["store:/data"]
    ports: ["${BIND:-127.0.0.1}:8333:8333"]

  store-gate:
    <<: *image
    # A store that restarts gets a new network, so this ends without it, and is restarted into that.
    command:
      - sh
      - -c
      - >-
        socat TCP-LISTEN:8333,fork,reuseaddr TCP:127.0.0.1:8334 &
        while socat -u /dev/null TCP:127.0.0.1:8334,retry=20; do sleep 5; done
    network_mode: service:store

  prefect:
    <<: *image
    # For all services. If each built it, they would race for one tag.
    build:
      context: .
      args:
        FLAVOUR: ${FLAVOUR:-cpu}
    command: [prefect, server, start, --host, 0.0.0.0]
    environment:
      PREFECT_SERVER_DATABASE_CONNECTION_URL: postgresql+asyncpg://infocensor@postgres/prefect
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      PREFECT_SERVER_API_AUTH_STRING: admin:${PREFECT_PASSWORD:?}
      PREFECT_SERVER_UI_API_URL: /api
      PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT: "false"
      PREFECT_SERVER_UI_STATIC_DIRECTORY: /home/infocensor/ui
    depends_on:
      postgres: {condition: service_healthy}
    ports: ["${BIND:-127.0.0.1}:4200:4200"]
    healthcheck:
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:4200/api/health').raise_for_status()"]
      interval: 5s
      retries: 60

  mlflow:
    <<: *image
    command: [mlflow, server, --host, 0.0.0.0, --workers, "2", --app-name, basic-auth]
    environment:
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://infocensor@postgres/mlflow
      PGPASSWORD: ${POSTGRES_PASSWORD:?}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_TRACKING_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_FLASK_SERVER_SECRET_KEY:?}
      # Any other Host header gets a 403, although /health still answers.
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000,${PUBLIC_HOST:-localhost}:5000,${PUBLIC_HOST:-localhost}
      # The UI searches with POST, which any other origin is refused.
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: http://${PUBLIC_HOST:-localhost}:5000,https://${PUBLIC_HOST:-localhost}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    depends_on:
      postgres: {condition: service_healthy}
    # Its artifacts and its users.
    volumes: ["mlflow:/home/infocensor"]
    ports: ["${BIND:-127.0.0.1}:5000:5000"]

  pools:
    <<: *worker
    command: [infocensor, deploy]
    restart: "no"
    depends_on:
      prefect: {condition: service_healthy}

  cpu-workers:
    <<: *worker
    profiles: [cpu]

  gpu-workers:
    <<: *worker
    command: [infocensor, worker, --device, cuda]
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

configs:
  databases:
    content: |
      CREATE DATABASE prefect;
      CREATE DATABASE mlflow;

volumes:
  postgres:
  store:
  mlflow:
