---
# Source: enginehouse/templates/worker.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: enginehouse-worker
spec:
  replicas: 1
  # An old pod goes first: a new one beside it would wait for a spare GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  selector:
    matchLabels: {app: "enginehouse", role: worker}
  template:
    metadata:
      labels: {app: "enginehouse", role: worker}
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
        - name: worker
          image: "enginehouse"
          args: ["worker"]
          envFrom:
            - configMapRef: {name: "enginehouse"}
            - secretRef: {name: "enginehouse-credentials"}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 50060}, periodSeconds: 2, failureThreshold: 90}
          livenessProbe: {grpc: {port: 50060}, timeoutSeconds: 5}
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

