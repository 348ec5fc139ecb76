# Any base will do that has Python 3.11 or 3.12 with venv, libpython, and glibc 2.35 or later.
ARG BASE=python:3.12-slim-bookworm

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
RUN python3 -m venv /opt/venv
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gateway gateway
COPY model_repository model_repository
RUN /opt/venv/bin/pip install --constraint constraints.txt '.[otel]'

FROM build AS build-cpu-triton
# An index with torch's CPU build saves several GB of CUDA.
ARG PIP_EXTRA_INDEX_URL
RUN /opt/venv/bin/pip install --constraint constraints.txt '.[demo]'

FROM ${BASE} AS runtime
RUN useradd --create-home --uid 10001 gateway \
    && install --directory --owner gateway /home/gateway/.cache /home/gateway/.cache/huggingface
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
WORKDIR /home/gateway
ENTRYPOINT ["triton-gateway"]

FROM runtime AS cpu-triton
COPY --from=build-cpu-triton /opt/venv /opt/venv
ENV GATEWAY_CPU_HOST=0.0.0.0
EXPOSE 8001
# Triton listens only once its model has loaded, which the first time includes a download.
HEALTHCHECK --interval=5s --start-period=10m CMD ["python3", "-c", \
    "import socket; socket.create_connection(('127.0.0.1', 8001), 3)"]
CMD ["cpu-triton"]

# Last, so that a plain build makes it.
FROM runtime AS gateway
COPY --from=build /opt/venv /opt/venv
ENV GATEWAY_HOST=0.0.0.0
EXPOSE 8080
HEALTHCHECK --interval=5s --start-period=10m CMD ["python3", "-c", \
    "import http.client, os, ssl, sys; \
    port = os.environ.get('GATEWAY_PORT', ''); \
    place = '127.0.0.1', int(port) if port.isdigit() else 8080; \
    gateway = http.client.HTTPSConnection(*place, timeout=3, context=ssl._create_unverified_context()) \
        if os.environ.get('GATEWAY_TLS_CERT') else http.client.HTTPConnection(*place, timeout=3); \
    gateway.request('GET', '/health'); \
    sys.exit(gateway.getresponse().status != 200)"]
CMD ["serve"]
