apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      shareProcessNamespace: true # so that Python is not process 1, which ignores SIGTERM
      containers:
        - name: training
          image: training
          command: [python, train.py]
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.pod.name=$(POD_NAME),k8s.node.name=$(NODE_NAME)
            - {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: "http://collector:4318"}
            - {name: STEPTIME_METRICS, value: "true"}
            - {name: STEPTIME_UI_URL, value: "http://localhost:16686"}
