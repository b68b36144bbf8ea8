# From the repository's root: docker build -f deploy/Dockerfile -t graft .
FROM python:3.12-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libfmt-dev nlohmann-json3-dev libxxhash-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
ENV CMAKE_ARGS=-DGRAFT_LINK_FMT=OFF
RUN python -m venv /opt/graft && /opt/graft/bin/pip install --no-cache-dir /source

FROM python:3.12-slim-bookworm
RUN useradd --uid 10001 --create-home graft && install -d -o graft /cache
COPY --from=build /opt/graft /opt/graft
# Downloads and fitted channel scales both go under XDG_CACHE_HOME.
ENV PATH=/opt/graft/bin:$PATH XDG_CACHE_HOME=/cache
USER 10001
EXPOSE 8000
ENTRYPOINT ["graft", "serve"]
