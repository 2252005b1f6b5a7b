# A cluster spec for two machines. On each: rollcall run --cluster two-hosts.yaml --task worker:N
cluster:
  worker:
    - node-a.example:2222
    - node-b.example:2222
