apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: jaeger
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaeger
spec:
  strategy:
    type: Recreate # only one process can have the storage open
  selector:
    matchLabels: {app: jaeger}
  template:
    metadata:
      labels: {app: jaeger}
    spec:
      enableServiceLinks: false # they would set JAEGER_* variables
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001}
      containers:
        - name: jaeger
          image: jaegertracing/jaeger:2.12.0
          args: [--config, /etc/jaeger/config.yaml]
          env:
            - {name: JAEGER_HOST, value: 0.0.0.0}
            - {name: OTEL_TRACES_SAMPLER, value: always_off}
          readinessProbe:
            httpGet: {path: /api/services, port: 16686}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/jaeger}
            - {name: traces, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: jaeger}
        - name: traces
          persistentVolumeClaim: {claimName: jaeger}
---
apiVersion: v1
kind: Service
metadata:
  name: jaeger
spec:
  selector: {app: jaeger}
  ports:
    - {name: page, port: 16686}
    - {name: otlp-http, port: 4318}
