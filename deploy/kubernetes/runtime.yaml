---
# Source: enginehouse/templates/runtime.yaml
apiVersion: v1
kind: Service
metadata:
  name: enginehouse-runtime
spec:
  selector: {app: "enginehouse", role: runtime}
  ports:
    - {name: grpc, port: 50062, appProtocol: grpc}
    - {name: http, port: 8000, appProtocol: http}
---
# Source: enginehouse/templates/runtime.yaml
# For loads, rollbacks and unloads. A pool whose only model fails has no ready replica, and must still take these.
apiVersion: v1
kind: Service
metadata:
  name: enginehouse-runtime-manage
spec:
  publishNotReadyAddresses: true
  selector: {app: "enginehouse", role: runtime}
  ports:
    - {name: grpc, port: 50062, appProtocol: grpc}
---
# Source: enginehouse/templates/runtime.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginehouse-runtime
spec:
  replicas: 2
  # An old pod goes first: a new one beside it would wait for a spare GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {app: "enginehouse", role: runtime}
  template:
    metadata:
      labels: {app: "enginehouse", role: runtime}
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
        - name: runtime
          image: "enginehouse"
          args: ["runtime","--listen=0.0.0.0:50062","--http-listen=0.0.0.0:8000"]
          envFrom:
            - configMapRef: {name: "enginehouse"}
            - secretRef: {name: "enginehouse-credentials"}
          ports:
            - {name: grpc, containerPort: 50062}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50060}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {grpc: {port: 50060}, timeoutSeconds: 5}
          readinessProbe: {grpc: {port: 50060, service: enginehouse.v1.RuntimeService}, periodSeconds: 2}
          # The Service stops sending calls here a moment after the pod is told to stop.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            limits:
              nvidia.com/gpu: 1
            requests:
              cpu: "4"
              memory: 32Gi
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tokens, mountPath: /etc/enginehouse, readOnly: true}
      volumes:
        - {name: state, emptyDir: {}}
        # For NCCL, if a model has several GPUs.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: tokens, secret: {secretName: "enginehouse-tokens"}}
