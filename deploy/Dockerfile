FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN cargo build --release --locked --bin aforge

FROM debian:trixie-slim
# A new volume takes its owner and mode from the folder that it is mounted on.
RUN apt-get update \
 && apt-get install -y --no-install-recommends bubblewrap ca-certificates curl git openssl \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 10001 --user-group --create-home aforge \
 && install -d -o aforge -g aforge -m 700 /var/lib/aforge \
 && install -d -o aforge -g aforge /project /keys/worker /keys/prometheus
COPY --from=build /src/target/release/aforge /usr/bin/aforge
USER 10001:10001
ENV AFORGE_HOME=/var/lib/aforge
WORKDIR /project
ENTRYPOINT ["aforge"]
CMD ["--help"]
