# Every value away from its default, for `make check-deploy`.
image: registry.example/enginehouse:1
imagePullSecrets: [{name: registry}]
serviceAccountName: enginehouse
store: s3://models/enginehouse
tokensSecret: tokens
credentialsSecret: credentials
env: {ENGINEHOUSE_CACHE_BYTES: 500000000000, ENGINEHOUSE_LOG_LEVEL: debug}
drainSeconds: 120
builder: {replicas: 1, args: [--keep-builds-seconds=86400]}
worker: {replicas: 0, nodeSelector: {pool: builds}}
runtime:
  args: [--pool=chat]
  tolerations: [{key: nvidia.com/gpu, operator: Exists}]
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 12, waitingRequests: 0.5, scaleDownSeconds: 300}
inferencePool:
  enabled: true
  endpointPicker: {service: picker, port: 9003, failureMode: FailClose}
