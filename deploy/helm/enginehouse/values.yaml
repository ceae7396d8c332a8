# The image that deploy/Dockerfile makes.
image: enginehouse
imagePullSecrets: []
# For a pod's own role on S3.
serviceAccountName: ""

store: s3://your-bucket/enginehouse
# Holds the tokens file, under the key `tokens`.
tokensSecret: enginehouse-tokens
# Becomes variables: ENGINEHOUSE_QUEUE, the keys of S3, HF_TOKEN.
credentialsSecret: enginehouse-credentials
# Further variables of all servers, such as ENGINEHOUSE_OTLP_ENDPOINT. Those that the chart sets are refused here.
env: {}
# How long running work may take once a pod is told to stop. It also sets the pods' grace period.
drainSeconds: 30

builder:
  replicas: 2
  args: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  nodeSelector: {}
  tolerations: []

worker:
  replicas: 1
  args: []
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations: []

runtime:
  replicas: 2
  args: []
  resources:
    requests: {cpu: "4", memory: 32Gi}
    limits: {nvidia.com/gpu: 1}
  nodeSelector: {}
  tolerations: []
  # The OpenAI and Anthropic APIs, on port 8000.
  http: true

# Scales the runtimes. The cluster's custom metrics API must offer vllm:num_requests_waiting for each pod.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  # The mean length of a replica's queue that is aimed at.
  waitingRequests: 4
  # A new replica takes minutes to load its models, so one is not given up at once.
  scaleDownSeconds: 600

# For a gateway with the Gateway API Inference Extension, whose definitions and endpoint picker are installed apart.
inferencePool:
  enabled: false
  endpointPicker:
    # The name of its Service.
    service: ""
    port: 9002
    failureMode: FailOpen
