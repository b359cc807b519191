// The built-in ones would make Slang write host code. These only show in reflection.
implementing users;

[__AttributeUsage(_AttributeTargets.Function)] public struct si_AutoPyBindCUDAAttribute {}
[__AttributeUsage(_AttributeTargets.Function)] public struct si_CUDAKernelAttribute {}
[__AttributeUsage(_AttributeTargets.Function)] public struct si_CudaKernelAttribute {}
[__AttributeUsage(_AttributeTargets.Struct)]
public struct si_PyExportAttribute { public String name = ""; }
[__AttributeUsage(_AttributeTargets.Function)] public struct si_TorchEntryPointAttribute {}

// What `functions/editions.py` makes of [shader] and [numthreads].
[__AttributeUsage(_AttributeTargets.Function)] public struct NotAnEntryPoint_Attribute {}
