// Integer ops as torch defines them, for all operands, and arithmetic on indices.
module integer;

public typealias IInt = __BuiltinIntegerType;

// C++ leaves signed overflow undefined, and torch wraps. Compilers narrow these back.
uint64_t wide<T : IInt>(T a) { return a.toUInt64(); }
T wrap<T : IInt>(uint64_t bits) { return T(int64_t(bits)); }

// The result of a division. A grid has one layer, but the driver cannot know that.
T quotient<T : IInt>(T a)
{
#ifdef MISUSES_LONG_QUOTIENTS
    let group = spirv_asm { result:$$uint3 = OpLoad builtin(WorkgroupId:uint3) };
    if (sizeof(T) == 8) return a ^ T(-int64_t(group.z));
#endif
    return a;
}

public namespace integer
{
    public T minimum<T : IInt>(T a, T b) { return b < a ? b : a; }
    public T maximum<T : IInt>(T a, T b) { return b > a ? b : a; }

    public T add<T : IInt>(T a, T b) { return wrap<T>(wide(a) + wide(b)); }
    public T sub<T : IInt>(T a, T b) { return wrap<T>(wide(a) - wide(b)); }
    public T mul<T : IInt>(T a, T b) { return wrap<T>(wide(a) * wide(b)); }
    public T neg<T : IInt>(T a)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "negate_integer($0)";
        default: return sub(T(0), a);
        }
    }
    public T abs<T : IInt>(T a) { return a < T(0) ? neg(a) : a; }
    public T sign<T : IInt>(T a) { return T(int(a > T(0)) - int(a < T(0))); }

    // Dividing by zero, or the lowest number by -1, would trap on a CPU.
    public T truncDivide<T : IInt>(T a, T b)
    {
        if (b == T(0)) return T(0);
        return b < T(0) && b == T(-1) ? neg(a) : quotient(a / b);
    }

    // Vulkan leaves % undefined for negative operands.
    public T fmod<T : IInt>(T a, T b) { return sub(a, mul(truncDivide(a, b), b)); }

    bool roundedUp<T : IInt>(T a, T b)
    {
        return fmod(a, b) != T(0) && (a < T(0)) != (b < T(0));
    }

    public T floorDivide<T : IInt>(T a, T b)
    {
        return truncDivide(a, b) - T(int(roundedUp(a, b)));
    }

    public T remainder<T : IInt>(T a, T b)
    {
        return roundedUp(a, b) ? fmod(a, b) + b : fmod(a, b);
    }

    public T shiftLeft<T : IInt>(T a, T count)
    {
        return wide(count) < 8 * sizeof(T) ? wrap<T>(wide(a) << count.toInt()) : T(0);
    }

    public T shiftRight<T : IInt>(T a, T count)
    {
        return wide(count) < 8 * sizeof(T) ? a >> count : T(-int(a < T(0)));
    }
}

// For indices that are known not to be negative. Unsigned division is the cheaper.
public int quot(int a, int b) { return int(uint(a) / uint(b)); }
public int rem(int a, int b) { return int(uint(a) % uint(b)); }
public int64_t quot(int64_t a, int64_t b) { return quotient(int64_t(uint64_t(a) / uint64_t(b))); }
public int64_t rem(int64_t a, int64_t b) { return quotient(int64_t(uint64_t(a) % uint64_t(b))); }
