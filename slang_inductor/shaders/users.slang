// What users' own Slang sees in place of built-ins that are CUDA's alone, or loose on Vulkan.
//
// `functions/sources.py` turns each such name in their files into ours, which it finds by the
// prefix `si_`. Shadowing would not reach across imports.
module users;

import math;

__include "users/attributes.slang";
__include "users/threads.slang";
__include "users/atomics.slang";
__include "users/sums.slang";
__include "users/tensor-view.slang";
__include "users/diff-tensor-view.slang";
__include "users/functions.slang";
__include "users/loops.slang";
