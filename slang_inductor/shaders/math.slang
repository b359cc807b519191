// Floating-point functions with the semantics of PyTorch eager, on every target.
//
// `math` takes float and double. CUDA uses its own library. The CPU uses libm, except for the hot
// functions, whose portable code is branch-free so that loops over them vectorise. Vulkan uses
// portable code throughout: its own functions are loose, undefined at special values and absent for
// double. That code does not rely on `fma` being fused, and its float instances never use double.
//
// An error bound in a comment is in ulp and holds for both widths on all targets. It covers normal
// numbers: Vulkan may flush subnormal arguments and results to zero.
//
// `quick` trades accuracy for speed, for results that are rounded to 16 bits.
module math;

__include "math/format.slang";
__include "math/wide.slang";
__include "math/basic.slang";
__include "math/division.slang";
__include "math/exponential.slang";
__include "math/logarithm.slang";
__include "math/trigonometry.slang";
__include "math/special.slang";
__include "math/quick.slang";
