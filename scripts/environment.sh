# Sourced by the other scripts. Makes .venv, and defines $root, $python, $cuda and `provide`.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
python=$root/.venv/bin/python
unset PYTHONDONTWRITEBYTECODE # nothing is compiled at install, so each process would compile PyTorch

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

# Runs a module, unless it has already succeeded with these arguments and this pyproject.toml.
once() {
  local stamp
  stamp=$root/.venv/provided-$({ echo "$root $*" && cat "$root/pyproject.toml"; } | cksum | tr ' ' -)
  if [[ ! -e $stamp ]]; then
    echo "Running $*" >&2
    (cd "$root" && "$python" -m "$@" --quiet >&2)
    touch "$stamp"
  fi
}

provide() {
  once uv pip install --python "$python" "$@"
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

provide_tests() {
  if has_gpu; then
    local frameworks=(torch "cupy-cuda${cuda}x" "jax[cuda$cuda]")
    ((cuda >= 13)) || frameworks+=(torch==2.10.0) # PyPI's later ones are built for CUDA 13
  else
    # The exact version lets pip take a CPU build, where its settings offer one. uv ignores those.
    local frameworks=(torch==2.13.0 jax)
    once pip install --no-compile --no-deps "${frameworks[0]}"
  fi
  provide --editable '.[test]' "${frameworks[@]}" flax transformers
}

export PIP_DISABLE_PIP_VERSION_CHECK=1
"$python" -c 'import pip' 2>/dev/null || make_venv
once pip install 'uv>=0.8'
provide --editable .
cuda=$("$python" -c 'from tsr_cutlass._runtime.jit import toolchain; print(min(toolchain.driver_major() or 13, 13))')
((cuda >= 13)) || provide --editable '.[cu12]'
