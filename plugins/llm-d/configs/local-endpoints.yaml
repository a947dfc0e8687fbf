# ADDRESS:PORT must be the pod's name in kvindex.
endpoints:
  - {name: first, address: 127.0.0.1, port: "8000"}
  - {name: second, address: 127.0.0.1, port: "8001"}
