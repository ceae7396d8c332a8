{{- with .Values.autoscaling }}
{{- if .enabled }}
{{- if gt (int .minReplicas) (int .maxReplicas) }}
{{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." }}
{{- end -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $.Release.Name }}-runtime
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $.Release.Name }}-runtime}
  minReplicas: {{ .minReplicas }}
  maxReplicas: {{ .maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: "vllm:num_requests_waiting"}
        target: {type: AverageValue, averageValue: {{ .waitingRequests | quote }}}
  behavior:
    # A pool that just keeps up has no queue either, so it shrinks by one replica at a time.
    scaleDown:
      stabilizationWindowSeconds: {{ .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
{{- end }}
{{- end }}
