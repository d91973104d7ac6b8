# The image that `cargo xtask dist` makes, in one architecture, for those who would rather use an engine:
#   docker build -t localhost/ebpf-proxy:0.2.0 .
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask dist --arch "$(uname -m)"

FROM scratch
COPY --from=build /src/target/package/ebpf-proxy /usr/local/bin/
COPY deploy/image/nsswitch.conf /etc/
COPY LICENSE-APACHE LICENSE-MIT /licenses/
ENV PATH=/usr/local/bin
ENTRYPOINT ["/usr/local/bin/ebpf-proxy"]
