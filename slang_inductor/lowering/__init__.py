"""From the fused nodes of Inductor to kernels and their wrapper. Only this imports Inductor."""
