// What `functions/loops.py` and `updates.py` put into users' code. None of it changes a value.
implementing users;

#define REAL __BuiltinFloatingPointType

// After a loop. Slang broadcasts a scalar where it is made, and the reverse pass cannot reach one
// that was broadcast in a loop's header. The result of a call is made after the loop.
[__readNone] [PreferRecompute] [Differentiable] T copied<T : REAL>(T x) { return x; }

[__unsafeForceInlineEarly] [Differentiable] public void leaveLoop_<T : REAL>(inout T x) { x = copied(x); }
[__unsafeForceInlineEarly] [Differentiable] public void leaveLoop_<T>(no_diff T other) {}

// Before a loop. The reverse pass works out a counter from its first value, which Slang forgets to
// save unless something else in that pass needs it. The derivative of `need` does.
[PreferCheckpoint] T saved<T : __BuiltinIntegerType>(T first) { return first; }

[BackwardDerivative(needBackward)]
void need<T : __BuiltinIntegerType>(T first) {}
void needBackward<T : __BuiltinIntegerType>(T first) {}

[__unsafeForceInlineEarly] [Differentiable] public void enterLoop_<T : __BuiltinIntegerType>(inout T counter)
{
    counter = saved(counter);
    need(counter);
}
[__unsafeForceInlineEarly] [Differentiable] public void enterLoop_<T>(no_diff T other) {}

// Slang broadcasts a parameter after a function's first instruction, and crashes if it branches.
[__unsafeForceInlineEarly] [Differentiable] public void begin_() { need(0); }

// After a write to a part of a variable.
[__readNone] [PreferRecompute] [Differentiable] T passedOn<T : IDifferentiable>(T x) { return x; }

[__unsafeForceInlineEarly] [Differentiable] public void settle_<T : IDifferentiable>(inout T x) { x = passedOn(x); }
[__unsafeForceInlineEarly] [Differentiable] public void settle_<T>(no_diff T other) {}

[__unsafeForceInlineEarly] [Differentiable]
public void settleVector_<T : REAL, let N : int>(inout vector<T, N> x) { x = passedOn(x); }
[__unsafeForceInlineEarly] [Differentiable]
public void settleVector_<T : REAL, let M : int, let N : int>(inout matrix<T, M, N> x) { x = passedOn(x); }
[__unsafeForceInlineEarly] [Differentiable] public void settleVector_<T>(no_diff T other) {}
