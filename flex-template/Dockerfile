# One image for the template's launcher and for its workers. Build it from the project's folder.
ARG PYTHON=3.11
ARG BEAM=2.79.0

FROM python:${PYTHON} AS wheel
COPY pyproject.toml setup.py MANIFEST.in README.md /source/
COPY beam_tfrecord /source/beam_tfrecord
COPY transforms /source/transforms
COPY pipelines /source/pipelines
RUN pip wheel --no-deps --wheel-dir /wheel /source

FROM apache/beam_python${PYTHON}_sdk:${BEAM}
ARG BEAM
COPY --from=gcr.io/dataflow-templates-base/python311-template-launcher-base:latest \
  /opt/google/dataflow/python_template_launcher /opt/google/dataflow/python_template_launcher
COPY --from=wheel /wheel /wheel
RUN pip install --no-cache-dir "apache-beam==${BEAM}" "$(echo /wheel/*.whl)[gcp,aws,avro,delta]"
COPY flex-template/main.py /template/main.py
ENV FLEX_TEMPLATE_PYTHON_PY_FILE=/template/main.py
# The entry point stays Beam's, which workers need. Dataflow starts the launcher by its path.
