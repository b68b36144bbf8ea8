# From the repository's root:
#   docker build -f deploy/Dockerfile -t graft .
#   docker build -f deploy/Dockerfile -t graft-gpu --target gpu .
FROM python:3.12-slim-bookworm AS tools
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
       g++ libfmt-dev nlohmann-json3-dev libxxhash-dev libpcre2-dev \
    && rm -rf /var/lib/apt/lists/* \
    && python -m venv /opt/graft

FROM tools AS build
COPY . /source
RUN /opt/graft/bin/pip install --no-cache-dir /source

# Kernels from CUDA 12 run on drivers from 525 on, and those from CUDA 13 would need 580.
FROM tools AS build-gpu
COPY --from=nvidia/cuda:12.9.1-devel-ubuntu22.04 /usr/local/cuda-12.9 /usr/local/cuda
ENV PATH=/usr/local/cuda/bin:$PATH
COPY . /source
RUN /opt/graft/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm AS runtime
RUN useradd --uid 10001 --create-home graft && install -d -o graft /cache
# Downloads and fitted channel scales both go under XDG_CACHE_HOME.
ENV PATH=/opt/graft/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["graft", "serve"]

# NVIDIA's container runtime brings the driver, which is all that graft needs of CUDA.
FROM runtime AS gpu
COPY --from=build-gpu /opt/graft /opt/graft
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility GRAFT_DEVICE=cuda

FROM runtime AS cpu
COPY --from=build /opt/graft /opt/graft
