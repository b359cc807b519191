// Matrix products in a group's shared memory and registers, for matmul and attention.
//
// A team of threads multiplies small fragments, on the device's cooperative matrices or in plain
// arithmetic. Everything else is written once, over `IUnit`. Shared memory is one array of 16-byte
// quads, which `codegen/tiles/algorithm.py` sizes.
module tiles;

import elements;
import launch;

__include "tiles/unit.slang";
#ifdef CUDA
__include "tiles/warp.slang";
#else
__include "tiles/cooperative.slang";
#endif
__include "tiles/plain.slang";
__include "tiles/joined.slang";
__include "tiles/operands.slang";
__include "tiles/sums.slang";
