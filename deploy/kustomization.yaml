# kubectl apply -k deploy
# kubectl -n steptime port-forward service/jaeger 16686
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: steptime
resources:
  - kubernetes/namespace.yaml
  - kubernetes/jaeger.yaml
  - kubernetes/collector.yaml
  - kubernetes/prometheus.yaml
  - kubernetes/training-job.yaml
configMapGenerator:
  - name: jaeger
    files: [jaeger/config.yaml]
  - name: collector
    files: [collector/config.yaml]
  - name: prometheus
    files: [prometheus/config.yaml, prometheus/alerts.yaml]
images:
  - name: training # put your own image here: PyTorch, otel-steptime and train.py
    newName: registry.example.com/training
    newTag: "1.0"
