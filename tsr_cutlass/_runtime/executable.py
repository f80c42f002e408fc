"""A program that is loaded on a GPU, for all the shapes of one tape."""

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from .._model.sizes import Tape
from .._program.arguments import MAP_BYTES, MAPS_PER_KERNEL
from .._program.memory import symbol
from .._program.steps import Program
from . import graphs, launch
from .binding import Binding, Image
from .driver import Gpu, check
from .tensor_maps import Encoder

Fitted = tuple[np.ndarray, bytes]  # for one set of shapes: the binding's cells, and the tensor maps


class Executable:
    def __init__(
        self, gpu: Gpu, program: Program, addresses: int, numbers: int, tape: Tape
    ) -> None:
        """The program has slots for that many addresses, and then for that many numbers."""
        steps, image, stream = program.steps, Image(tape), symbol(addresses + numbers)
        self._kernels = tuple(step.kernel for step in steps)
        self._clusters = tuple(int(step.cluster) for step in steps)
        launch.load(self._kernels)

        maps = [tiled for step in steps for tiled in step.maps]
        spare = MAPS_PER_KERNEL  # a kernel takes that many, even if it uses fewer
        image.room((len(maps) + spare) * MAP_BYTES)
        for i, tiled in enumerate(maps):
            image.put(tiled.address if tiled else 0, i * MAP_BYTES)
        jobs = [image.add(step.job) for step in steps]
        configs = [image.add(launch.config(gpu, x, stream, i == 0)) for i, x in enumerate(steps)]
        self._is_long = len(steps) >= graphs.LEAST_STEPS
        self._nodes = [image.add(graphs.Node.of(step)) for step in steps if self._is_long]

        self._gpu, self._lock = gpu, threading.Lock()
        self._binding = Binding(image, "Q" * addresses + "d" * numbers + "Q")
        self._encoders = [tiled and Encoder(tiled, tape) for tiled in maps]
        self._map_bytes = self._binding.bytes[: len(maps) * MAP_BYTES]
        origin = own_maps = self._binding.address
        self._arguments = np.empty((len(steps), 2), np.uint64)  # a second is read only if taken
        self._launches = []
        for step, job, config, arguments in zip(steps, jobs, configs, self._arguments, strict=True):
            arguments[:] = origin + job, own_maps
            own_maps += len(step.maps) * MAP_BYTES
            function = launch.function(gpu, step.kernel)
            self._launches.append(
                (cu.CUlaunchConfig(_ptr=origin + config), function, arguments.ctypes.data)
            )

    @functools.cached_property
    def _as_graph(self) -> tuple[graphs.Chain, list[Any]]:
        """Its functions are the primary context's, which may not have been current before."""
        chain, parameters = graphs.chain(self._gpu, self._kernels, self._clusters), []
        for i, node in enumerate(self._nodes):
            parameters.append(own := cu.CUDA_KERNEL_NODE_PARAMS(_ptr=self._binding.address + node))
            own.func, own.kernelParams = chain.functions[i], self._arguments[i].ctypes.data
        return chain, parameters

    def fit(self, values: Sequence[Any]) -> Fitted:
        """To the shapes that gave the tape these values."""
        with self._lock:
            maps = [x.encode(values) if x else bytes(MAP_BYTES) for x in self._encoders]
        return self._binding.cells(values), b"".join(maps)

    def run(
        self, fitted: Fitted, slots: Sequence[Any], stream: int, as_graph: bool = False
    ) -> None:
        """`as_graph` needs a stream that the GPU has just called ordinary."""
        with self._lock:  # the driver copies the arguments before each launch returns
            cells, self._map_bytes[:] = fitted
            self._binding.bind(cells, (*slots, stream))
            if as_graph and self._is_long:
                chain, parameters = self._as_graph
                if chain.launch(parameters, stream):
                    return
            for config, function, arguments in self._launches:
                if (returned := cu.cuLaunchKernelEx(config, function, arguments, 0))[0]:
                    check(returned)
