#!/usr/bin/env bash
# Runs the engine's and the layer's tests on the newest torch that pip can install.
#
# The extension does not link libtorch, so the one that is built in the checkout serves.
set -euo pipefail
cd "$(dirname "$0")/.."

env=$(mktemp -d)
trap 'rm -rf "$env"' EXIT
python3 -m venv "$env"
"$env/bin/pip" install --quiet --no-compile --upgrade torch numpy pillow scipy setuptools pytest
"$env/bin/python" -c 'import torch; print("The newest torch is", torch.__version__)'
PYTHONPATH=$PWD "$env/bin/python" -m pytest -q -p no:cacheprovider tests/taylor tests/layer
