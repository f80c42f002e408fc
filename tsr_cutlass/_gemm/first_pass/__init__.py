"""The FP16 GEMM, whose epilogue takes the norms of its tiles."""
