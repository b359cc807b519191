// An image as a sum of coloured 2D Gaussians.

// Each row of `blobs` has a centre (2), log widths (2), an angle and a colour (3). Any pixel may
// read any row, so the function takes the whole tensor.
[Differentiable]
float3 splat(DiffTensorView blobs, no_diff float2 pixel)
{
    var colour = float3(0);
    [MaxIters(BLOBS)]
    for (uint i = 0; i < blobs.size(0); i++)
        colour += blob(blobs, i, pixel);
    return colour;
}

[Differentiable] [PreferRecompute]
float3 blob(DiffTensorView blobs, uint i, no_diff float2 pixel)
{
    let offset = pixel - float2(blobs[i, 0], blobs[i, 1]);
    let angle = blobs[i, 4];
    let turned = mul(float2x2(cos(angle), sin(angle), -sin(angle), cos(angle)), offset);
    let scaled = turned * exp(-float2(blobs[i, 2], blobs[i, 3]));
    let distance = dot(scaled, scaled);
    if (distance > 9) return float3(0);
    return float3(blobs[i, 5], blobs[i, 6], blobs[i, 7]) * exp(-distance);
}
