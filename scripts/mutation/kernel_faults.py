"""Faults for the kernels: what it is, the file, the code there, and what takes its place.

FAULT is true when the mutant is chosen, and SAME stands for the original code.
"""

SLICE = "kernels/cpu/slice.cpp"
LOOPS = "kernels/cpu/loops-inl.hpp"
CONVERT = "kernels/cpu/convert-inl.hpp"
WEIGHTS = "kernels/cpu/weights-inl.hpp"
THREADS = "kernels/cpu/threads.cpp"
PASS = "kernels/cuda/pass.cuh"
MERGE = "kernels/cuda/merge.cuh"
THREAD = "kernels/cuda/thread.cuh"
LIST = "kernels/cuda/tensor_list.cu"

KERNEL_FAULTS = [
    ("dropped tail", SLICE, "whole < part.count", "!FAULT && SAME"),
    (
        "tail written one value too far",
        SLICE,
        "std::copy_n(master.begin(), tail.count,",
        "std::copy_n(master.begin(), tail.count + FAULT,",
    ),
    (
        "checks before unscaling only",
        SLICE,
        "std::abs(found.max_abs * multiplier_) > limit",
        "!FAULT && SAME",
    ),
    (
        "32-bit index of the offender",
        SLICE,
        "place.index + index}",
        "(place.index + index) & (FAULT ? 0xffffffffULL : ~0ULL)}",
    ),
    (
        "a master that is still right is overwritten",
        WEIGHTS,
        "hn::Eq(rounded, value)",
        "hn::Eq(FAULT ? master : rounded, value)",
    ),
    (
        "32-bit offset",
        "kernels/cpu/slice.hpp",
        "(from * size_of(whole.dtype))",
        "(SAME & (FAULT ? 0xffffffffULL : ~0ULL))",
    ),
    (
        "huge and tiny squares summed in fp32",
        SLICE,
        "!squares_fit_fp32(found.max_abs)",
        "!FAULT && SAME",
    ),
    (
        "an Inf is taken for finite",
        SLICE,
        "!std::isfinite(found.max_abs)",
        "(FAULT ? std::isnan(found.max_abs) : SAME)",
    ),
    (
        "NaN lost in the maximum",
        LOOPS,
        "max = hn::Max(max, abs);",
        "max = hn::Max(max, FAULT ? hn::IfThenZeroElse(hn::Gt(abs, inf), abs) : abs);",
    ),
    (
        "-Inf counted as NaN",
        LOOPS,
        "static_cast<Lane>(F::sign | F::inf)",
        "static_cast<Lane>(FAULT ? F::sign : F::sign | F::inf)",
    ),
    ("overflow in a sum not counted", LOOPS, "return Adding ?", "return Adding && !FAULT ?"),
    ("bf16 ties round up", CONVERT, "hn::Set(d, 0x7fffU)", "hn::Set(d, FAULT ? 0x8000U : 0x7fffU)"),
    (
        "portable fp16 widening makes Inf finite",
        CONVERT,
        "hn::Set(d, 0x7bff)",
        "hn::Set(d, FAULT ? 0x7fff : 0x7bff)",
    ),
    (
        "portable fp16 rounding truncates",
        CONVERT,
        "0xfff - fp16_rebias",
        "(FAULT ? 0 : 0xfff) - fp16_rebias",
    ),
    (
        "last slice not merged",
        THREADS,
        "census = merge(census, parts_[s]);",
        "if (!FAULT || s + 1 < slices_) SAME",
    ),
    (
        "slices depend on the thread count",
        THREADS,
        "(total / max_slices) + 1",
        "(total / (FAULT ? omp_get_max_threads() : max_slices)) + 1",
    ),
    (
        "a slice is run twice",
        THREADS,
        "taken_[s].test() || taken_[s].test_and_set()",
        "!FAULT && (SAME)",
    ),
    (
        "a master's NaN is rounded as a number",
        WEIGHTS,
        "hn::Set(Floats(), NAN)",
        "FAULT ? master : SAME",
    ),
    (
        "masters are not filled by a multiplier of 1",
        PASS,
        "segment.master == nullptr",
        "(FAULT || SAME)",
    ),
    (
        "a changed block is taken for unchanged",
        SLICE,
        "*checksum != checksum_of<Type>(block)",
        "(!FAULT && SAME)",
    ),
    (
        "every vector of a block has the same keys",
        WEIGHTS,
        "keys += hn::Lanes(d)",
        "keys += FAULT ? 0 : hn::Lanes(d)",
    ),
    ("dropped head", PASS, "begin == 0", "!FAULT && SAME"),
    ("dropped tail", PASS, "tail + lane() < left", "!FAULT && SAME"),
    (
        "the tail is taken to be the last chunk's",
        PASS,
        "left - head < chunk_values",
        "(FAULT ? left <= chunk_values : SAME)",
    ),
    (
        "head reads past a short tensor",
        PASS,
        "lane() < head",
        "lane() < head + (FAULT && head == left)",
    ),
    (
        "missing barrier in a block's merge",
        MERGE,
        "__syncthreads(); if (warp() == 0)",
        "if (!FAULT) SAME",
    ),
    (
        "missing barrier before the last block's merge",
        MERGE,
        "__syncthreads(); if (!last)",
        "if (!FAULT) SAME",
    ),
    (
        "only the first lane's offenders are merged",
        MERGE,
        "mine.first.known()",
        "SAME && (!FAULT || lane() == 0)",
    ),
    (
        "block counter not reset",
        MERGE,
        "atomicInc(&scratch->blocks_done, gridDim.x - 1)",
        "atomicInc(&scratch->blocks_done, FAULT ? ~0U : gridDim.x - 1)",
    ),
    (
        "32-bit index",
        PASS,
        "(chunk - segment.first_chunk) * chunk_values",
        "(SAME) & (FAULT ? 0xffffffffULL : ~0ULL)",
    ),
    (
        "a warp's next tensor is sought too near",
        PASS,
        "segment_count - s - 1, block_warps",
        "SAME - FAULT",
    ),
    (
        "only the first 256 blocks merged",
        MERGE,
        "b < gridDim.x;",
        "b < (FAULT ? lesser(gridDim.x, block_threads) : gridDim.x);",
    ),
    ("a changed weight does not reach its master", THREAD, "writes = true;", "writes = !FAULT;"),
    (
        "NaN lost in the maximum",
        THREAD,
        "max = greater(max, __float_as_uint(values[i]) & Format<DType::fp32>::magnitude);",
        "if (!FAULT || !std::isnan(values[i])) SAME",
    ),
    (
        "checks before unscaling only",
        THREAD,
        "__fmul_rn(max_magnitude(values), multiplier)",
        "__fmul_rn(max_magnitude(values), FAULT ? 1 : multiplier)",
    ),
    (
        "product and sum fused",
        THREAD,
        "__fadd_rn(product, results[i])",
        "(FAULT ? __fmaf_rn(values[i], multiplier, results[i]) : SAME)",
    ),
    (
        "last offender in place of the first",
        THREAD,
        "tally.first_tensor == Place{}.tensor",
        "(FAULT || SAME)",
    ),
    ("huge and tiny squares summed in fp32", THREAD, "squares_fit_fp32(max)", "(FAULT || SAME)"),
    (
        "last batch of tensors not uploaded",
        LIST,
        "if (held > 0) flush();",
        "if (held > 0 && !(FAULT && segment_count_ > 0)) flush();",
    ),
]
