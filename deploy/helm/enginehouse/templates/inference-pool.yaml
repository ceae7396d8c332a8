{{- if .Values.inferencePool.enabled }}
{{- if not .Values.runtime.http }}
{{- fail "inferencePool.enabled needs runtime.http." }}
{{- end -}}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ .Release.Name }}
spec:
  selector:
    matchLabels: {{ include "enginehouse.labels" (dict "root" . "role" "runtime") }}
  targetPorts: [{number: 8000}]
  {{- with .Values.inferencePool.endpointPicker }}
  endpointPickerRef:
    name: {{ required "inferencePool.endpointPicker.service must name the endpoint picker's Service." .service | quote }}
    port: {number: {{ .port }}}
    failureMode: {{ .failureMode }}
  {{- end }}
{{- end }}
