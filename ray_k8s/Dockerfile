# The image of every pod. Build it from the repository's root:
#   docker build -f ray_k8s/Dockerfile -t REGISTRY/mallam:TAG .
#
# The devel image has nvcc, which DeepSpeed looks for, and its CUDA must be the one that torch was built for.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

# Triton and torch.compile need a compiler and Python's headers; NCCL needs the verbs libraries for RDMA.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        build-essential ca-certificates ibverbs-providers libibverbs1 librdmacm1 python3-dev python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

# The largest layer comes first, so that a change of the code does not fetch it again.
COPY constraints.txt /opt/mallam/
RUN pip install -c /opt/mallam/constraints.txt torch

# `remote` has the clients for S3, GCS and Azure. KubeRay submits jobs through the dashboard, in Ray's `default` extra.
COPY . /opt/mallam
RUN pip install -c /opt/mallam/constraints.txt "/opt/mallam[remote]" "ray[default]"

# mosaicml-streaming pins an older transformers. What it really needs is in the `remote` extra.
RUN pip install -c /opt/mallam/constraints.txt --no-deps mosaicml-streaming

# Pods have a read-only root, so compiled kernels are kept in the home folder.
RUN install -d -o 1000 -g 1000 /home/mallam
ENV HOME=/home/mallam NUMBA_CACHE_DIR=/home/mallam/.cache/numba HF_HUB_DISABLE_TELEMETRY=1
USER 1000:1000
WORKDIR /home/mallam
CMD ["mallam", "--help"]
