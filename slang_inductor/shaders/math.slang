// Floating-point functions with the semantics of PyTorch eager, on every target.
//
// `math` takes float and double. CUDA uses its own library, where that keeps the bounds and the
// special values. The CPU uses libm, except for the hot functions, whose portable code is
// branch-free so that loops over them vectorise. Vulkan uses portable code throughout: its own
// functions are loose, undefined at special values and absent for double. That code does not rely
// on `fma` being fused, and its float instances never use double.
//
// A bound in ulp is the distance from the correctly rounded result, for both widths on all targets.
// It covers normal numbers: Vulkan may flush subnormal arguments and results to zero.
//
// `quick` trades accuracy for speed, for results that are rounded to 16 bits.
module math;

__include "math/shared.slang";
__include "math/float.slang";
__include "math/double.slang";
__include "math/quick.slang";
