# A KServe runtime. Set its image. docs/deployment.md has an InferenceService that uses it.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: roiserve
spec:
  annotations:
    prometheus.kserve.io/port: "9464"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - { name: roiserve, version: "1", autoSelect: true }
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: REGISTRY/roiserve:cuda
      args:
        - serve
        - "{{.Name}}=/mnt/models"
        - --http-port=8080
        - --port=9000
        - --log-format=json
      readinessProbe:
        httpGet: { path: /v2/health/ready, port: 8080 }
      resources:
        limits: { cpu: "4", memory: 8Gi, nvidia.com/gpu: "1" }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
