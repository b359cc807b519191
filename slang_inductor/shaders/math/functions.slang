// Each algorithm is written once, for a type T, and included by float.slang and double.slang.
// Generics would do, but Slang checks an operator on a generic type a hundred times more slowly.

#define STRING(text) #text
#define LIBM(name) PER_WIDTH(STRING(__builtin_##name##f), STRING(__builtin_##name))

public namespace math {

#include "tools.slang"
#include "wide.slang"
#include "basic.slang"
#include "division.slang"
#include "exponential.slang"
#include "logarithm.slang"
#include "trigonometry.slang"
#include "special.slang"
#include "bessel.slang"
#include "orthogonal.slang"

}
