# The server alone: no torch and no MuJoCo. docs/deployment.md shows how to run it.
FROM python:3.14-slim AS build
COPY . /src
RUN python -m venv /opt/uwcql
RUN /opt/uwcql/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.14-slim
COPY --from=build /opt/uwcql /opt/uwcql
ENV PATH=/opt/uwcql/bin:$PATH
ENV ORT_DISABLE_TELEMETRY=1
ENV UWCQL_POLICY=/models/policy.onnx
# Every interface of the container; `docker run --publish` decides who can reach it.
# The server then insists on a token, TLS, or UWCQL_INSECURE=1.
ENV UWCQL_HOST=0.0.0.0
ENV UWCQL_METRICS_HOST=0.0.0.0
ENV UWCQL_HEALTH_PORT=50052
USER 10001:10001
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=10s --timeout=8s --start-period=10s CMD ["uwcql", "health"]
ENTRYPOINT ["uwcql", "serve"]
