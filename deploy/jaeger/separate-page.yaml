# On top of config.yaml, for a Jaeger that was built without its page: a separate jaeger-query
# reads the traces here.
extensions:
  remote_storage:
    endpoint: 127.0.0.1:${env:JAEGER_STORAGE_PORT}
    storage: disk

service:
  extensions: [jaeger_storage, jaeger_query, remote_storage]
