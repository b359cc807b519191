// Textures with one level, filtered in plain arithmetic. Those of floats have derivatives, for
// their texels and for the place of a sample.
implementing users_resources;

// `functions/resources.py` has the words for these numbers.
public struct si_SamplerState
{
    int filter;
    int address;

    public __init(int code)
    {
        filter = code % 2;
        address = code / 2;
    }

    [__readNone] bool isLinear() { return filter == 1; }

    [__readNone] int texel(int at, int size)
    {
        let period = address == 2 ? 2 * size : size;
        let wrapped = at - period * int(floor((at + 0.5) / period));
        if (address == 1) return clamp(at, 0, size - 1);
        return wrapped < size ? wrapped : period - 1 - wrapped;
    }
}

// The texel at a corner of the cell around `uv`. A corner has one bit for each axis.
[__readNone]
int[D] cornerOf<let D : int>(si_SamplerState sampler, uint shape[D], float uv[D], int corner)
{
    int index[D];
    [ForceUnroll] for (int axis = 0; axis < D; axis++)
    {
        let size = int(shape[D - 1 - axis]);
        let first = int(floor(uv[axis] * size - (sampler.isLinear() ? 0.5 : 0)));
        index[D - 1 - axis] = sampler.texel(first + (corner >> axis & 1), size);
    }
    return index;
}

[Differentiable] [PreferRecompute]
float weightAlong(float u, uint size, bool isUpper)
{
    let position = u * size - 0.5;
    let share = position - no_diff floor(position);
    return isUpper ? share : 1 - share;
}

[Differentiable]
vector<S, N> sampled<S : __BuiltinFloatingPointType, let N : int, let D : int>(
    DiffElements_<vector<S, N>, D> texels, si_SamplerState sampler, float uv[D])
{
    let shape = texels.values.sizes;
    if (!sampler.isLinear()) return texels.read(cornerOf(sampler, shape, detach(uv), 0));
    var sum = vector<S, N>(S(0));
    [ForceUnroll] for (int corner = 0; corner < 1 << D; corner++)
    {
        var weight = 1.0;
        [ForceUnroll] for (int axis = 0; axis < D; axis++)
            weight *= weightAlong(uv[axis], shape[D - 1 - axis], (corner >> axis & 1) == 1);
        sum += __realCast<S>(weight) * texels.read(cornerOf(sampler, shape, detach(uv), corner));
    }
    return sum;
}

DiffElements_<U, D> texelsAs<U : IDifferentiable, T, let D : int>(
    Elements_<T, D> values, Elements_<T, D> slopes)
{
    return DiffElements_<U, D>(values.cast<U>(), slopes.cast<U.Differential>());
}

#define UNWRAP(...) __VA_ARGS__
#define COMMA ,
#define REAL __BuiltinFloatingPointType
#define WHOLE_NUMBER __BuiltinIntegerType

#define DIMENSIONS(Count, SIZES, ...) \
    public void GetDimensions(__VA_ARGS__) { UNWRAP SIZES } \
    public void GetDimensions(uint level, __VA_ARGS__, out Count levels) { UNWRAP SIZES levels = 1; }
#define SIZE(name, axis) name = values_.sizes[axis];
#define DIMENSIONS_1(C) DIMENSIONS(C, (SIZE(width, 0)), out C width)
#define DIMENSIONS_2(C) DIMENSIONS(C, (SIZE(width, 1) SIZE(height, 0)), out C width, out C height)
#define DIMENSIONS_3(C) \
    DIMENSIONS(C, (SIZE(width, 2) SIZE(height, 1) SIZE(depth, 0)), \
               out C width, out C height, out C depth)

#define INDEX_1(at) Array<int, 1>(at.x)
#define INDEX_2(at) Array<int, 2>(at.y, at.x)
#define INDEX_3(at) Array<int, 3>(at.z, at.y, at.x)
#define PLACE_1(uv) { uv }
#define PLACE_2(uv) { uv.x, uv.y }
#define PLACE_3(uv) { uv.x, uv.y, uv.z }

// `Load` of a read-only texture takes a level after the position. There is only level 0.
#define READ_ONLY(MARK, T, D, Index, IndexAndLevel, TEXELS) \
    MARK public T Load(IndexAndLevel at) { return TEXELS.read(INDEX_##D(at)); } \
    public __subscript(Index at) -> T { MARK get { return TEXELS.read(INDEX_##D(at)); } }
#define WRITABLE(MARK, T, D, Index, IndexAndLevel, TEXELS) \
    MARK public T Load(Index at) { return TEXELS.read(INDEX_##D(at)); } \
    MARK public void Store(Index at, T value) { TEXELS.write(INDEX_##D(at), value); } \
    public __subscript(Index at) -> T \
    { \
        MARK get { return TEXELS.read(INDEX_##D(at)); } \
        MARK [nonmutating] set { TEXELS.write(INDEX_##D(at), newValue); } \
    }

#define SAMPLES(T, N, D, Place, PART) \
    [Differentiable] [NoDiffThis] public T Sample(si_SamplerState sampler, Place uv) \
    { \
        float place[D] = PLACE_##D(uv); \
        return sampled<S, N, D>(texelsAs<vector<S, N>>(values_, slopes_), sampler, place) PART; \
    } \
    [Differentiable] [NoDiffThis] \
    public T SampleLevel(si_SamplerState sampler, Place uv, no_diff float level) \
    { \
        return Sample(sampler, uv); \
    }

#define TEXTURE(Name, ACCESS, D, Index, IndexAndLevel, Place) \
    public struct Name<T = float4> \
    { \
        Elements_<T, D> values_; \
        Elements_<T, D> slopes_; \
        public __init(View_ view, View_ derivatives) \
        { \
            values_ = Elements_<T, D>(view); \
            slopes_ = Elements_<T, D>(derivatives); \
        } \
        DIMENSIONS_##D(uint) \
        DIMENSIONS_##D(int) \
        DIMENSIONS_##D(float) \
    }; \
    public extension<S : REAL> Name<S> \
    { \
        ACCESS([Differentiable], S, D, Index, IndexAndLevel, texelsAs<S>(values_, slopes_)) \
        SAMPLES(S, 1, D, Place, [0]) \
    } \
    public extension<S : REAL, let N : int> Name<vector<S, N>> \
    { \
        public typealias Texel = vector<S, N>; \
        ACCESS([Differentiable], Texel, D, Index, IndexAndLevel, texelsAs<Texel>(values_, slopes_)) \
        SAMPLES(Texel, N, D, Place, ) \
    } \
    public extension<S : WHOLE_NUMBER> Name<S> { ACCESS(, S, D, Index, IndexAndLevel, values_) } \
    public extension<S : WHOLE_NUMBER, let N : int> Name<vector<S, N>> \
    { \
        public typealias Texel = vector<S, N>; \
        ACCESS(, Texel, D, Index, IndexAndLevel, values_) \
    }

TEXTURE(si_Texture1D, READ_ONLY, 1, int, int2, float)
TEXTURE(si_Texture2D, READ_ONLY, 2, int2, int3, float2)
TEXTURE(si_Texture3D, READ_ONLY, 3, int3, int4, float3)
TEXTURE(si_RWTexture1D, WRITABLE, 1, int, int2, float)
TEXTURE(si_RWTexture2D, WRITABLE, 2, int2, int3, float2)
TEXTURE(si_RWTexture3D, WRITABLE, 3, int3, int4, float3)
