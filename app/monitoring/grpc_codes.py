"""How a gRPC call is told in HTTP's terms, in which all requests are counted."""

GRPC = "gRPC"
"""What stands for the method of such a call."""
GRPC_CODES = {
    200: "OK",
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    408: "DEADLINE_EXCEEDED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    503: "UNAVAILABLE",
}
"""The name of the gRPC code for each status. Any other is INTERNAL."""
