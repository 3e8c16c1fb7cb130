# cohort with pip's PyTorch, for clusters. See docs/installing.md.
# The toolkit's major version must be that of PyTorch's CUDA.
ARG BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${BASE}

COPY apt-packages.txt /tmp/
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/apt-packages.txt \
    apt-get install -y --no-install-recommends ca-certificates python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:${PATH}

ARG TORCH=2.16.0
RUN pip install --no-cache-dir "torch==${TORCH}"

ARG COHORT_BUILD=cuda
RUN --mount=target=/source pip install --no-cache-dir /source && cohort --version

WORKDIR /project
CMD ["cohort", "--help"]
