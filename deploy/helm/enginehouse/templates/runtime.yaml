{{- $args := list "--listen=0.0.0.0:50062" }}
{{- $ports := dict "grpc" 50062 }}
{{- if .Values.runtime.http }}
{{- $args = append $args "--http-listen=0.0.0.0:8000" }}
{{- $ports = set $ports "http" 8000 }}
{{- end }}
{{- if .Values.inferencePool.enabled }}
{{- $args = append $args "--http-metrics" }}
{{- end }}
{{- $pod := dict "root" . "role" "runtime" "gpu" true "service" "enginehouse.v1.RuntimeService" "args" $args "ports" $ports -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-runtime
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.runtime.replicas }}
  {{- end }}
  {{- include "enginehouse.pods" $pod }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-runtime
spec:
  selector: {{ include "enginehouse.labels" $pod }}
  ports:
    - {name: grpc, port: 50062, appProtocol: grpc}
    {{- if .Values.runtime.http }}
    - {name: http, port: 8000, appProtocol: http}
    {{- end }}
---
# For loads, rollbacks and unloads. A pool whose only model fails has no ready replica, and must still take these.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-runtime-manage
spec:
  publishNotReadyAddresses: true
  selector: {{ include "enginehouse.labels" $pod }}
  ports:
    - {name: grpc, port: 50062, appProtocol: grpc}
