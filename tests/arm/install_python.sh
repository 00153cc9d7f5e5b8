#!/bin/sh
# Usage: install_python.sh FOLDER PIP...
# Leaves in FOLDER an aarch64 Python with the tests' packages, which FOLDER/python runs under qemu-user. It needs
# Debian 12's apt, and changes nothing outside FOLDER. A run that is cut short goes on from its last finished step.
set -eu
mkdir -p "$1"
folder=$(realpath "$1")
shift

if [ ! -e "$folder/root/.unpacked" ]; then
    mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial"
    touch "$folder/apt/status"
    apt() {
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
            -o Dir::State="$folder/apt" -o Dir::State::status="$folder/apt/status" -o Dir::Cache="$folder/apt" "$@"
    }
    apt update
    apt install --download-only --yes --no-install-recommends python3.11 libstdc++6
    # Debian's own Python.h looks for a part that belongs to the processor.
    (cd "$folder/apt/archives" && apt download libpython3.11-dev)
    for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done
    touch "$folder/root/.unpacked"
fi

# In a folder of another name, Hypothesis would read the source of every package, for minutes.
if [ ! -e "$folder/site-packages/.installed" ]; then
    set -- "$@" install --quiet --upgrade --target "$folder/site-packages" --only-binary :all: --python-version 3.11 \
        --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64
    # pip would choose torch's dependencies for this machine, and so fetch CUDA.
    "$@" --no-deps torch==2.9.1 torchvision==0.24.1 "$(grep '^timm==' constraints.txt)"
    "$@" --constraint constraints.txt expecttest filelock fsspec huggingface_hub hypothesis jinja2 networkx numpy \
        pillow psutil pytest pyyaml rich safetensors scipy setuptools sympy typer typing_extensions
    touch "$folder/site-packages/.installed"
fi

# The script names itself as the interpreter, so that the processes which tests start are emulated too.
cat > "$folder/python" <<SCRIPT
#!/bin/sh
export PYTHONHOME="$folder/root/usr" PYTHONPATH="\${PYTHONPATH:+\$PYTHONPATH:}$folder/site-packages" PYTHONNOUSERSITE=1
exec qemu-aarch64 -L "$folder/root" -0 "$folder/python" "$folder/root/usr/bin/python3.11" "\$@"
SCRIPT
chmod +x "$folder/python"
