# From the top of the repository: docker build -f docker/Dockerfile -t millpond .
FROM rust:1.95-slim-bookworm AS build
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ libsasl2-dev libssl-dev make pkg-config zlib1g-dev
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY benches benches
COPY proto proto
COPY src src
RUN cargo install --locked --path . --features kafka --root /usr/local

FROM debian:bookworm-slim
# The Kerberos library is loaded at run time, and Kafka's client logs in with kinit.
# The certificates are for a KMS or schemas behind https.
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates krb5-user libgssapi-krb5-2 libsasl2-2 \
        libsasl2-modules-gssapi-mit libssl3 tzdata \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /var/lib/millpond --create-home millpond
COPY --from=build /usr/local/bin/millpond /usr/local/bin/
COPY docker/millpond.conf /etc/millpond/flume.conf
USER 10001:10001
ENV MILLPOND_STATE_DIR=/var/lib/millpond
WORKDIR /var/lib/millpond
VOLUME /var/lib/millpond
EXPOSE 4141 41414
ENTRYPOINT ["millpond"]
CMD ["agent", "-c", "/etc/millpond", "-f", "/etc/millpond/flume.conf", "--monitor", "41414"]
