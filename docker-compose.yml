name: kvindex

x-kvindex: &kvindex
  build: .
  restart: unless-stopped

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 12

services:
  valkey:
    image: valkey/valkey:9
    command: [valkey-server, --port, "6379", --bind, 0.0.0.0, --save, "", --maxmemory-policy, noeviction]
    restart: unless-stopped
    healthcheck:
      <<: *often
      test: [CMD, valkey-cli, -p, "6379", ping]

  tokenizer:
    <<: *kvindex
    command:
      - tokenizer-server
      - --socket=/run/kvindex/tokenizer.sock
      - --tokenizer=demo=HuggingFaceTB/SmolLM2-135M-Instruct
    volumes:
      - socket:/run/kvindex
      - tokenizers:/var/lib/kvindex
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import socket; socket.socket(socket.AF_UNIX).connect('/run/kvindex/tokenizer.sock')"]

  kvindex:
    <<: *kvindex
    command:
      - serve
      - --host=0.0.0.0
      - --port=8080
      - --zmq-bind=tcp://*:5557
      - --store=valkey://valkey:6379
      - --tokenizer-socket=/run/kvindex/tokenizer.sock
      - --tokenizer=demo=HuggingFaceTB/SmolLM2-135M-Instruct
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - socket:/run/kvindex
    depends_on:
      valkey: {condition: service_healthy}
      tokenizer: {condition: service_healthy}
    healthcheck:
      <<: *often
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8080/readyz', trust_env=False).raise_for_status()"]

  fleet:
    <<: *kvindex
    command: [demo, "--url=http://kvindex:8080", "--events=tcp://kvindex:5557"]
    depends_on:
      kvindex: {condition: service_healthy}
    healthcheck:
      <<: *often
      test:
        - CMD
        - python
        - -c
        - >-
          import httpx; pods = httpx.get('http://kvindex:8080/v1/pods', trust_env=False).json()['pods'];
          assert any(pod['model'] == 'demo' and pod['state'] != 'down' for pod in pods)

  vllm:
    profiles: [vllm]
    image: vllm/vllm-openai:latest
    command:
      - HuggingFaceTB/SmolLM2-135M-Instruct
      - --enable-prefix-caching
      - --enable-prompt-tokens-details
      - --kv-events-config
      - >-
        {"enable_kv_cache_events": true, "publisher": "zmq", "endpoint": "tcp://kvindex:5557",
        "topic": "kv@vllm:8000@HuggingFaceTB/SmolLM2-135M-Instruct"}
    ipc: host
    ports:
      - 127.0.0.1:8000:8000
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
    depends_on:
      kvindex: {condition: service_healthy}
    healthcheck:
      <<: *often
      start_period: 5m
      test: [CMD, python3, -c, "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/health')"]

volumes:
  socket:
  tokenizers:
