FROM python:3.13-slim AS build
RUN python -m venv /opt/gateway
WORKDIR /src
COPY requirements/gateway.txt requirements/
RUN /opt/gateway/bin/pip install --no-cache-dir --no-deps --requirement requirements/gateway.txt
COPY pyproject.toml README.md LICENSE ./
COPY gateway gateway
RUN /opt/gateway/bin/pip install --no-cache-dir --no-deps .

FROM python:3.13-slim
# A new volume takes its owner from the folder that it is mounted over.
RUN useradd --uid 10001 --create-home gateway \
    && install --directory --owner gateway /var/cache/huggingface
COPY --from=build /opt/gateway /opt/gateway
ENV PATH=/opt/gateway/bin:$PATH \
    HF_HOME=/var/cache/huggingface \
    PYTHONUNBUFFERED=1
USER 10001
# Commands read ./config.yaml: mount a folder here.
WORKDIR /etc/gateway
EXPOSE 4000
# http.client, unlike urllib, does not send this through HTTP_PROXY.
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 4000); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["gateway"]
CMD ["serve", "--host", "0.0.0.0", "--port", "4000"]
