# From the repository's root:
#   docker build -f config/Dockerfile -t namegate .
#   docker build -f config/Dockerfile -t namegate-sidecar --target sidecar .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked

FROM debian:bookworm-slim AS base
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/namegate
COPY --from=build /src/target/release/namegate /usr/bin/namegate
ENV NAMEGATE_CONFIG=/etc/namegate/namegate.toml

FROM base AS sidecar
RUN apt-get update && apt-get install -y --no-install-recommends curl jq && rm -rf /var/lib/apt/lists/*
COPY config/sidecar /usr/bin/sidecar
USER 65532:65532
ENTRYPOINT ["sidecar"]

FROM base
USER 65532:65532
ENTRYPOINT ["namegate"]
CMD ["run"]
