FROM golang:1.27 AS build
WORKDIR /source
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -ldflags=-s -o /kvindex-epp ./cmd/kvindex-epp

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /kvindex-epp /
USER 10001
ENTRYPOINT ["/kvindex-epp"]
