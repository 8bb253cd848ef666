# A team's trackers on one machine. See docs/stack.md.
#   cp .env.example .env    # and fill it in
#   docker compose up --detach --wait
name: hookline

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY:?copy .env.example to .env and fill it in}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?copy .env.example to .env and fill it in}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-no-telemetry: &no-telemetry
  MLFLOW_DISABLE_TELEMETRY: "true"
  MLFLOW_MODEL_CATALOG_URI: ""

x-python-service: &python-service
  build: {context: ., dockerfile: stack/Dockerfile, target: services}
  init: true
  restart: unless-stopped

x-health: &health
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 2m

services:
  postgres:
    image: postgres:18.6
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_DB: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?copy .env.example to .env and fill it in}
    volumes: ["postgres:/var/lib/postgresql"]
    healthcheck:
      <<: *health
      # Over TCP: the server that the image runs while it sets up answers on the socket only.
      test: [CMD, pg_isready, --host=127.0.0.1, --port=5432, --username=mlflow]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # Only the S3 gateway asks for keys, so only it can be reached from outside the container.
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=10000
      - -volume.preStopSeconds=0
    environment: *s3-keys
    ports: ["127.0.0.1:${S3_PORT:-8333}:8333"]
    volumes: ["seaweedfs:/data"]
    healthcheck:
      <<: *health
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  buckets:
    <<: *python-service
    restart: on-failure:3
    command: [python, stack/buckets.py, mlflow, hookline]
    environment:
      <<: *s3-client
      HOOKLINE_STORE: &store s3://hookline/store
    depends_on:
      seaweedfs: {condition: service_healthy}

  mlflow:
    <<: *python-service
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      # Plain postgresql:// asks SQLAlchemy 2.1 for psycopg 3. The password comes from PGPASSWORD.
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres:5432/mlflow
      - --artifacts-destination=s3://mlflow
      # MLflow answers 403 to any other Host header, though /health says that all is well.
      - --allowed-hosts=mlflow:*,localhost:*,127.0.0.1:*
    environment:
      <<: [*s3-client, *no-telemetry]
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      # Presigned URLs would name the host seaweedfs, which clients outside this network cannot reach.
      MLFLOW_ENABLE_PROXY_MULTIPART_UPLOAD: "false"
      MLFLOW_ENABLE_PROXY_MULTIPART_DOWNLOAD: "false"
    ports: ["127.0.0.1:${MLFLOW_PORT:-5000}:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, python, stack/probe.py, "http://127.0.0.1:5000/health"]

  tensorboard:
    <<: *python-service
    command: [tensorboard, --logdir=/work, --host=0.0.0.0, --port=6006]
    ports: ["127.0.0.1:${TENSORBOARD_PORT:-6006}:6006"]
    volumes: ["${TENSORBOARD_LOGS:-work}:/work:ro"]
    healthcheck:
      <<: *health
      test: [CMD, python, stack/probe.py, "http://127.0.0.1:6006/data/runs"]

  dashboard:
    <<: *python-service
    command: [hookline, ui, *store, --host=0.0.0.0, --port=8050, --allow-host=dashboard]
    environment: *s3-client
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8050}:8050"]
    depends_on:
      buckets: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      test: [CMD, python, stack/probe.py, "http://127.0.0.1:8050/health"]

  demo:
    profiles: [demo]
    build: {context: ., dockerfile: stack/Dockerfile, target: demo}
    init: true
    command: [hookline, demo, --out=/work/demo]
    environment:
      <<: [*s3-client, *no-telemetry]
      HOOKLINE_STORE: *store
      MLFLOW_TRACKING_URI: http://mlflow:5000
    volumes: ["work:/work"]
    depends_on:
      mlflow: {condition: service_healthy}
      tensorboard: {condition: service_healthy}
      dashboard: {condition: service_healthy}

volumes:
  postgres:
  seaweedfs:
  work:
