# Sourced by the other scripts: enters the checkout and its own Python environment, made on first use.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export UV_SYSTEM_CERTS=1 # as pip does, so that a private package mirror works
unset PYTHONDONTWRITEBYTECODE # without bytecode, every import of PyTorch takes three times as long

if [ ! -x .venv/bin/uv ]; then
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"

# Builds and installs the package with the given extras, and passes further arguments to the installer.
# The build folder is kept, so a second run compiles only what has changed.
install_kiln() {
  local extras=$1
  shift
  echo "Installing the dependencies and building Kiln. The first time takes several minutes."
  uv pip install --quiet --group build
  uv pip install --quiet --no-build-isolation-package torchkiln --reinstall-package torchkiln \
    --config-settings-package torchkiln:build-dir=build/package "$@" ".[$extras]"
}
