"""Lists of the shapes that real programs multiply."""

from typing import NamedTuple


class Shape(NamedTuple):
    name: str
    m: int
    n: int
    k: int
    layout: str = "nn"  # "t" marks a transposed view of A, or of B
    batch: int = 1

    @property
    def sizes(self) -> str:
        return f"{self.batch} of " * (self.batch > 1) + f"{self.m}×{self.n}×{self.k}"


PROGRAMS = (
    Shape("square 512", 512, 512, 512, "nn"),
    Shape("square 1024", 1024, 1024, 1024, "nn"),
    Shape("square 1536", 1536, 1536, 1536, "nn"),
    Shape("square 2048", 2048, 2048, 2048, "nn"),
    Shape("square 3072", 3072, 3072, 3072, "nn"),
    Shape("square 4096", 4096, 4096, 4096, "nn"),
    Shape("square 8192", 8192, 8192, 8192, "nn"),
    Shape("gpt2 qkv", 8192, 2304, 768, "nt"),
    Shape("gpt2 proj", 8192, 768, 768, "nt"),
    Shape("gpt2 up", 8192, 3072, 768, "nt"),
    Shape("gpt2 down", 8192, 768, 3072, "nt"),
    Shape("gpt2 logits", 8192, 50257, 768, "nt"),
    Shape("gpt2 logits dgrad", 8192, 768, 50257, "nn"),
    Shape("gpt2 wgrad", 3072, 768, 8192, "tn"),
    Shape("gpt2 wgrad deep", 768, 768, 65536, "tn"),
    Shape("llama up", 4096, 14336, 4096, "nt"),
    Shape("llama down", 4096, 4096, 14336, "nt"),
    Shape("llama wgrad deep", 4096, 4096, 32768, "tn"),
    Shape("attention qk", 1024, 1024, 64, "nt", batch=96),
    Shape("attention pv", 1024, 64, 1024, "nn", batch=96),
    Shape("decode 1", 1, 4096, 4096, "nt"),
    Shape("decode 16", 16, 4096, 4096, "nt"),
    Shape("decode 64", 64, 4096, 4096, "nt"),
    Shape("decode 256", 256, 4096, 4096, "nt"),
    Shape("kmeans", 1048576, 256, 128, "nt"),
    Shape("knn 128", 16384, 16384, 128, "nt"),
    Shape("knn 768", 1024, 262144, 768, "nt"),
    Shape("gram 128", 128, 128, 2097152, "tn"),
    Shape("gram 512", 512, 512, 524288, "tn"),
    Shape("gram 2048", 2048, 2048, 65536, "tn"),
    Shape("lu update 256", 8192, 8192, 256, "nn"),
    Shape("lu update 512", 8192, 8192, 512, "nn"),
    Shape("sketch", 65536, 256, 4096, "nn"),
    Shape("block cg", 16384, 64, 16384, "nn"),
    Shape("mlp narrow", 262144, 128, 128, "nt"),
    Shape("batch 64", 64, 64, 64, "nn", batch=4096),
    Shape("batch 128", 128, 128, 128, "nn", batch=1024),
    Shape("batch 512", 512, 512, 512, "nn", batch=64),
)

# Memory bounds these, so FP32's accuracy should cost them nothing over TF32.
MEMORY_BOUND = (
    "attention pv",
    "block cg",
    "gram 128",
    "batch 64",
    "batch 128",
    "decode 1",
    "decode 16",
)


def _deepbench(use: str, m: int, n: int, k: int, layout: str = "nn") -> Shape:
    """Its matrices are column-major, so in row-major order the operands change places."""
    return Shape(f"{use} {n}×{m}×{k} {layout[::-1]}", n, m, k, layout[::-1])


# A sample of each group of sizes in DeepBench's code/kernels/gemm_problems.h, at commit 0201198 of
# github.com/baidu-research/DeepBench.
DEEPBENCH = (
    _deepbench("training", 1760, 16, 1760),
    _deepbench("training", 2048, 32, 2048, "tn"),
    _deepbench("training", 2560, 64, 2560),
    _deepbench("training", 4096, 128, 4096, "tn"),
    _deepbench("training", 1760, 7000, 1760),
    _deepbench("training", 2560, 7000, 2560, "tn"),
    _deepbench("training", 2048, 7133, 2048, "nt"),
    _deepbench("training", 5124, 9124, 2560),
    _deepbench("training", 35, 8457, 2048),
    _deepbench("training", 35, 8457, 4096, "tn"),
    _deepbench("training", 7680, 32, 2560),
    _deepbench("training", 3072, 128, 1024, "tn"),
    _deepbench("training", 3072, 7435, 1024, "nt"),
    _deepbench("training", 512, 8, 500000),
    _deepbench("training", 1024, 16, 500000, "tn"),
    _deepbench("training", 1024, 700, 512),
    _deepbench("training", 4608, 24000, 1536),
    _deepbench("training", 3072, 48000, 1024, "tn"),
    _deepbench("training", 8448, 16, 2816, "tn"),
    _deepbench("training", 512, 24000, 2816),
    _deepbench("training", 1024, 48000, 1536, "tn"),
    _deepbench("training", 1024, 32, 512, "nt"),
    _deepbench("server", 5124, 700, 2048),
    _deepbench("server", 35, 1500, 2560),
    _deepbench("server", 7680, 1, 2560),
    _deepbench("server", 3072, 2, 1024),
    _deepbench("server", 512, 4, 500000),
    _deepbench("server", 6144, 1500, 2048),
    _deepbench("server", 4608, 4, 1536),
    _deepbench("server", 512, 3000, 2560),
    _deepbench("server", 1024, 2, 512),
    _deepbench("device", 64, 1, 1216),
    _deepbench("device", 128, 1500, 1280),
    _deepbench("device", 3072, 1500, 128),
    _deepbench("device", 176, 1500, 1408),
    _deepbench("device", 4224, 1, 128),
)
