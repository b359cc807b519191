"""Inductor's configuration for this backend."""

import re
import warnings
from typing import Any

from torch._inductor import config

from slang_inductor.errors import OptionError
from slang_inductor.lowering.context import Request
from slang_inductor.lowering.inductor import compat
from slang_inductor.lowering.passes.biased_attention import attend

# These would hand us nodes or ask for wrappers that only Inductor's own backends can generate.
_REQUIRED = {
    "cpu_backend": "slang",
    "cuda_backend": "slang",
    "cpp_wrapper": False,
    "fx_wrapper": False,
    "freezing": False,
    "split_reductions": False,
    "inplace_buffers": False,
    "combo_kernels": False,
    "benchmark_fusion": False,
    "prologue_fusion": False,
    "loop_ordering_after_fusion": False,
    "loop_reindexing_after_fusion": False,
    # It takes a repeated tensor's index for a permutation, and leaves part of the result unwritten.
    "loop_index_inversion_in_fusion": False,
    "align_random_eager": False,
    "max_autotune": False,
    "max_autotune_gemm": False,
    "coordinate_descent_tuning": False,
    "triton.mix_order_reduction": False,
    "triton.nested_reduction": False,
    "triton.autotune_at_compile_time": False,
}

_PREFERRED = {
    # No Triton kernel is compiled, so the pool of workers need not start.
    "compile_threads": 1,
    "cpp.fallback_scatter_reduce_sum": False,
    # The schedule chooses between Welford's method and two passes.
    "cpp.use_two_step_variance_threshold": 8,
}

# For a device with memory of its own, and for an export.
FOR_PLANS = {
    # Inductor would tune these for its C++ when the tensors are on the CPU.
    "realize_opcount_threshold": 30,
    "realize_acc_reads_threshold": 8,
    "disable_padding_cpu": False,
}

_REQUIRED_FOR_PLANS = {
    "triton.cudagraphs": False,
    "graph_partition": False,
    # It would undo the order that makes for few regions.
    "reorder_for_peak_memory": False,
    "reorder_for_compute_comm_overlap": False,
}

_CACHEABLE = "unsafe_marked_cacheable_functions"
_OURS = {f"{attend.__module__}.{attend.__name__}": ""}

# These ask for passes that `passes/pipeline.py` does not list.
_UNREAD = re.compile(
    r"(pre|post)_grad_fusion_options|efficient_conv_bn_eval_fx_passes|permute_fusion|b2b_gemm_pass"
    r"|partitioned_scatter_enabled|_micro_pipeline_tp|_fuse_ddp_communication|bucket_\w+_fx"
    r"|auto_chunker\.enable|aten_distributed_optimizations\.(enable|allow)\w+"
)


def inductor_settings(request: Request) -> dict[str, Any]:
    options, given, device = request.options, request.for_inductor, request.description
    required = _REQUIRED | (_REQUIRED_FOR_PLANS if device.owns_memory else {})
    for name, value in given.items():
        if name in required and value != required[name]:
            where = "" if name in _REQUIRED else f" on {device.target.capitalize()}"
            raise OptionError(
                f"The slang backend{where} needs Inductor's option {name} to be "
                f"{required[name]!r}. Leave the option out."
            )
        if _UNREAD.fullmatch(name) and value and value != "none":
            warnings.warn(
                f"Inductor's option {name} has no effect on the slang backend.", stacklevel=1
            )
    preferred = _PREFERRED | (FOR_PLANS if device.owns_memory else {})
    if not device.has_vendor_library:
        preferred["shape_padding"] = False  # Inductor decides on that by timing cuBLAS.
    replays = options.mode in ("reduce-overhead", "max-autotune") and not options.check_kernels
    if replays and request.main.type == "cuda":
        preferred["triton.cudagraphs"] = True
    if given.get("fallback_random", config.fallback_random):
        # In torch 2.11 it moves draws past each other.
        preferred["reorder_for_locality"] = False
    # AOTAutograd caches no graph that calls a function unknown to it.
    required = required | {_CACHEABLE: given.get(_CACHEABLE, getattr(config, _CACHEABLE)) | _OURS}
    return compat.known_settings({**preferred, **given, **required}, required)
