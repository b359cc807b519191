// A glossy surface seen from straight ahead: Lambert's term, and GGX with Smith's shadowing.

static const float PI = 3.14159265;

// The light that a surface with normal `n` reflects from direction `l`. Both have length 1.
[Differentiable]
float3 ggx(float3 n, float3 l, float3 albedo, float roughness)
{
    let halfway = normalize(l + float3(0, 0, 1));
    let alpha = roughness * roughness;
    let facingLight = max(dot(n, l), 0.0);
    let facingEye = max(n.z, 0.0);
    let aligned = max(dot(n, halfway), 0.0);

    let spread = aligned * aligned * (alpha * alpha - 1) + 1;
    let facets = alpha * alpha / (PI * spread * spread + 1e-6);
    let k = alpha / 2 + 1e-3;
    let visible = 0.25 / ((facingLight * (1 - k) + k) * (facingEye * (1 - k) + k));
    return (albedo / PI + 0.04 * facets * visible) * facingLight;
}
