FROM python:3.13-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md LICENSE ./
COPY kvindex kvindex
COPY app app
COPY indexer indexer
COPY tokenization tokenization
RUN python -m venv /opt/kvindex && /opt/kvindex/bin/pip install --no-cache-dir '.[otel,tiktoken]'

FROM python:3.13-slim
COPY --from=build /opt/kvindex /opt/kvindex
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home kvindex && install -d -o kvindex /run/kvindex /var/lib/kvindex
ENV PATH=/opt/kvindex/bin:$PATH KVINDEX_CORE=compiled HF_HOME=/var/lib/kvindex/huggingface
USER 10001
# This fails the build if the core was not compiled.
RUN kvindex --version
EXPOSE 8080 5557
ENTRYPOINT ["kvindex"]
CMD ["serve", "--host", "0.0.0.0", "--zmq-bind", "tcp://*:5557"]
