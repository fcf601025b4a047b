# ibsync with verbs (InfiniBand, RoCE and EFA), CUDA, and what an MPIJob needs. From the repository:
#
#   docker build -f examples/docker/Dockerfile -t ibsync:0.1.0 .
#
# torch's wheel brings the CUDA libraries, and the container runtime the driver. Debian's packages
# are pinned to their upstream versions, as the archive keeps only the latest fix of each.
FROM debian:12.11-slim AS build
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      'g++=4:12.2.*' 'libibverbs-dev=44.0-*' 'librdmacm-dev=44.0-*' \
      'python3-dev=3.11.*' 'python3-venv=3.11.*' \
 && rm -rf /var/lib/apt/lists/*

# The versions that the tests run with. torch comes first, so that its layer is kept.
COPY requirements-dev.txt /src/
RUN python3 -m venv /opt/ibsync \
 && /opt/ibsync/bin/pip install --no-cache-dir -c /src/requirements-dev.txt \
      torch==2.13.0 cupy-cuda13x==14.2.0
COPY pyproject.toml setup.py README.md /src/
COPY ibsync /src/ibsync
COPY solvers /src/solvers
RUN IBSYNC_VERBS=1 PIP_CONSTRAINT=/src/requirements-dev.txt \
    /opt/ibsync/bin/pip install --no-cache-dir '/src[all]'

FROM debian:12.11-slim
ARG DEBIAN_FRONTEND=noninteractive
RUN apt-get update \
 && apt-get install -y --no-install-recommends \
      'ca-certificates=20*' 'ibverbs-providers=44.0-*' 'librdmacm1=44.0-*' \
      'openmpi-bin=4.1.4-*' 'openssh-server=1:9.2p1-*' 'python3=3.11.*' \
 && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_*
COPY --from=build /opt/ibsync /opt/ibsync

# An ssh session does not get the image's PATH. The MPI Operator mounts a job's own keys with modes
# that sshd would refuse, and each pod makes its host key anew.
RUN ln -s /opt/ibsync/bin/ib-train /opt/ibsync/bin/ibsync /usr/local/bin/ \
 && mkdir -p /run/sshd \
 && echo 'StrictModes no' > /etc/ssh/sshd_config.d/mpi.conf \
 && printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\n' > /etc/ssh/ssh_config.d/mpi.conf
ENV PATH=/opt/ibsync/bin:$PATH
CMD ["ibsync", "doctor"]
