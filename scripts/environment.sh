# Sourced by the other scripts: enters the checkout and its own Python environment, made on first use.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export UV_SYSTEM_CERTS=1 # as pip does, so that a private package mirror works
unset PYTHONDONTWRITEBYTECODE # without bytecode, every import of PyTorch takes three times as long

if [ ! -x .venv/bin/uv ]; then
  echo "Making a Python environment in .venv."
  "${PYTHON:-python3}" -m venv .venv
  .venv/bin/python -m pip install --quiet --disable-pip-version-check uv
fi
export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"

# Builds the package, and meanwhile installs the given extras and what further arguments ask of `uv pip install`.
# KILN_NATIVE, KILN_TESTS and KILN_WERROR go to CMake. The build folder is kept, so nothing is compiled twice.
install_kiln() {
  local extras=$1 settings=(-Cbuild-dir=build/package) option
  shift
  for option in KILN_NATIVE KILN_TESTS KILN_WERROR; do settings+=("-Ccmake.define.$option=${!option:-OFF}"); done
  echo "Installing the dependencies and building Kiln. The first time takes several minutes."
  uv pip install --quiet --group build
  uv pip install --quiet --requirements pyproject.toml --extra "$extras" "$@" &
  local installer=$!
  rm -rf build/dist
  CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(getconf _NPROCESSORS_ONLN)} NINJA_STATUS='[%f/%t, %es] ' \
    uv build --wheel --no-build-isolation --out-dir build/dist "${settings[@]}"
  wait $installer
  uv pip install --quiet --no-deps --reinstall build/dist/*.whl
}

# Builds a wheel for the Python in the environment $1, in the build folder $2, into $3. If the folder holds a build for
# another Python, only the bindings compile again.
build_wheel_for() (
  local record=$2/.skbuild-info.json # by which scikit-build-core would see another environment, and start afresh
  trap 'rm -f "$record"' EXIT
  rm -rf "$record" "$3"
  uv pip install --quiet --python "$1" --group build
  CMAKE_EXECUTABLE=$VIRTUAL_ENV/bin/cmake NINJA_STATUS='[%f/%t, %es] ' \
    uv build --wheel --python "$1" --no-build-isolation "-Cbuild-dir=$2" --out-dir "$3"
)
