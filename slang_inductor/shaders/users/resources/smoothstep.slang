// Slang's own has no derivative in the release that we use. Of a value that was loaded from a
// tensor, it does not even say so, and the gradient is zero.
implementing users_resources;

[__readNone] [PreferRecompute] [Differentiable]
public T si_smoothstep<T : __BuiltinFloatingPointType>(T low, T high, T x)
{
    let t = saturate((x - low) / (high - low));
    return t * t * (T(3) - (t + t));
}

[__readNone] [PreferRecompute] [Differentiable]
public vector<T, N> si_smoothstep<T : __BuiltinFloatingPointType, let N : int>(
    vector<T, N> low, vector<T, N> high, vector<T, N> x)
{
    let t = saturate((x - low) / (high - low));
    return t * t * (T(3) - (t + t));
}
