# Sourced by the other scripts. Makes .venv, and defines $root, $python, $cuda and `provide`.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python

make_venv() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      "$candidate" -m venv --clear "$root/.venv" >&2
      return
    fi
  done
  echo "tsr_cutlass needs Python 3.11 or later: install it, or name it in PYTHON" >&2
  return 1
}

# Runs pip install, unless it has already succeeded with these arguments and this pyproject.toml.
provide() {
  local stamp
  stamp=$root/.venv/provided-$({ echo "$root $*" && cat "$root/pyproject.toml"; } | cksum | tr ' ' -)
  if [[ ! -e $stamp ]]; then
    echo "Installing into $root/.venv: $*" >&2
    (cd "$root" && "$python" -m pip install --quiet --no-compile --disable-pip-version-check "$@" >&2)
    touch "$stamp"
  fi
}

has_gpu() {
  "$python" -c 'from tsr_cutlass._runtime import driver; exit(not driver.device_count())' 2>/dev/null
}

# The system's nvcc if it will do, or else NVIDIA's wheels, which hold one for CUDA 13 alone.
# Arguments are further requirements for those.
provide_compiler() {
  if ((cuda >= 13)) && ! "$python" -c 'from tsr_cutlass._runtime.jit import toolchain; toolchain.find()' 2>/dev/null; then
    provide --editable '.[nvcc]' "$@"
  fi
}

"$python" -c 'import pip' 2>/dev/null || make_venv
provide --editable .
cuda=$("$python" -c 'from tsr_cutlass._runtime.jit import toolchain; print(min(toolchain.driver_major() or 13, 13))')
((cuda >= 13)) || provide --editable '.[cu12]'
