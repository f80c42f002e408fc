"""Compiles each kernel's source that the tests do not, and fails on a register spill."""

import sys

from tsr_cutlass._cli import precompile
from tsr_cutlass._gemm.backends import inspection
from tsr_cutlass._linalg import substitute
from tsr_cutlass._nearest import kernels as nearest
from tsr_cutlass._runtime.jit import build

# Each is another build's source with other template arguments. The release check compiles them.
VARIANTS = {
    *("first_pass_sm90_128x128", "first_pass_sm80_128x128"),
    *("fp32_kk", "fp32_mk", "fp32_mn"),
    *("cast_nearest", "cast_stochastic_any_type"),
    *("bf16_sm90_any_type", "attention_64_fp16", "attention_128_bf16", "convolution_64"),
    *("search_sm80", "search_pass_sm80"),
}
# test_inspect_needs_no_gpu compiles these with an epilogue, and allows no spill either.
TESTED = {"first_pass_sm90_128x256", "split_sm90", "finish"}


def main() -> None:
    targets = (inspection.target_for("sm_90", backend) for backend in ("sm90", "sm80"))
    builds = [x for target in targets for x in precompile._builds(target, [], ["float32"])]
    builds = [x for x in builds if x.name not in VARIANTS | TESTED]
    # Unlike Hopper, older GPUs allow only 48 KiB of static shared memory.
    ampere = inspection.target_for("sm_86", "auto")
    builds += [substitute.kernel(ampere).build, *nearest.builds(ampere)]
    folders = build.ensure(builds, this_compiler=True)
    spilled = [x.name for x, folder in folders.items() if inspection.describe(folder).spill_bytes]
    if spilled:
        sys.exit(f"registers spill in {', '.join(spilled)}")


if __name__ == "__main__":
    main()
