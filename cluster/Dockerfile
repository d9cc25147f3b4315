# From the repository's root: docker build -f cluster/Dockerfile -t raymt .
# The CUDA toolkit and g++ are here so that DeepSpeed can build its optimisers on first use.
FROM nvidia/cuda:13.2.1-devel-ubuntu24.04

# KubeRay's health probes need wget. The autoscaler sets up new nodes with ssh and rsync.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openssh-client python3-venv rsync wget \
    && rm -rf /var/lib/apt/lists/*

# Ubuntu 24.04 has Python 3.12, so uv installs the required version, with the headers that Triton needs.
WORKDIR /opt/raymt
COPY .python-version ./
RUN python3 -m venv /tmp/uv \
    && /tmp/uv/bin/pip install --no-cache-dir uv==0.14.1 \
    && UV_PYTHON_INSTALL_DIR=/opt/python /tmp/uv/bin/uv venv --no-cache --seed \
        --python "$(cat .python-version)" /opt/venv \
    && rm -rf /tmp/uv \
    && echo "PATH=/opt/venv/bin:$PATH" >/etc/profile.d/raymt.sh
ENV PATH=/opt/venv/bin:$PATH RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none

COPY pyproject.toml constraints.txt README.md ./
COPY raymt raymt
# The extras let the image use S3, and serve a model or an export. boto3 is for the autoscaler on AWS.
# hadolint ignore=DL3013
RUN pip install --no-cache-dir -c constraints.txt '.[export,s3,serve]' boto3

# The image's own user. A shared file system must let uid 1000 write.
USER 1000
WORKDIR /home/ubuntu
