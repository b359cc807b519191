// Slang's DiffTensorView, over our TensorView.
implementing users;

#define REAL __BuiltinFloatingPointType
#define UNWRAP(...) __VA_ARGS__

// A wrapper says what each access does to the derivatives. `Once` promises one access for each
// element, so that nothing needs to be atomic.
#define REQUIREMENTS(load, store) \
    public T load##_forward<T : REAL>(uint i); \
    public T load##_forward<T : REAL, let N : int>(vector<uint, N> i); \
    public void load##_backward<T : REAL>(uint i, T gradient); \
    public void load##_backward<T : REAL, let N : int>(vector<uint, N> i, T gradient); \
    public void store##_forward<T : REAL>(uint i, T tangent); \
    public void store##_forward<T : REAL, let N : int>(vector<uint, N> i, T tangent); \
    public T store##_backward<T : REAL>(uint i); \
    public T store##_backward<T : REAL, let N : int>(vector<uint, N> i);

public interface si_IDiffTensorWrapper
{
    REQUIREMENTS(load, store)
    REQUIREMENTS(loadOnce, storeOnce)
}

#define GETS(name, action) \
    public T name<T : REAL, let N : int>(vector<uint, N> i) \
        { return apply<T, N, action>(i, T(0)); } \
    public T name<T : REAL>(uint i) { return name<T, 1>(vector<uint, 1>(i)); }
#define PUTS(name, action) \
    public void name<T : REAL, let N : int>(vector<uint, N> i, T d) { apply<T, N, action>(i, d); } \
    public void name<T : REAL>(uint i, T d) { name<T, 1>(vector<uint, 1>(i), d); }

enum Action { Read, Write, Add, Take }

T act<T : REAL, let N : int, let What : Action>(si_TensorView<T> view, vector<uint, N> i, T value)
{
    if (What == Action.Read) return view.read(listed(i));
    if (What == Action.Add && T is float)
    {
        uint64_t place;
        let inside = view.view.find(listed(i), 4, true, place);
        accumulate_(inside ? place : 0, __realCast<float>(value));
        return value;
    }
    if (What == Action.Add) return view.atomically<N, Update.Add>(i, value);
    if (What == Action.Take) return view.atomically<N, Update.Exchange>(i, value);
    view.write(listed(i), value);
    return value;
}

public struct si_AtomicAdd : si_IDiffTensorWrapper
{
    public si_TensorView<float> diff;

    // The derivatives of doubles may be doubles too.
    T apply<T : REAL, let N : int, let What : Action>(vector<uint, N> i, T value)
    {
        if (T is double && diff.view.elementBytes == 8)
            return act<T, N, What>(si_TensorView<T>(diff.view), i, value);
        return __realCast<T>(act<float, N, What>(diff, i, __realCast<float>(value)));
    }

    GETS(load_forward, Action.Read)
    PUTS(load_backward, Action.Add)
    PUTS(store_forward, Action.Write)
    GETS(store_backward, Action.Take)
    GETS(loadOnce_forward, Action.Read)
    PUTS(loadOnce_backward, Action.Write)
    PUTS(storeOnce_forward, Action.Write)
    GETS(storeOnce_backward, Action.Read)
}

// GENERIC declares the index's size where it has one, and ARGUMENTS passes it on.
#define DIFFERENTIABLE_ACCESSORS(load_, store_, GENERIC, Index, ARGUMENTS) \
    [ForwardDerivative(load_##Forward)] [BackwardDerivative(load_##Backward)] [NoDiffThis] \
    public T load_ GENERIC(Index i) { return primal.load(i); } \
    public DifferentialPair<T> load_##Forward GENERIC(Index i) \
    { \
        let tangent = diff.load_##_forward<UNWRAP ARGUMENTS>(i); \
        return diffPair(primal.load(i), __slang_noop_cast<T.Differential>(tangent)); \
    } \
    public void load_##Backward GENERIC(Index i, T.Differential gradient) \
    { \
        diff.load_##_backward<UNWRAP ARGUMENTS>(i, __slang_noop_cast<T>(gradient)); \
    } \
    [ForwardDerivative(store_##Forward)] [BackwardDerivative(store_##Backward)] [NoDiffThis] \
    public void store_ GENERIC(Index i, T value) { primal.store(i, value); } \
    public void store_##Forward GENERIC(Index i, DifferentialPair<T> value) \
    { \
        primal.store(i, value.p); \
        diff.store_##_forward<UNWRAP ARGUMENTS>(i, __slang_noop_cast<T>(value.d)); \
    } \
    public void store_##Backward GENERIC(Index i, inout DifferentialPair<T> value) \
    { \
        let gradient = diff.store_##_backward<UNWRAP ARGUMENTS>(i); \
        value = diffPair(value.p, __slang_noop_cast<T.Differential>(gradient)); \
    }

#define SUBSCRIPT(PARAMETERS, INDEX) \
    public __subscript PARAMETERS -> T \
    { \
        [__unsafeForceInlineEarly] [Differentiable] [__NoSideEffect] get { return load(INDEX); } \
        [__unsafeForceInlineEarly] [Differentiable] [nonmutating] set { store(INDEX, newValue); } \
    }
#define VECTOR vector<uint, N>

public struct si_DiffTensorView<T : REAL = float, A : si_IDiffTensorWrapper = si_AtomicAdd>
{
    public si_TensorView<T> primal;
    public A diff;

    public __init(si_TensorView<T> primal, A diff)
    {
        this.primal = primal;
        this.diff = diff;
    }

    public __init(si_TensorView<T> primal)
    {
        this.primal = primal;
        diff = reinterpret<A>(0u);
    }

    [__readNone] public uint dims() { return primal.dims(); }
    [__readNone] public uint size(uint i) { return primal.size(i); }
    [__readNone] public uint stride(uint i) { return primal.stride(i); }

    DIFFERENTIABLE_ACCESSORS(load, store, , uint, (T))
    DIFFERENTIABLE_ACCESSORS(load, store, <let N : int>, VECTOR, (T, N))
    DIFFERENTIABLE_ACCESSORS(loadOnce, storeOnce, , uint, (T))
    DIFFERENTIABLE_ACCESSORS(loadOnce, storeOnce, <let N : int>, VECTOR, (T, N))

    SUBSCRIPT((uint i), i)
    SUBSCRIPT((uint i, uint j), uint2(i, j))
    SUBSCRIPT((uint i, uint j, uint k), uint3(i, j, k))
    SUBSCRIPT((uint i, uint j, uint k, uint l), uint4(i, j, k, l))
    SUBSCRIPT((uint2 index), index)
    SUBSCRIPT((uint3 index), index)
    SUBSCRIPT((uint4 index), index)
}
