// Products with many tokens, in the common formats.

#include "gemm.cuh"

KERNEL(gemm_32, THREADS, 2) { gemm<32, Formats::Common>(launch); }
KERNEL(gemm_64, THREADS, 2) { gemm<64, Formats::Common>(launch); }
KERNEL(gemm_128, THREADS, 2) { gemm<128, Formats::Common>(launch); }
