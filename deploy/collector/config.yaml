# An OpenTelemetry Collector between many training processes and any OTLP back end.
# Their metrics wait here for Prometheus to scrape them.
# It does not sample: the jobs have chosen their traces already, slow and failed steps among them.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_GRPC_PORT:-4317}
      http:
        endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_HTTP_PORT:-4318}

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: ${env:COLLECTOR_MEMORY_MIB:-400}
  batch:
    timeout: 1s
    send_batch_size: 2048
    send_batch_max_size: 4096

exporters:
  otlphttp:
    endpoint: ${env:BACKEND_ENDPOINT} # an https:// address turns TLS on
    headers: ${env:BACKEND_HEADERS:-} # such as {x-honeycomb-team: KEY}
    tls:
      ca_file: ${env:BACKEND_CA_FILE:-} # for a private certificate authority
    retry_on_failure:
      initial_interval: 1s
      max_elapsed_time: 10m
    sending_queue:
      queue_size: 1000
  prometheus:
    endpoint: ${env:COLLECTOR_HOST:-127.0.0.1}:${env:COLLECTOR_METRICS_PORT:-8889}
    metric_expiration: 3m # an ended job's series go, well before it would count as stalled

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlphttp]
    metrics:
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [prometheus]
  telemetry:
    metrics:
      level: none
    logs:
      level: warn
