// Keeps Vulkan's copies of CUDA tensors current, without the host waiting to see if they changed.
module weights;

// It lies after each copy. fingerprints.py fills it in.
public struct Weight
{
    uint8_t* source;
    uint8_t* copy;
    int64_t bytes;
    int64_t changed;
    int64_t samples[32];  // Which 4-byte words to compare.
}

public void compareSamples(Weight* weight)
{
    let source = weight->source;
    let copy = weight->copy;
    var difference = 0u;
    for (int sample = 0; sample < 32; sample++)
    {
        let first = 4 * weight->samples[sample];
        for (int i = 0; i < 4; i++) difference |= uint(source[first + i] ^ copy[first + i]);
    }
    weight->changed = int64_t(difference);
}

// This thread is one of `threads` that share the work.
public void copyIfChanged(Weight* weight, int64_t thread, int64_t threads)
{
    if (weight->changed == 0) return;
    let source = weight->source;
    let copy = weight->copy;
    let bytes = weight->bytes;
    let words = uint64_t(source) % 4 == 0 ? bytes / 4 : 0;
    for (var at = thread; at < words; at += threads) ((uint*)copy)[at] = ((uint*)source)[at];
    for (var at = 4 * words + thread; at < bytes; at += threads) copy[at] = source[at];
}
