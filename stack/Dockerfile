FROM python:3.11.13-slim-bookworm AS services
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/src/constraints.txt PYTHONUNBUFFERED=1
WORKDIR /src
COPY . .
# A new named volume takes its owner from /work.
RUN pip install ".[mlflow,tensorboard,s3,ui]" boto3 psycopg2-binary \
    && useradd --create-home --uid 1000 hookline \
    && install -d -o hookline /work /home/hookline/stack \
    && cp stack/*.py /home/hookline/stack
USER hookline
WORKDIR /home/hookline

# Only the demo needs torch, which is most of the size.
FROM services AS demo
USER root
RUN pip install "/src[demo]"
USER hookline
