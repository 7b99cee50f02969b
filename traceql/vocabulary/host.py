"""Host-side names that belong to no one framework: API calls, operators and step markers."""

LAUNCH = r"Launch\w*Kernel|KernelLaunch|GraphLaunch|^cu(da)?Launch(Grid(Async)?)?(_ptsz)?$"
SUBMISSION = r"(?i)launch|memcpy|memset|enqueue|prefetch"
BEGIN_GRAPH_CAPTURE = r"StreamBeginCapture"
END_GRAPH_CAPTURE = r"StreamEndCapture"
BLOCKING_CALL = r"Synchronize|Memcpy(2D|3D|DtoH|HtoD|WithStream)?(_v2)?(_ptds)?$|^(cuda|hip)Free$"
COPY_CALL = r"Memcpy"
MAP_CALL = r"^(cu|hip)MemMap$"
UNMAP_CALL = r"^(cu|hip)MemUnmap$"
PIN_OR_MAP_CALL = (
    r"^(cu|hip)Mem(Map|Unmap|Create|Release|SetAccess|AddressReserve|AddressFree)$"
    r"|HostAlloc|AllocHost|MallocHost|HostMalloc|FreeHost|HostFree|Host(R|Unr)egister"
)

PROFILER_STEP = r"^ProfilerStep#\d+"
PLAIN_STEP = r"(?i)^((train(ing)?|global)[ _-]?)?(step|iter|iteration)[\s_:#=-]*\d*$"
OPTIMIZER_STEP = r"^Optimizer\.step#|^DeepSpeedEngine\.step$"
OPTIMIZER_WORK = r"^Optimizer\.|^DeepSpeedEngine\.step$"
CPU_OPTIMIZER = r"(?i)cpu_?(adam|adagrad|lion)\w*\.step|cpu_(adam|adagrad|lion)\.py\(\d+\): step$"

# These repeat within one forward pass, so they are never taken for the loop.
LAYER = r"(?i)(layers?|blocks?|\bh)[._ \[/]?\d|^nn\.Module: \w*(Layer|Block)_\d"
LIBRARY_RANGE = r"(?i)^([nr]ccl|gloo:|cub::|thrust::|cublas|cudnn|fsdp::|thunk:|xla(pass|compile|emit)|mpi_)"

# Old profilers filed annotations under operators.
ANNOTATION = r"^(ProfilerStep#|Optimizer\.\w+#|enumerate\(DataLoader\)|## |\[pl\]|(nccl|gloo):[a-z_]+$)"

# Allocation, views, scalar reads and collectives: what a loop does while it waits for work.
BOOKKEEPING_OP = (
    r"^(_?c10d(_functional)?::|record_param_comms|[nr]ccl:|gloo:|profiler::|(aten::)?("
    r"(new_)?(empty|zeros|ones|full)(_like|_strided)?|zero_|fill_|scalar_tensor|tensor|lift_fresh|resize_|set_"
    r"|to|_to_copy|copy_|clone|contiguous|pin_memory|_pin_memory|is_pinned|record_stream|result_type"
    r"|view(_as)?|_unsafe_view|reshape|_reshape_alias|as_strided_?|alias|detach_?|select|slice|narrow|expand(_as)?"
    r"|(un)?squeeze_?|t|transpose|permute|flatten|unbind|split(_with_sizes)?|chunk|resolve_(conj|neg)"
    r"|item|_local_scalar_dense|is_nonzero)$)"
)

# A plain sleep is a pause, whoever calls it.
PAUSE = r"(^|\W)(time|asyncio|gevent|eventlet|trio|anyio|tenacity)[./]|^<built-in|cuda[./].*sleep"
