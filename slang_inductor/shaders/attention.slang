// Attention in memory that is linear in the sequence, after Dao's FlashAttention-2 (2023).
//
// A group keeps Teams × Rows queries, or keys, and passes the other side through shared memory in
// steps of Step. The backward has one kernel for each side, so that it needs no atomics.
module attention;

import elements;
import launch;
import tiles;

#define EACH_SCORE \
    [unroll] for (int i = 0; i < Rows / U.M; i++) \
    [unroll] for (int j = 0; j < Step / U.N; j++) \
    [unroll] for (int e = 0; e < COUNT; e++)

// Unlike `__include`, these see the macro.
#include "attention/operands.slang"
#include "attention/scores.slang"
#include "attention/forward.slang"
#include "attention/backward.slang"
