# Jaeger:                   docker compose -f deploy/compose.yaml up
# With a collector, and Prometheus:
#                           docker compose -f deploy/compose.yaml --profile collector up
name: otel-steptime

services:
  own-volume: # Jaeger runs as user 10001, and a new volume is root's
    image: busybox:1.37.0
    command: [chown, "10001", /data]
    volumes: [traces:/data]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: [--config, /etc/jaeger/config.yaml]
    restart: unless-stopped
    depends_on:
      own-volume:
        condition: service_completed_successfully
    environment:
      JAEGER_HOST: 0.0.0.0 # inside the container; `ports` says who can reach it
      OTEL_TRACES_SAMPLER: always_off # or it traces its own queries
    ports:
      - ${BIND:-127.0.0.1}:${JAEGER_UI_PORT:-16686}:16686
      - ${BIND:-127.0.0.1}:${JAEGER_GRPC_PORT:-4317}:4317
      - ${BIND:-127.0.0.1}:${JAEGER_HTTP_PORT:-4318}:4318
    volumes:
      - ./jaeger/config.yaml:/etc/jaeger/config.yaml:ro
      - traces:/data

  collector:
    profiles: [collector]
    image: otel/opentelemetry-collector:0.139.0
    command: [--config, /etc/otelcol/config.yaml]
    restart: unless-stopped
    mem_limit: 512m
    environment:
      COLLECTOR_HOST: 0.0.0.0
      BACKEND_ENDPOINT: ${BACKEND_ENDPOINT:-http://jaeger:4318}
      BACKEND_HEADERS: ${BACKEND_HEADERS:-}
    ports:
      - ${BIND:-127.0.0.1}:14317:4317
      - ${BIND:-127.0.0.1}:14318:4318
    volumes:
      - ./collector/config.yaml:/etc/otelcol/config.yaml:ro

  prometheus:
    profiles: [collector]
    image: prom/prometheus:v3.5.0
    command: [--storage.tsdb.path, /prometheus, --config.file, /etc/prometheus/config.yaml]
    restart: unless-stopped
    ports:
      - ${BIND:-127.0.0.1}:9090:9090
    volumes:
      - ./prometheus/config.yaml:/etc/prometheus/config.yaml:ro
      - ./prometheus/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus

volumes:
  metrics:
  traces:
