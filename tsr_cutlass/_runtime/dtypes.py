"""Element types, named by strings so that no framework has to be imported."""

# Bytes per element. A type's position here is its code in the kernels.
SIZES = {
    "float32": 4,
    "float64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "int8": 1,
    "complex64": 8,
    "complex128": 16,
    "bool": 1,
    "int32": 4,
    "int64": 8,
}
ONLY_IN_EPILOGUES = ("bool", "int32", "int64")  # whose operands may be masks and labels
INDEX = "int64"  # of argmin and argmax
IN_PRODUCTS = tuple(name for name in SIZES if name not in ONLY_IN_EPILOGUES)
CODES = {name: code for code, name in enumerate(SIZES)}
COMPLEX_OF = {"float32": "complex64", "float64": "complex128"}
REAL_OF = {name: real for real, name in COMPLEX_OF.items()}
NARROW = frozenset(IN_PRODUCTS) - {*COMPLEX_OF, *REAL_OF}  # float32 holds these exactly
OUT_DTYPES = ("float32", "float16", "bfloat16")
_SAVED_AS_BYTES = {"void16": "bfloat16", "void8": "float8_e4m3fn"}


def name_of(dtype: object) -> str:
    """The name of a NumPy, PyTorch or JAX type, or of a type given by name."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or str(dtype)
    return name.removeprefix("torch.")


def part_size(dtype: str) -> int:
    """The bytes that a kernel reads at once: an element, or half of a complex one."""
    return SIZES.get(REAL_OF.get(dtype, dtype), 1)


def require_supported(argument: str, dtype: str, is_operand: bool = False) -> None:
    """`is_operand` says that it is an epilogue's."""
    if saved_from := _SAVED_AS_BYTES.get(dtype):
        raise TypeError(
            f"{argument} has dtype {dtype}, the raw bytes that numpy.save leaves of {saved_from}: "
            f"if that was its type, use {argument}.view(ml_dtypes.{saved_from}).astype('float32')"
        )
    if dtype not in (SIZES if is_operand else IN_PRODUCTS):
        wide = dtype.endswith(("int32", "int64", "128"))
        target = "complex128" if "complex" in dtype else "float64" if wide else "float32"
        raise TypeError(
            f"{argument} has dtype {dtype}, which is not supported: convert it to {target}, with "
            f"{argument}.astype('{target}') or, in PyTorch, {argument}.to(torch.{target})"
        )
