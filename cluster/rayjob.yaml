# kubectl apply -f cluster/rayjob.yaml    (KubeRay 1.6 or later)
#
# Set the image to your build of cluster/Dockerfile, and the bucket to your own. The nodes share no
# disk. Give the pods a role that may use the bucket, or else its keys:
#
#   kubectl create secret generic raymt-bucket --from-env-file=FILE   # AWS_ACCESS_KEY_ID and so on
#   kubectl create configmap raymt-configs --from-file=configs/multi30k
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: raymt
spec:
  entrypoint: >-
    raymt train /configs/joint.yaml
    output=s3://YOUR_BUCKET/runs/joint data.root=s3://YOUR_BUCKET/multi30k
    cluster.device=cuda cluster.workers=8 cluster.min_workers=4 cluster.wait=900
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "300"}
  backoffLimit: 3 # a lost head gets a new cluster, where the same command resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # it prepares the data and scores the model, and no more
      template:
        spec:
          containers:
            - name: head
              image: raymt:latest
              envFrom:
                - secretRef: &bucket {name: raymt-bucket, optional: true}
                # MLFLOW_TRACKING_URI, and a user name and password if it needs them
                - secretRef: {name: raymt-mlflow, optional: true}
              resources:
                limits: {cpu: "8", memory: 32Gi}
              volumeMounts:
                - {name: configs, mountPath: /configs}
          volumes:
            - {name: configs, configMap: {name: raymt-configs}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: raymt:latest
                envFrom:
                  - secretRef: *bucket
                resources:
                  limits: {cpu: "16", memory: 128Gi, nvidia.com/gpu: "4"}
