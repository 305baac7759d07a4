# Targets: operator, runtime-cpu, runtime-cuda. See docs/kubernetes.md.
ARG BASE=python:3.11-slim

FROM ${BASE} AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1 USER=specdecode
RUN useradd --uid 65532 --user-group --create-home specdecode

# Dependencies are listed apart from the source, so that their layers outlive edits to it.
FROM base AS requirements
WORKDIR /src
COPY pyproject.toml scripts/requirements.py ./
RUN python requirements.py operator >operator.txt \
 && python requirements.py torch >torch.txt \
 && python requirements.py runtime >runtime.txt \
 && python requirements.py runtime cuda >cuda.txt


FROM base AS operator-wheel
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY control control
COPY operator operator
RUN SPECDECODE_OPERATOR_ONLY=true pip wheel --no-deps --wheel-dir /dist .

FROM base AS runtime-wheel
RUN apt-get update \
 && apt-get install -y --no-install-recommends g++ \
 && rm -rf /var/lib/apt/lists/*
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY control control
COPY kernels kernels
COPY runtime runtime
# The operator is left empty, so that an edit to it gives pods no new image.
RUN mkdir -p operator/specdecode_operator && pip wheel --no-deps --wheel-dir /dist .


FROM base AS operator
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
COPY --from=requirements /src/operator.txt /opt/specdecode/
RUN pip install -r /opt/specdecode/operator.txt
COPY --from=operator-wheel /dist /opt/specdecode/
RUN pip install --no-deps /opt/specdecode/*.whl
USER 65532:65532
ENTRYPOINT ["specdecode-operator"]

FROM base AS runtime-cpu
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
# PyTorch's CPU wheel index. PyPI's torch for x86-64 also works, with gigabytes of CUDA libraries.
ARG TORCH_INDEX_URL
COPY --from=requirements /src/torch.txt /src/runtime.txt /opt/specdecode/
RUN pip install --no-deps ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} -r /opt/specdecode/torch.txt \
 && pip install -r /opt/specdecode/runtime.txt
COPY --from=runtime-wheel /dist /opt/specdecode/
RUN pip install --no-deps /opt/specdecode/*.whl
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["specdecode"]

# PyPI's torch brings the CUDA libraries, and NVIDIA's container runtime mounts the driver.
FROM base AS runtime-cuda
ARG PIP_NO_INDEX=0
ARG PIP_FIND_LINKS
COPY --from=requirements /src/cuda.txt /opt/specdecode/
RUN pip install -r /opt/specdecode/cuda.txt
COPY --from=runtime-wheel /dist /opt/specdecode/
RUN pip install --no-deps /opt/specdecode/*.whl
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["specdecode"]
