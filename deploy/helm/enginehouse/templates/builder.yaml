{{- $pod := dict "root" . "role" "builder" "service" "enginehouse.v1.BuilderService" }}
{{- $pod = merge $pod (dict "args" (list "--no-worker" "--listen=0.0.0.0:50061") "ports" (dict "grpc" 50061)) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-builder
spec:
  replicas: {{ .Values.builder.replicas }}
  {{- include "enginehouse.pods" $pod }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-builder
spec:
  selector: {{ include "enginehouse.labels" $pod }}
  ports:
    - {name: grpc, port: 50061, appProtocol: grpc}
