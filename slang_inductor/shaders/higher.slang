// The higher transcendental functions: Bessel's, Airy's, Hurwitz's zeta and the incomplete gammas.
//
// They follow the conventions of `math`, and are a module of their own so that other kernels never
// parse them. Being rare, they sum series in loops, where `math` would fit polynomials.
module higher;

import elements;
import math;

static const double PI = 3.141592653589793l;
static const double EULER_GAMMA = 0.5772156649015329l;

struct Complex<Part> {
    Part re;
    Part im;
}

public namespace higher {

#define T float
#define PER_WIDTH(ifFloat, ifDouble) ifFloat
#include "math/higher/cylinder.slang"
#include "math/higher/zeta.slang"
#include "math/higher/gamma.slang"
#undef T
#undef PER_WIDTH

#define T double
#define PER_WIDTH(ifFloat, ifDouble) ifDouble
#include "math/higher/cylinder.slang"
#include "math/higher/zeta.slang"
#include "math/higher/gamma.slang"

}
