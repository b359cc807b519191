// SlangPy's tensor family. Names from before its release 0.41 work too, since its samples use them.
implementing users_resources;

public interface si_IBaseTensor<T, let D : int>
{
    public property uint[D] shape { get; }
    T read_(int index[D]);
    void write_(int index[D], T value);
}

public interface si_ITensor<T, let D : int> : si_IBaseTensor<T, D> {}
public interface si_IWTensor<T, let D : int> : si_IBaseTensor<T, D> {}
public interface si_IRWTensor<T, let D : int> : si_ITensor<T, D>, si_IWTensor<T, D> {}

public interface IBaseDiffTensor_<T : IDifferentiable, let D : int>
{
    public property uint[D] shape { get; }
    [Differentiable] [NoDiffThis] T read_(int index[D]);
    [Differentiable] [NoDiffThis] T readOnce_(int index[D]);
    [Differentiable] [NoDiffThis] void write_(int index[D], T value);
}

public interface si_IDiffTensor<T : IDifferentiable, let D : int> : IBaseDiffTensor_<T, D> {}
public interface si_IWDiffTensor<T : IDifferentiable, let D : int> : IBaseDiffTensor_<T, D> {}
public interface si_IRWDiffTensor<T : IDifferentiable, let D : int>
    : si_IDiffTensor<T, D>, si_IWDiffTensor<T, D> {}

#define UNWRAP(...) __VA_ARGS__
#define WHOLE_NUMBER <I : __BuiltinIntegerType>
#define LIST(N, ...) counted<D, N>(Array<int, N>(__VA_ARGS__))

// Applies a macro to each way of giving an index. MARK is the accessors' attribute.
#define EACH_INDEX(APPLY, MARK) \
    APPLY(MARK, WHOLE_NUMBER, (I index[D]), inOrder(index)) \
    APPLY(MARK, WHOLE_NUMBER, (vector<I, D> index), reversed(index)) \
    APPLY(MARK, , (int i), LIST(1, i)) \
    APPLY(MARK, , (int i, int j), LIST(2, i, j)) \
    APPLY(MARK, , (int i, int j, int k), LIST(3, i, j, k)) \
    APPLY(MARK, , (int i, int j, int k, int l), LIST(4, i, j, k, l)) \
    APPLY(MARK, , (int i, int j, int k, int l, int m), LIST(5, i, j, k, l, m))

#define ACCESSORS(MARK, GENERIC, PARAMETERS, INDEX) \
    MARK public T load GENERIC(UNWRAP PARAMETERS) { return this.read_(INDEX); } \
    MARK public void store GENERIC(UNWRAP PARAMETERS, T value) { this.write_(INDEX, value); } \
    public __subscript GENERIC(UNWRAP PARAMETERS) -> T \
    { \
        MARK get { return this.read_(INDEX); } \
        MARK [nonmutating] set { this.write_(INDEX, newValue); } \
    }

#define OLDER_LOADS(MARK) \
    MARK public T get(int index[D]) { return this.read_(index); } \
    MARK public T getv(vector<int, D> index) { return this.read_(reversed(index)); }

// Every load sums its gradient in the subgroup where it can, so `load_uniform` is no other.
#define HINTED_LOADS(MARK, GENERIC, PARAMETERS, INDEX) \
    MARK public T load_once GENERIC(UNWRAP PARAMETERS) { return this.readOnce_(INDEX); } \
    MARK public T load_uniform GENERIC(UNWRAP PARAMETERS) { return this.read_(INDEX); }

#define ADD(MARK, GENERIC, PARAMETERS, INDEX) \
    public void add GENERIC(UNWRAP PARAMETERS, T value) { elements_.add(INDEX, value); }

#define PLAIN [ForceInline]
#define DIFFERENTIABLE [__unsafeForceInlineEarly] [Differentiable]

public extension<T, let D : int, Each : si_IBaseTensor<T, D>> Each
{
    EACH_INDEX(ACCESSORS, PLAIN)
    OLDER_LOADS(PLAIN)
}

public extension<T : IDifferentiable, let D : int, Each : IBaseDiffTensor_<T, D>> Each
{
    EACH_INDEX(ACCESSORS, DIFFERENTIABLE)
    EACH_INDEX(HINTED_LOADS, DIFFERENTIABLE)
    OLDER_LOADS(DIFFERENTIABLE)
    DIFFERENTIABLE public void set(int index[D], T value) { this.write_(index, value); }
    DIFFERENTIABLE public void setv(vector<int, D> at, T value) { this.write_(reversed(at), value); }
}

#define NOT_WRITABLE "This tensor can only be read. To write to one, take its W or RW kind."

#define TENSOR(Buffer, WRITES, SET) \
    Elements_<T, D> elements_; \
    public __init(Elements_<T, D> elements) { elements_ = elements; } \
    public __init(View_ view) { elements_ = Elements_<T, D>(view); } \
    public property uint[D] shape { get { return elements_.sizes; } } \
    public property uint[D] _shape { get { return elements_.sizes; } } \
    public property Buffer<T> buffer { get { return Buffer<T>(elements_.row<T>(sizeof(T))); } } \
    public property Buffer<T> _data { get { return buffer; } } \
    [ForceInline] public T read_(int index[D]) { return elements_.read(index); } \
    [ForceInline] public void write_(int index[D], T value) \
    { \
        static_assert(WRITES || D < 0, NOT_WRITABLE); \
        elements_.write(index, value); \
    } \
    public void set(int index[D], T value) { SET(index, value); } \
    public void setv(vector<int, D> index, T value) { SET(reversed(index), value); }

public struct si_Tensor<T, let D : int> : si_ITensor<T, D>
{
    TENSOR(si_StructuredBuffer, false, write_)
}

public struct si_WTensor<T, let D : int> : si_IWTensor<T, D>
{
    TENSOR(si_RWStructuredBuffer, true, write_)
}

public struct si_RWTensor<T, let D : int> : si_IRWTensor<T, D>
{
    TENSOR(si_RWStructuredBuffer, true, write_)
}

public struct si_AtomicTensor<T, let D : int> : si_IRWTensor<T, D>
{
    // The older interface had no `add`. Its `set` added.
    TENSOR(si_RWStructuredBuffer, true, elements_.add)
    EACH_INDEX(ADD, PLAIN)
}

// A Primal kind is one whose view of derivatives is absent.
#define DIFF_TENSOR(Name, Interface, Primal, WRITES) \
    public struct Name<T : IDifferentiable, let D : int> : Interface<T, D> \
    { \
        DiffElements_<T, D> elements_; \
        public __init(View_ view, View_ derivatives) \
        { \
            let slopes = Elements_<T.Differential, D>(derivatives); \
            elements_ = DiffElements_<T, D>(Elements_<T, D>(view), slopes); \
        } \
        public property uint[D] shape { get { return elements_.values.sizes; } } \
        PART(Primal<T COMMA D>, values, _primal, primal) \
        PART(si_AtomicTensor<T.Differential COMMA D>, slopes, _grad_out, d_out) \
        PART(si_Tensor<T.Differential COMMA D>, slopes, _grad_in, d_in) \
        READ_##WRITES \
        [Differentiable] [NoDiffThis] \
        public T readOnce_(int index[D]) { return elements_.readOnce(index); } \
        [Differentiable] [NoDiffThis] public void write_(int index[D], T value) \
        { \
            static_assert(WRITES || D < 0, NOT_WRITABLE); \
            elements_.write(index, value); \
        } \
    }
#define READ_true \
    [Differentiable] [NoDiffThis] public T read_(int index[D]) { return elements_.read(index); }
#define READ_false \
    [Differentiable] [NoDiffThis] [__NoSideEffect] [PreferRecompute] \
    public T read_(int index[D]) { return elements_.readFixed(index); }
#define COMMA ,
#define PART(Type, part, name, olderName) \
    public property Type name { get { return Type(elements_.part); } } \
    public property Type olderName { get { return name; } }

DIFF_TENSOR(si_DiffTensor, si_IDiffTensor, si_Tensor, false)
DIFF_TENSOR(si_WDiffTensor, si_IWDiffTensor, si_RWTensor, true)
DIFF_TENSOR(si_RWDiffTensor, si_IRWDiffTensor, si_RWTensor, true)
DIFF_TENSOR(si_PrimalTensor, si_IDiffTensor, si_Tensor, false)
DIFF_TENSOR(si_WPrimalTensor, si_IWDiffTensor, si_RWTensor, true)
DIFF_TENSOR(si_RWPrimalTensor, si_IRWDiffTensor, si_RWTensor, true)

public typealias si_NDBuffer<T, let D : int> = si_Tensor<T, D>;
public typealias si_RWNDBuffer<T, let D : int> = si_RWTensor<T, D>;
public typealias si_GradOutTensor<T : IDifferentiable, let D : int> = si_DiffTensor<T, D>;
public typealias si_GradInTensor<T : IDifferentiable, let D : int> = si_WDiffTensor<T, D>;
public typealias si_GradInOutTensor<T : IDifferentiable, let D : int> = si_RWDiffTensor<T, D>;

// Bilinear, with texels at the corners of their cells and not at the centres, as SlangPy has it.
#define SAMPLE(Element) \
    public Element sample(float2 uv) \
    { \
        let size = int2(this.shape[1], this.shape[0]); \
        let weights = vector<S, 2>(S(frac(uv.x * size.x)), S(frac(uv.y * size.y))); \
        let low = clamp(int2(uv * size), int2(0), size - 1); \
        let high = min(int2(uv * size) + 1, size - 1); \
        let upper = lerp(this.load(low.y, low.x), this.load(low.y, high.x), Element(weights.x)); \
        let lower = lerp(this.load(high.y, low.x), this.load(high.y, high.x), Element(weights.x)); \
        return lerp(upper, lower, Element(weights.y)); \
    }

public extension<S : __BuiltinFloatingPointType, Each : si_IBaseTensor<S, 2>> Each { SAMPLE(S) }
public extension<S : __BuiltinFloatingPointType, let N : int, Each : si_IBaseTensor<vector<S, N>, 2>>
    Each { SAMPLE(vector<S COMMA N>) }
