{{/* Each takes a dict of `root`, the chart's context, and `role`. */}}

{{- define "enginehouse.labels" -}}
{app: {{ .root.Release.Name | quote }}, role: {{ .role }}}
{{- end }}

{{/* A Deployment's selector and pod. Also takes `args`, `ports` by name, `gpu`, and the `service` that must be ready. */}}
{{- define "enginehouse.pods" -}}
{{- $all := .root.Values }}
{{- $own := index $all .role }}
{{- if .gpu }}
  # An old pod goes first: a new one beside it would wait for a spare GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
{{- end }}
  selector:
    matchLabels: {{ include "enginehouse.labels" . }}
  template:
    metadata:
      labels: {{ include "enginehouse.labels" . }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        # Servers read their settings once, so a change must replace the pods.
        checksum/settings: {{ include (print .root.Template.BasePath "/settings.yaml") .root | sha256sum | quote }}
    spec:
      # Kubernetes would add variables of its own that begin with ENGINEHOUSE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $all.drainSeconds 15 }}
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      {{- range $name, $value := merge (pick $all "serviceAccountName" "imagePullSecrets") (pick $own "nodeSelector" "tolerations") }}
      {{- if $value }}
      {{ $name }}: {{ toJson $value }}
      {{- end }}
      {{- end }}
      containers:
        - name: {{ .role }}
          image: {{ $all.image | quote }}
          args: {{ concat (list .role) .args $own.args | toJson }}
          envFrom:
            - configMapRef: {name: {{ .root.Release.Name | quote }}}
            - secretRef: {name: {{ $all.credentialsSecret | quote }}}
          ports:
            {{- range $name, $port := .ports }}
            - {name: {{ $name }}, containerPort: {{ $port }}}
            {{- end }}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50060}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {grpc: {port: 50060}, timeoutSeconds: 5}
          {{- with .service }}
          readinessProbe: {grpc: {port: 50060, service: {{ . }}}, periodSeconds: 2}
          # The Service stops sending calls here a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          {{- end }}
          resources:
            {{- toYaml $own.resources | nindent 12 }}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- if .gpu }}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- end }}
            - {name: tokens, mountPath: /etc/enginehouse, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        {{- if .gpu }}
        # For NCCL, if a model has several GPUs.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        {{- end }}
        - {name: tokens, secret: {secretName: {{ $all.tokensSecret | quote }}}}
{{- end }}
