apiVersion: apps/v1
kind: Deployment
metadata:
  name: collector
spec:
  selector:
    matchLabels: {app: collector}
  template:
    metadata:
      labels: {app: collector}
    spec:
      enableServiceLinks: false # they would set COLLECTOR_* variables
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      containers:
        - name: collector
          image: otel/opentelemetry-collector:0.139.0
          args: [--config, /etc/otelcol/config.yaml]
          env:
            - {name: COLLECTOR_HOST, value: 0.0.0.0}
            - {name: BACKEND_ENDPOINT, value: "http://jaeger:4318"}
            - name: BACKEND_HEADERS
              valueFrom:
                secretKeyRef: {name: backend, key: headers, optional: true}
          readinessProbe:
            tcpSocket: {port: 4318}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 512Mi}
          volumeMounts:
            - {name: config, mountPath: /etc/otelcol}
      volumes:
        - name: config
          configMap: {name: collector}
---
apiVersion: v1
kind: Service
metadata:
  name: collector
spec:
  selector: {app: collector}
  ports:
    - {name: otlp-grpc, port: 4317}
    - {name: otlp-http, port: 4318}
    - {name: metrics, port: 8889}
