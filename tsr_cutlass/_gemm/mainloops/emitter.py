"""Writes emitted.cuh from recipe.json, through the CUTLASS Python interface.

This runs as a script in a build's folder, because importing cutlass_cppgen writes a database into
the working folder. Nothing else imports it.
"""

# ruff: noqa: E402

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# cutlass_cppgen would import these if it could, which takes six times as long as all the rest.
sys.modules.update(dict.fromkeys(("torch", "cupy")))  # type: ignore[arg-type]

import cutlass_cppgen
import cutlass_library as lib
from cutlass_cppgen import backend
from cutlass_cppgen.backend.evt import EpilogueFunctorVisitor
from cutlass_cppgen.backend.evt.backend.emitter_base import FusionCallbacks
from cutlass_cppgen.backend.evt.frontend.frontend_base import EVTFrontendBase
from cutlass_cppgen.backend.evt.ir import DAGIR, TopoVisitorNode
from cutlass_cppgen.backend.evt.ir.node import NodeBase
from cutlass_cppgen.backend.library import ActivationOp

F16, F32, F64 = lib.DataType.f16, lib.DataType.f32, lib.DataType.f64
ROW, COLUMN = lib.LayoutType.RowMajor, lib.LayoutType.ColumnMajor


class Declared(NodeBase):
    """A node of the visitor graph whose C++ type is given."""

    def __init__(self, number: int, cpp: str) -> None:
        super().__init__(f"step_{number:04}")
        name = f"Step{number}"
        self.underlying_impl = SimpleNamespace(
            name_camel=name, type_decl=f"using {name} = {cpp};\n"
        )


class Frontend(EVTFrontendBase):
    """Takes a graph that is already traced. CUTLASS's own tracer needs a function's source."""

    return_names = ("D",)

    def __init__(self, steps: list[tuple[str, list[int]]], real: Any) -> None:
        super().__init__(90, real)
        self.trace(real)
        graph = DAGIR(90, real)
        for number, (cpp, inputs) in enumerate([*steps, ("void", [len(steps) - 1])]):
            graph.add_node(node := Declared(number, cpp))
            for position, source in enumerate(inputs):
                graph.add_edge(f"step_{source:04}", node.name, position)
        node.disabled = True  # the emitter expects a last node that stands for the graph's user

        # Our graph takes the place of the stand-in that CUTLASS's passes have typed.
        self.dag_ir.add_node(TopoVisitorNode("tree", graph, self.dag_ir.get_node_meta("stand_in")))
        self.dag_ir.remove_node("stand_in")
        self.dag_ir.remove_node("accum")
        self.dag_ir.add_edge("tree", "D")

    def parse(self, real: Any) -> None:
        def example(element: Any) -> Any:
            return cutlass_cppgen.Tensor(element=element, shape=(1, 128, 128), layout_tag=ROW)

        self.add_load_node("accum", example(F32))
        self.add_compute_node(ActivationOp.Identity, "stand_in")
        self.add_store_node("D")
        self.set_store_tensor("D", example(real))
        self.mark_output("D")
        self.add_edge("accum", "stand_in")
        self.add_edge("stand_in", "D")


def hopper(kernel: dict[str, Any], tree: Frontend) -> Any:
    """The tags come from sm90.cuh. They take the places of the cooperative schedules' own."""
    policy = kernel["policy"]
    mainloop = lib.KernelScheduleType.TmaWarpSpecializedCooperative
    epilogue = lib.EpilogueScheduleType.TmaWarpSpecializedCooperative
    lib.KernelScheduleTag[mainloop] = f"tsr::sm90::MainloopTag<{policy}>"
    lib.EpilogueScheduleTag[epilogue] = f"tsr::sm90::EpilogueTag<{policy}>"
    lib.TileSchedulerTag[lib.TileSchedulerType.Default] = f"tsr::sm90::SchedulerTag<{policy}>"
    block = kernel["block"]
    mma = backend.MathInstruction([64, block[1], 16], F16, F16, F32, lib.OpcodeClass.TensorOp)
    tiling = backend.TileDescription(
        block, kernel["stages"], [4, 1, 1], mma, kernel["cluster"], mainloop, epilogue
    )
    tiling.blackwell_threadblock_shape = block  # or else it is divided by the cluster
    visitor = EpilogueFunctorVisitor(90, tree, tree.element_compute)
    return backend.GemmOperationUniversal(90, tiling, *half_operands(), visitor)


def half_operands() -> list[Any]:
    return [backend.TensorDescription(*x) for x in ((F16, ROW, 8), (F16, COLUMN, 8), (F32, ROW, 4))]


def ampere(kernel: dict[str, Any]) -> Any:
    mma = backend.MathInstruction([16, 8, 16], F16, F16, F32, lib.OpcodeClass.TensorOp)
    tiling = backend.TileDescription(kernel["block"], kernel["stages"], kernel["warps"], mma)
    linear = backend.LinearCombination(F32, 4, F32, F32)
    return backend.GemmOperationUniversal(80, tiling, *half_operands(), linear)


def grouped(kernel: dict[str, Any]) -> Any:
    mma = backend.MathInstruction([1, 1, 1], F32, F32, F32, lib.OpcodeClass.Simt)
    tiling = backend.TileDescription(kernel["block"], kernel["stages"], kernel["warps"], mma)
    a_along_k, b_along_k = kernel["along_k"]
    layouts = ROW if a_along_k else COLUMN, COLUMN if b_along_k else ROW, ROW
    operands = [backend.TensorDescription(F32, layout, 1) for layout in layouts]
    linear = backend.LinearCombination(F32, 1, F32, F32)
    mode = backend.SchedulerMode.Device
    return backend.GemmOperationGrouped(80, tiling, *operands, linear, precompute_mode=mode)


def emit(kernel: dict[str, Any], tree: Frontend | None) -> str:
    """One namespace, which defines `Kernel`, `Tree` or both."""
    text = ""
    if kernel["family"] == "sm90":
        assert tree
        operation = hopper(kernel, tree)
    else:
        if tree:
            text = "using namespace cute;\n" + FusionCallbacks(tree.dag_ir, 90, False).emit()[0]
        make = {"sm80": ampere, "grouped": grouped}.get(kernel["family"])
        operation = make(kernel) if make else None
    if operation:
        text += operation.rt_module.emit() + f"using Kernel = {operation.procedural_name()}_base;\n"
    return f"namespace {kernel['name']} {{\n{text}}}\n"


if __name__ == "__main__":
    recipe = json.loads(Path("recipe.json").read_text())
    real = F64 if recipe["real"] == "float64" else F32
    frontend = Frontend(recipe["steps"], real) if recipe["steps"] else None
    Path("emitted.cuh").write_text("".join(emit(kernel, frontend) for kernel in recipe["kernels"]))
    Path("compiled_cache.db").unlink(missing_ok=True)
