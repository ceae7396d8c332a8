---
# Source: enginehouse/templates/settings.yaml
# See docs/fleet.md for the two secrets that go with these.
apiVersion: v1
kind: ConfigMap
metadata:
  name: enginehouse
data:
  ENGINEHOUSE_STORE: "s3://your-bucket/enginehouse"
  ENGINEHOUSE_TOKENS_FILE: /etc/enginehouse/tokens
  ENGINEHOUSE_HEALTH_LISTEN: 0.0.0.0:50060
  ENGINEHOUSE_METRICS_LISTEN: 0.0.0.0:9090
  ENGINEHOUSE_DRAIN_SECONDS: "30"
