# Build from the project's folder, with the runtime's wheel in dist/ and the converted model in served/.
FROM python:3.13-slim

COPY dist/normopt_runtime-*.whl /tmp/
RUN pip install --no-cache-dir --only-binary=:all: /tmp/normopt_runtime-*.whl "pillow~=13.0" "gunicorn~=27.0"

WORKDIR /app
COPY --chmod=444 examples/serve/app.py examples/serve/gunicorn.conf.py served/model.normopt ./

USER 65534:65534
EXPOSE 8000
CMD ["gunicorn", "--bind", "0.0.0.0:8000", "app:application"]
