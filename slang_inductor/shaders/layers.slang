// A chain of narrow layers, whose weights stay in shared memory while a group walks along its rows.
//
// A team takes its own rows through all layers, and keeps their sums in registers. A backward
// computes those again. For a weight's gradient the teams show each other their rows, and each
// keeps a share of the gradient in registers until the group has no rows left.
//
// `codegen/tiles/layers.py` lays out the shared memory, and prints the calls for each layer.
module layers;

import elements;
import launch;
import storage;
import tiles;

__include "layers/operands.slang";
__include "layers/rows.slang";
__include "layers/layer.slang";

// Up to eight neighbours in a row, still encoded. So nothing waits for their loads until they are
// used, and 16-bit floats take half the registers.
public struct Encoded
{
    internal uint words[8];

    public __init() { [unroll] for (int i = 0; i < 8; i++) words[i] = 0; }

    [mutating] public void set<E : IElement, let N : int>(int first, Packet<E, N> packet)
    {
        let at = first * E.BYTES / 4;
        if (N * E.BYTES < 4) words[at] |= (packet.word(0) & 0xffff) << first % 2 * 16;
        else [unroll] for (int i = 0; i < N * E.BYTES / 4; i++) words[at + i] = packet.word(i);
    }

    internal float[8] decoded<E : IElement>()
    {
        float values[8];
        [unroll] for (int i = 0; i < 8; i++)
            values[i] = bit_cast<float>(E.decode(words[i * E.BYTES / 4] >> i * E.BYTES % 4 * 8));
        return values;
    }
}

// A matrix whose elements are loaded, or computed from what is.
public interface ISource
{
    static const int LANES;

    // Sets LANES of the neighbours, from `first` on. Outside the matrix it leaves them.
    void load(int row, int column, int first, inout Encoded neighbours);
}

public interface IActivation
{
    float of(float sum);
    // The gradient of the sum, from that of its activation.
    float slope(float sum, float gradient) { return gradient; }
}

// What all layers of a kernel share. Places in shared memory count quads.
public interface IPlan
{
    associatedtype U : IUnit;
    associatedtype E : IElement;
    static const int TEAMS;
    // Whether the last rows may leave some teams short.
    static const bool RAGGED;

    // How many 16-bit numbers stand for one of an operand's. Each piece has a plane of memory.
    static const int PIECES;
    static const int PLANE;
    // In each plane: the group's rows of a layer's input and of its sums' gradient, and how many
    // elements their lines have room for.
    static const int INPUTS;
    static const int INPUT_LENGTH;
    static const int GRADIENTS;
    static const int GRADIENT_LENGTH;

    // After the planes: an operand of ones, the floats from zero up, and a fragment of floats for
    // each team.
    static const int ONES;
    static const int RAMP;
    static const int SCRATCH;
}

// Fills in the constants. It comes after the layers have loaded their weights.
public void finishLoading<P : IPlan>()
{
    float ones[8] = { 1, 1, 1, 1, 1, 1, 1, 1 };
    for (int n = threadIndex(); n < P.RAMP - P.ONES; n += P.TEAMS * P.U.TEAM)
        P.U.write(P.ONES + n, P.U.narrow(ones));
    for (int n = threadIndex(); n < P.SCRATCH - P.RAMP; n += P.TEAMS * P.U.TEAM)
        P.U.write(P.RAMP + n, asuint(float4(4 * n, 4 * n + 1, 4 * n + 2, 4 * n + 3)));
    GroupMemoryBarrierWithGroupSync();
}

// The team's first row, if the group's is `top`. It has a fragment's worth.
public int ownRow<P : IPlan>(int top) { return top + teamIndex<P.U>() * P.U.M; }
