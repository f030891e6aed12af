ARG GO_IMAGE=golang:1.26-trixie
# Guests run in this image too, and most programs that people ship expect glibc.
ARG BASE_IMAGE=debian:trixie-slim

FROM ${GO_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/sublet ./cmd/sublet

FROM ${BASE_IMAGE}
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/sublet /usr/local/bin/
COPY examples /usr/share/sublet/examples
ENV SUBLET_HOME=/var/lib/sublet
CMD ["sublet", "--help"]
