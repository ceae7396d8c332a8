# See docs/fleet.md for the two secrets that go with these.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
data:
  ENGINEHOUSE_STORE: {{ .Values.store | quote }}
  ENGINEHOUSE_TOKENS_FILE: /etc/enginehouse/tokens
  ENGINEHOUSE_HEALTH_LISTEN: 0.0.0.0:50060
  ENGINEHOUSE_METRICS_LISTEN: 0.0.0.0:9090
  ENGINEHOUSE_DRAIN_SECONDS: {{ .Values.drainSeconds | quote }}
  {{- range $name, $value := .Values.env }}
  {{- if regexMatch "^ENGINEHOUSE_(STORE|TOKENS_FILE|(HEALTH|METRICS)_LISTEN|DRAIN_SECONDS)$" $name }}
  {{- fail (printf "env cannot hold %s: the chart sets it, and its pods depend on that." $name) }}
  {{- end }}
  {{- /* `quote` alone would write a large number with an exponent. */}}
  {{ $name }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
