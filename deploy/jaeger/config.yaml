# Jaeger v2 with its traces on disk. It listens on this machine only, unless JAEGER_HOST says
# otherwise.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_GRPC_PORT:-4317}
      http:
        endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_HTTP_PORT:-4318}

# No batch processor: a span that Jaeger has accepted is then stored, and cannot be lost uncounted.
exporters:
  jaeger_storage_exporter:
    trace_storage: disk

extensions:
  jaeger_storage:
    backends:
      disk:
        badger:
          ephemeral: false
          directories:
            keys: ${env:JAEGER_DATA:-/data}/keys
            values: ${env:JAEGER_DATA:-/data}/values
          ttl:
            spans: ${env:JAEGER_RETENTION:-336h}
  jaeger_query:
    storage:
      traces: disk
    http:
      endpoint: ${env:JAEGER_HOST:-127.0.0.1}:${env:JAEGER_UI_PORT:-16686}
    grpc:
      endpoint: 127.0.0.1:${env:JAEGER_QUERY_GRPC_PORT:-16685}

service:
  extensions: [jaeger_storage, jaeger_query]
  pipelines:
    traces:
      receivers: [otlp]
      exporters: [jaeger_storage_exporter]
  telemetry:
    metrics:
      level: none
    logs:
      level: warn
