---
# Source: enginehouse/templates/builder.yaml
apiVersion: v1
kind: Service
metadata:
  name: enginehouse-builder
spec:
  selector: {app: "enginehouse", role: builder}
  ports:
    - {name: grpc, port: 50061, appProtocol: grpc}
---
# Source: enginehouse/templates/builder.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginehouse-builder
spec:
  replicas: 2
  selector:
    matchLabels: {app: "enginehouse", role: builder}
  template:
    metadata:
      labels: {app: "enginehouse", role: builder}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
        # Servers read their settings once, so a change must replace the pods.
        checksum/settings: "df0bf239c885f55910c02499a693467f5e83b8d2d13a87ef04fa34832dcb045f"
    spec:
      # Kubernetes would add variables of its own that begin with ENGINEHOUSE_.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 45
      securityContext: {runAsNonRoot: true, fsGroup: 10001}
      containers:
        - name: builder
          image: "enginehouse"
          args: ["builder","--no-worker","--listen=0.0.0.0:50061"]
          envFrom:
            - configMapRef: {name: "enginehouse"}
            - secretRef: {name: "enginehouse-credentials"}
          ports:
            - {name: grpc, containerPort: 50061}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50060}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {grpc: {port: 50060}, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 50060, service: enginehouse.v1.BuilderService}, periodSeconds: 2}
          # The Service stops sending calls here a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests:
              cpu: 500m
              memory: 1Gi
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tokens, mountPath: /etc/enginehouse, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tokens, secret: {secretName: "enginehouse-tokens"}}
