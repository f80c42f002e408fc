"""A program that is loaded on a GPU. Its arguments are packed once, and bound in each call."""

import functools
import struct
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from . import abi, launch
from .binding import Binding
from .driver import Gpu, check
from .layout import round_up
from .program import Kernel, Program, TiledMap
from .tensor_maps import Encoded, TensorMaps
from .workspace import symbol

_WORD = 8
_Form = tuple[Kernel, Any, int, int]  # of a launch: its kernel, params type, map count and cluster


class _Launcher:
    """What all programs with the same kernels share.

    Its binding holds the address of each tensor map's array, and then each launch's
    configuration and parameters.
    """

    def __init__(self, gpu: Gpu, addresses: int, numbers: int, forms: Sequence[_Form]) -> None:
        launch.load([kernel for kernel, *_ in forms])
        map_count = sum(maps for _, _, maps, _ in forms)
        size = _WORD * map_count
        symbols, starts = list(range(0, size, _WORD)), []
        for _, params, _, _ in forms:
            for shape in abi.shape_of(launch.Config), abi.shape_of(params):
                starts.append(size)
                symbols += [size + offset for offset in shape.late]
                size += round_up(shape.size, _WORD)
        self.lock = threading.Lock()
        self.binding = Binding(size, symbols, "Q" * addresses + "d" * numbers + "Q")
        self.maps = TensorMaps(self.binding.bytes[: _WORD * map_count].cast("Q"))

        origin, own_maps, stream = self.binding.address, 0, symbol(addresses + numbers)
        self._arguments = np.empty((len(forms), 2), np.uint64)  # a second is read only if taken
        self.packers, self.launches, codes = [], [], f"={map_count}Q"
        self._attributes, self.clusters = [], []
        for i, (kernel, params, maps, cluster) in enumerate(forms):
            self._arguments[i] = origin + starts[2 * i + 1], self.maps.address_of(own_maps)
            own_maps += maps
            config = cu.CUlaunchConfig(_ptr=origin + starts[2 * i])
            function = launch.function(gpu, kernel)
            self.launches.append((config, function, self._arguments[i].ctypes.data))
            self._attributes.append(own := launch.Attributes(gpu, kernel, cluster, is_first=not i))
            if cluster > 1:
                self.clusters.append(functools.partial(own.fit_cluster, function, config))
            rest = own.config_after_grid(stream)
            self.packers.append((rest, abi.packer(params)))
            codes += f"2I{len(rest)}s{round_up(abi.shape_of(params).size, _WORD)}s"
        self.join = struct.Struct(codes).pack


_launcher = functools.lru_cache(maxsize=1024)(_Launcher)


class Executable:
    __slots__ = ("_encoded", "_launcher", "_maps", "_packed")

    def __init__(self, gpu: Gpu, program: Program, addresses: int, numbers: int) -> None:
        """The program has slots for that many addresses, and then for that many numbers."""
        forms, maps = list[_Form](), list[TiledMap | None]()
        for kernel, _, params, own_maps, cluster in program.launches:
            forms.append((kernel, type(params), len(own_maps), cluster))
            maps += own_maps
        self._launcher = launcher = _launcher(gpu, addresses, numbers, tuple(forms))
        parts: list[Any] = [tiled.address if tiled else 0 for tiled in maps]
        for one, (rest, pack_params) in zip(program.launches, launcher.packers, strict=True):
            parts += (*one.grid, rest, pack_params(one.params))
        self._packed = launcher.binding.pack(launcher.join(*parts))
        self._maps: Sequence[TiledMap | None] = maps  # until the first call gives their addresses
        self._encoded: Encoded | None = None

    def run(self, slots: Sequence[Any], stream: int) -> None:
        launcher = self._launcher
        with launcher.lock:  # the driver copies the arguments before each launch returns
            launcher.binding.bind(self._packed, (*slots, stream))
            if self._maps:
                self._encoded, self._maps = launcher.maps.encode(self._maps), ()
            if self._encoded:
                self._encoded = launcher.maps.load(self._encoded)
            for fit in launcher.clusters:
                fit()
            for config, function, arguments in launcher.launches:
                if (returned := cu.cuLaunchKernelEx(config, function, arguments, 0))[0]:
                    check(returned)
