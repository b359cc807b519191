// How each of torch's dtypes lies in memory, and the wider type that kernels hold it in.
module elements;

public interface IElement
{
    associatedtype Value;
    static const int BYTES;

    // Bits beyond the element are ignored.
    static Value decode(uint64_t bits);
    // Bits beyond the element are zero.
    static uint64_t encode(Value value);
    // Two elements of at most 2 bytes, side by side. GPUs convert floats in pairs.
    static uint encodePair(Value first, Value second)
    {
        return uint(encode(first)) | uint(encode(second)) << (8 * BYTES % 32);
    }
    static Value add(Value a, Value b);
}

public struct Bool8 : IElement
{
    public typealias Value = bool;
    public static const int BYTES = 1;
    public static bool decode(uint64_t bits) { return (uint(bits) & 0xff) != 0; }
    public static uint64_t encode(bool value) { return uint(value); }
    public static bool add(bool a, bool b) { return a || b; }
}

public struct NarrowInt<let Bytes : int, let Signed : bool> : IElement
{
    public typealias Value = int;
    public static const int BYTES = Bytes;
    static const int SPARE = 32 - 8 * Bytes;

    public static int decode(uint64_t bits)
    {
        let top = uint(bits) << SPARE;
        return Signed ? int(top) >> SPARE : int(top >> SPARE);
    }
    public static uint64_t encode(int value) { return uint(value) << SPARE >> SPARE; }
    public static int add(int a, int b) { return int(uint(a) + uint(b)); }
}

public typealias Int8 = NarrowInt<1, true>;
public typealias UInt8 = NarrowInt<1, false>;
public typealias Int16 = NarrowInt<2, true>;
public typealias UInt16 = NarrowInt<2, false>;
public typealias Int32 = NarrowInt<4, true>;

public struct UInt32 : IElement
{
    public typealias Value = uint;
    public static const int BYTES = 4;
    public static uint decode(uint64_t bits) { return uint(bits); }
    public static uint64_t encode(uint value) { return value; }
    public static uint add(uint a, uint b) { return a + b; }
}

public struct Int64 : IElement
{
    public typealias Value = int64_t;
    public static const int BYTES = 8;
    public static int64_t decode(uint64_t bits) { return int64_t(bits); }
    public static uint64_t encode(int64_t value) { return uint64_t(value); }
    public static int64_t add(int64_t a, int64_t b) { return int64_t(uint64_t(a) + uint64_t(b)); }
}

public struct UInt64 : IElement
{
    public typealias Value = uint64_t;
    public static const int BYTES = 8;
    public static uint64_t decode(uint64_t bits) { return bits; }
    public static uint64_t encode(uint64_t value) { return value; }
    public static uint64_t add(uint64_t a, uint64_t b) { return a + b; }
}

public struct Float32 : IElement
{
    public typealias Value = float;
    public static const int BYTES = 4;
    public static float decode(uint64_t bits) { return asfloat(uint(bits)); }
    public static uint64_t encode(float value) { return asuint(value); }
    public static float add(float a, float b) { return a + b; }
}

public struct Float64 : IElement
{
    public typealias Value = double;
    public static const int BYTES = 8;
    public static double decode(uint64_t bits) { return bit_cast<double>(bits); }
    public static uint64_t encode(double value) { return bit_cast<uint64_t>(value); }
    public static double add(double a, double b) { return a + b; }
}

// Shifts right, rounding to the nearest and ties to even.
uint shiftRounding(uint bits, uint count)
{
    return (bits + (1u << count - 1) - 1 + (bits >> count & 1)) >> count;
}

// Vulkan's own conversion may truncate, and NVIDIA's does.
public struct BFloat : IElement
{
    public typealias Value = float;
    public static const int BYTES = 2;
    public static float decode(uint64_t bits) { return asfloat(uint(bits) << 16); }

    public static uint64_t encode(float value)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "pack_bfloat16($0, 0.0f)";
        default: return rounded(value) >> 16;
        }
    }

    // In the upper 16 bits.
    static uint rounded(float value)
    {
        let bits = asuint(value);
        let nearest = bits + 0x7fff + (bits >> 16 & 1);
        return value != value ? 0x7fc00000u : nearest;
    }

    public override static uint encodePair(float first, float second)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "pack_bfloat16($0, $1)";
        default: return rounded(first) >> 16 | rounded(second) & 0xffff0000;
        }
    }

    public static float add(float a, float b) { return a + b; }
}

float2 unpackHalves(uint word)
{
    return spirv_asm { result:$$float2 = OpExtInst glsl450 UnpackHalf2x16 $word };
}

uint packHalves(float2 pair)
{
    return spirv_asm { result:$$uint = OpExtInst glsl450 PackHalf2x16 $pair };
}

// Vulkan's own conversions may truncate, and may flush the small numbers. Probes find that out.
public struct Float16 : IElement
{
    public typealias Value = float;
    public static const int BYTES = 2;
    static const uint REBIAS = (127 - 15) << 23;

    public static float decode(uint64_t bits)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "unpack_float16($0)";
#ifndef LOOSE_HALF_WIDENING
        case spirv: return unpackHalves(uint(bits)).x;
        case hlsl: return f16tof32(uint(bits));
#endif
        default:
            let magnitude = uint(bits) & 0x7fff;
            let subnormal = asuint(float(int(magnitude)) * 5.9604644775390625e-8f);
            let normal = (magnitude << 13) + (magnitude < 0x7c00 ? REBIAS : 2 * REBIAS);
            return asfloat((magnitude < 0x400 ? subnormal : normal) | (uint(bits) & 0x8000) << 16);
        }
    }

    // `narrow` decodes this at once, and NVIDIA's driver would drop both of its own conversions.
    public static uint64_t encode(float value)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "pack_float16($0, 0.0f)";
        default:
            let magnitude = asuint(value) & 0x7fffffff;
            // Beside 0.5, a float's last bit is worth 2^-24, the step of the subnormal halves.
            let subnormal = asuint(asfloat(magnitude) + 0.5f) - asuint(0.5f);
            let normal = shiftRounding(magnitude - REBIAS, 13);
            let finite = magnitude < asuint(6.103515625e-5f) ? subnormal : normal;
            let special = magnitude > 0x7f800000 ? 0x7e00u : 0x7c00u;
            return (magnitude < asuint(65536.0f) ? finite : special) | asuint(value) >> 16 & 0x8000;
        }
    }

    public override static uint encodePair(float first, float second)
    {
        __target_switch
        {
        case cuda: __intrinsic_asm "pack_float16($0, $1)";
#ifndef LOOSE_HALF_ROUNDING
        case spirv: return packHalves(float2(first, second));
#endif
        default: return uint(encode(first)) | uint(encode(second)) << 16;
        }
    }

    public static float add(float a, float b) { return a + b; }
}

// The value of type `To` that has the same bits.
public To.Value reinterpretAs<To : IElement, From : IElement>(From.Value value)
{
    return To.decode(From.encode(value));
}

// The value that a store and a load would give: a float is rounded, an integer wraps.
public E.Value narrow<E : IElement>(E.Value value) { return reinterpretAs<E, E>(value); }

public static const float INFINITY = asfloat(0x7f800000);
public static const float NAN = asfloat(0x7fc00000);

// The same value, hidden from Slang's constant folding.
public T opaque<T>(T value)
{
    __target_switch
    {
    case spirv: return spirv_asm { result:$$T = OpCopyObject $value };
    default: __intrinsic_asm "($0)";
    }
}

// (word & mask) ^ bits, in one instruction. That has room for one constant, so a compiler that sees
// two would take two.
uint maskAndFlip(uint word, uint mask, uint bits)
{
    __target_switch
    {
    case cuda: __intrinsic_asm "mask_and_flip($0, $1, $2)";
    case spirv:
        let group = spirv_asm { result:$$uint3 = OpLoad builtin(WorkgroupId:uint3) };
        return word & mask ^ bits - group.z;  // A grid has one layer.
    default: return word & mask ^ bits;
    }
}

// `width` bits of a word as a number, plus `offset`. They become the end of a float's mantissa,
// under the exponent that makes the last of them worth one.
[ForceInline] public float bitField(uint word, int position, int width, int isSigned, int offset)
{
    let skipped = position + width > 23 ? 16 : 0;
    let at = position - skipped;
    let bias = isSigned << width - 1;
    let exponent = 127 + 23 - at << 23;
    let bits = maskAndFlip(word >> skipped, (1 << width) - 1 << at, exponent | bias << at);
    return asfloat(bits) - float((1 << 23 - at) + bias - offset);
}

// Slang folds x - x to zero, though it is NaN for an infinite x.
public float minus(float a, float b) { return opaque(a) - opaque(b); }
public double minus(double a, double b) { return opaque(a) - opaque(b); }
