# One file for the three images: --build-arg ACCELERATOR=cpu, tpu or cuda. scripts/build_image.sh does that.
# CUDA's libraries come as Python packages, and its driver from the node.
FROM python:3.12-slim-bookworm

ARG ACCELERATOR=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1

# The CPU kernel is compiled on first use, for the CPU that it finds. Debian drops old versions, so none is pinned.
# hadolint ignore=DL3008
RUN if [ "$ACCELERATOR" = cpu ]; then \
        apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*; \
    fi \
    && useradd --create-home --uid 1000 maxmoe

# This layer is rebuilt only when the pins change.
WORKDIR /src
COPY pyproject.toml constraints.txt docker/install_dependencies.sh ./
RUN ./install_dependencies.sh "$ACCELERATOR"

COPY README.md LICENSE ./
COPY configs configs
COPY maxmoe maxmoe
RUN python -m pip install --no-deps .

# Where GKE mounts NVIDIA's driver.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000
WORKDIR /home/maxmoe
CMD ["python", "-m", "maxmoe.train", "smoke.yml"]
