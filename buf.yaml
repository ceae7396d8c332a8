version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_ENUM_VALUE
    - COMMENT_FIELD
    - COMMENT_RPC
    - COMMENT_SERVICE
breaking:
  use:
    - FILE
