apiVersion: v1
kind: Service
metadata:
  name: {{ include "roiserve.name" . }}
  labels: {{- include "roiserve.labels" . | nindent 4 }}
spec:
  selector: {{- include "roiserve.selector" . | nindent 4 }}
  ports:
    - name: grpc
      port: 50051
      targetPort: grpc
      appProtocol: {{ empty .Values.tls.secretName | ternary "kubernetes.io/h2c" "tls" }}
    - { name: metrics, port: 9464, targetPort: metrics }
---
# The service above balances connections. This one lists the pods, for clients to balance calls.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "roiserve.name" . }}-headless
  labels: {{- include "roiserve.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "roiserve.selector" . | nindent 4 }}
  ports:
    - { name: grpc, port: 50051, targetPort: grpc }
