// Covers the picture with one triangle, and asks the network for the colour of each pixel.
import marble;

struct Corner
{
    float4 position : SV_Position;
    float2 uv : TEXCOORD;
}

[shader("vertex")]
Corner cover(uint index : SV_VulkanVertexID)
{
    let uv = float2(index == 1 ? 3 : -1, index == 2 ? 3 : -1);
    return { float4(uv, 0, 1), uv };
}

[shader("fragment")]
float4 shade(Corner corner) : SV_Target
{
    let colour = evaluate({ corner.uv.x, corner.uv.y });
    return float4(colour[0], colour[1], colour[2], 1);
}
