# From the top of the checkout: docker build -f docker/Dockerfile -t weir .
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags="-s -w" -o /image/weir ./cmd/weir && mkdir -p /writable/data

# The program holds its presets, dashboard and time zones, and needs only certificates beside it.
FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /image/weir /weir
COPY --from=build --chown=65532:65532 /writable/ /
USER 65532:65532
ENV WEIR_DATA=/data WEIR_HTTP=:8480
EXPOSE 8480
ENTRYPOINT ["/weir"]
CMD ["serve"]
