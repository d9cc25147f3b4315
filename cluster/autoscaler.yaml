# Spot GPU nodes on AWS, which come when a run asks for them. Fill in what is in capitals.
#
#   ray up cluster/autoscaler.yaml
#   ray dashboard cluster/autoscaler.yaml    # an SSH tunnel for `ray job submit`
#
# Give the run cluster.device=cuda, since there is no GPU to see at first, and cluster.wait=900.
# The nodes share no disk, so give it a bucket too: output=s3://YOUR_BUCKET/runs/joint and data.root.
#
# The container's CUDA 13 needs an NVIDIA driver of 580 or later on the host, and Ray's default
# machine image is an Ubuntu 18.04 one. Use AWS's Deep Learning Base OSS Nvidia Driver GPU AMI
# (Ubuntu 24.04), which has Docker and NVIDIA's container toolkit too. This prints its id:
#
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text --name \
#     /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
cluster_name: raymt
auth_mode: token
max_workers: 4
idle_timeout_minutes: 30

provider: {type: aws, region: us-west-2}
auth: {ssh_user: ubuntu}

docker:
  image: YOUR_BUILD_OF_THE_DOCKERFILE
  container_name: raymt
  run_options: [--ulimit nofile=65536:65536]

setup_commands: []
head_setup_commands: []
cluster_synced_files: []

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image THE_ID_OF_THAT_AMI
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}]
      # Its role must be allowed to use the bucket and, as Ray's own head role is, to start nodes.
      IamInstanceProfile: {Arn: THE_ARN_OF_THE_HEADS_INSTANCE_PROFILE}
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: g5.12xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      BlockDeviceMappings: *disk
      IamInstanceProfile: {Arn: THE_ARN_OF_A_PROFILE_THAT_MAY_USE_THE_BUCKET}

# These run in the cluster's own containers, where a repeated `ray up` must first end the old Ray.
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
