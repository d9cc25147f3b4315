# serve deploy cluster/serve.yaml
#
# The application of `raymt serve`, on several replicas. Every node needs raymt[serve], and must
# see the model at the same path. To require an API key, set RAYMT_API_KEY where Ray starts on
# each node: anyone with the cluster's token can read this file's content.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 opens it to the network, and Ray's token does not guard this port
  port: 8000
applications:
  - name: raymt
    import_path: raymt.serving.ray_serve:build
    route_prefix: /
    args: # the options of `raymt serve`, with underscores
      model: /shared/runs/joint
    deployments:
      - name: server
        num_replicas: 2
        ray_actor_options: {num_cpus: 1} # add num_gpus: 1 to translate on a GPU
