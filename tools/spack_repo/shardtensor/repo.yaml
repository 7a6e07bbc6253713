repo:
  namespace: shardtensor
  api: v2.0
