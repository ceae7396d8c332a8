apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-worker
spec:
  replicas: {{ .Values.worker.replicas }}
  {{- include "enginehouse.pods" (dict "root" . "role" "worker" "gpu" true "args" list "ports" dict) }}
