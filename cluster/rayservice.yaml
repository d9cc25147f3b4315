# kubectl create secret generic raymt-api-key --from-literal=key="$(openssl rand -hex 32)"
# kubectl apply -f cluster/rayservice.yaml    (KubeRay 1.6 or later)
# kubectl port-forward service/raymt-serve-svc 8000
#
# Set the image to your build of cluster/Dockerfile, and the bucket to the one that rayjob.yaml
# trains into. Give the pods a role that may read it, or else rayjob.yaml's secret raymt-bucket.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: raymt
spec:
  serveConfigV2: |
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: raymt
        import_path: raymt.serving.ray_serve:build
        route_prefix: /
        args:
          model: s3://YOUR_BUCKET/runs/joint
          require_key: true
        deployments:
          - name: server
            num_replicas: 3
            # A whole pod each. KubeRay counts a pod as ready only while it has a replica.
            ray_actor_options: {num_cpus: 4}
  rayClusterConfig:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # it keeps the replicas running, and translates nothing
      template:
        spec:
          containers:
            - name: head
              image: raymt:latest
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: raymt:latest
                env:
                  - name: RAYMT_API_KEY
                    valueFrom:
                      secretKeyRef: {name: raymt-api-key, key: key}
                envFrom:
                  - secretRef: {name: raymt-bucket, optional: true}
                  # MLFLOW_TRACKING_URI, for a model such as models:/name@alias
                  - secretRef: {name: raymt-mlflow, optional: true}
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  limits: {cpu: "4", memory: 8Gi}
