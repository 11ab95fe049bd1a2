FROM python:3.12-slim AS build
COPY . /source
RUN python -m venv /opt/venv && /opt/venv/bin/pip install --no-cache-dir /source

FROM python:3.12-slim
RUN useradd --create-home --uid 10001 tokenpace
COPY --from=build /opt/venv /opt/venv
COPY docker /opt/tokenpace
ENV PATH=/opt/venv/bin:$PATH PYTHONUNBUFFERED=1
USER 10001
# Mount the folder that holds tokenpace.toml here, and set TOKENPACE_REDIS_URL: the image has no Redis.
WORKDIR /project
CMD ["tokenpace", "worker"]
