"""Kernel names. In each table the first match wins, and case is ignored."""

# Searched for in a name without its templates. Triton names a fused compute kernel after the collective beside it.
COLLECTIVE_KERNEL = (
    r"(?i)^(?!triton_)(?:[nr]ccl|msccl|oneccl|.*(?:deep_ep::|cross_device_reduce|all_?reduce|all_?gather"
    r"|reduce_?scatter|all_?to_?all|all2all|quickreduce|userbuffers_|nvshmemi?_))"
)

COLLECTIVE_KINDS = {
    "reduce_scatter": r"reduce_?scatter",
    "all_reduce": r"all_?reduce|cross_device_reduce|quickreduce",
    "all_gather": r"all_?gather",
    "all_to_all": r"all_?(to|2)_?all|deep_ep",
    "broadcast": r"broadcast",
    "send_recv": r"send|recv",
    "reduce": r"reduce",
    "barrier": r"barrier",
}

KERNEL_CLASSES = {
    "attention": r"attention|attn|flash|fmha|sdpa|\bmha|_mla|\bmla|paged",
    "convolution": r"conv(?!ert)|[fwd](prop|grad)_|_(fprop|wgrad|dgrad)|[dw]grad|winograd|scudnn|implicit_gemm",
    "gemm": r"gemm|gemv|matmul|nvjet|^cijk_|cutlass|cublas|xmma|marlin|fused_moe|wvsplitk|\bbmm|_mm_|splitkreduce",
    "normalization": r"norm|bn_(fw|bw)|\brms",
    "softmax": r"softmax",
    "embedding": r"embedding",
    "optimizer": r"adam|sgd|lamb\b|adagrad|multi_tensor_apply",
    "reduction": r"reduce|triton_(red|per)|scan|sort|topk|argmax|pool",
    "memory": r"copy|transpose|permute|gather|scatter|index|fill|memset|nchwtonhwc|nhwctonchw|cache|concat",
    "elementwise": r"elementwise|triton_poi|act_and_mul|silu|gelu|relu|rotary|rope|dropout|quant|_add|_mul",
}
