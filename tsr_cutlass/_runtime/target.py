"""The machine that a call is planned for."""

import functools
from dataclasses import dataclass

from .. import _gpus
from ..errors import DeviceError

AMPERE, HOPPER = 80, 90  # compute capabilities
H100_SMS = 132

# The most shared memory that one block may have, in KiB, from the CUDA programming guide.
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_LEAST_SHARED_KIB = 99
_BEST_SHARE = 0.9  # of the Tensor Cores' peak, which no kernel passes


@dataclass(frozen=True, eq=False)
class Target:
    """A GPU, as far as building and planning go. `of` makes each once, so caches use its id."""

    capability: int
    family: str  # sm90 or sm80: which kernels run
    sms: int = H100_SMS
    name: str = ""

    @classmethod
    @functools.cache
    def of(cls, capability: int, backend: str, sms: int = H100_SMS, name: str = "") -> "Target":
        what = name or f"sm_{capability}"
        if capability < AMPERE:
            raise DeviceError(
                f"{what} has compute capability {capability / 10}, but the kernels need 8.0 "
                '(Ampere) or later: use backend="numpy" on host arrays'
            )
        if backend == "sm90" and capability != HOPPER:
            raise DeviceError(f'backend="sm90" needs a Hopper GPU, not {what}: use backend="auto"')
        family = "sm90" if capability == HOPPER and backend != "sm80" else "sm80"
        return cls(capability, family, sms, name)

    @property
    def arch(self) -> str:
        return "sm_90a" if self.capability == HOPPER else f"sm_{self.capability}"

    @functools.cached_property
    def shared_bytes(self) -> int:
        """The most that one block may have."""
        return 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    @functools.cached_property
    def peaks(self) -> _gpus.Peaks:
        return _gpus.peaks_of(self.capability, self.name)

    @functools.cached_property
    def speed(self) -> _gpus.Peaks:
        """Its peaks over an H100's. Cost models scale what was measured there by these."""
        return _gpus.Peaks(*(own / h100 for own, h100 in zip(self.peaks, _gpus.H100, strict=True)))

    @functools.cached_property
    def fp16_limit(self) -> float:
        """The FLOP/s that an SM's Tensor Cores allow. A kernel that an H100 runs below this rate is
        bound by its other instructions, so it keeps its speed."""
        return _BEST_SHARE * _gpus.CLOCK * self.peaks.fp16

    def bandwidth(self, rate: float) -> float:
        """The whole GPU's bytes/s, in a kernel that moves `rate` in each SM of an H100."""
        return self.sms * rate * self.speed.memory
