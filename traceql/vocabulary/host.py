"""Host-side names that belong to no one framework: API calls, operators, step markers and calls to the system."""

GRAPH_LAUNCH = r"GraphLaunch"
LAUNCH = (
    rf"Launch\w*Kernel|KernelLaunch|{GRAPH_LAUNCH}|^cu(da)?Launch(Grid(Async)?)?(_ptsz)?$|^runFunction|^Node@launch"
)
SUBMISSION = r"(?i)launch|memcpy|memset|enqueue|prefetch|^runFunction|^zeCommandList"
BEGIN_GRAPH_CAPTURE = r"StreamBeginCapture"
END_GRAPH_CAPTURE = r"StreamEndCapture"
GRAPH_UPDATE = r"GraphExecUpdate"
FREE_CALL = r"^(cuda|hip)Free$|^cuMemFree(_v2)?$"
DEVICE_SYNC = rf"(Device|Ctx|Thread)Synchronize|SynchronizeDevice|^synchronize$|{FREE_CALL}"
EVENT_SYNC = r"EventSynchronize|SynchronizeEvent"
STREAM_SYNC = r"StreamSynchronize"
SYNC_CALL = r"(?i)synchronize|^ur(EventWait|QueueFinish)"
BLOCKING_COPY = r"Memcpy(2D|3D|DtoH|HtoD|WithStream)?(_v2)?(_ptds)?$"
BLOCKING_CALL = f"{SYNC_CALL.removeprefix('(?i)')}|Synchronize|{BLOCKING_COPY}"
WAITING_RANGE = r"(?i)block_?(host_?)?until_?(ready|done)|^wait_?for_?(gpu|device)$"  # JAX waits with no API call
EVENT_RECORD = r"EventRecord"
EVENT_WAIT = r"StreamWaitEvent"
AWAITS_EVENT = f"{EVENT_SYNC}|{EVENT_WAIT}"
BOOKKEEPING_CALL = (
    r"Event(Create|Destroy|ElapsedTime)|(Get|Set)Device(_|$)|LastError|IsCapturing|CaptureInfo|CaptureMode|Occupancy"
    r"|(Get|Set)Attribute|GetProcAddress|Ctx(GetState|(Get|Set|Push|Pop)Current)|KernelGetName"
)
UPLOAD = r"(?i)H(ost)?_?(to|2)_?D"
MEMORY_QUERY = r"MemGetInfo"
MATH_ATTENTION_OP = r"_scaled_dot_product_attention_math"
COPY_CALL = r"Memcpy"
MAP_CALL = r"^(cu|hip)MemMap$"
UNMAP_CALL = r"^(cu|hip)MemUnmap$"
PIN_OR_MAP_CALL = (
    r"^(cu|hip)Mem(Map|Unmap|Create|Release|SetAccess|AddressReserve|AddressFree)$"
    r"|HostAlloc|AllocHost|MallocHost|HostMalloc|FreeHost|HostFree|Host(R|Unr)egister"
)
ALLOCATOR_CALL = rf"^(cuda|hip)(Malloc|Free)|^cuMem(Alloc|Free)|{PIN_OR_MAP_CALL}"
TEAR_DOWN_CALL = r"(Module|Library)Unload|(Ctx|GraphExec|Stream)Destroy|CtxRelease|DeviceReset"
SET_UP_CALL = (
    r"^(cu|hip)Init$|Ctx(Create|Retain)|(Module|Library)(Load|Get)|LinkC|(Stream|Event)Create|GetStreamPriorityRange"
    r"|GetDevice(Properties|Count)|Func(Get|Set)Attribute|GraphInstantiate|^(cublas|cudnn|miopen)\w*(Create|Find)"
)

PROFILER_STEP = r"^ProfilerStep#\d+"
STEP_NUMBER = r"(?i)^(?:ProfilerStep|\w*[ _-]?(?:step|iter|iteration))[\s_:#=-]*(\d{1,15})$"
PLAIN_STEP = r"(?i)^((train(ing)?|global)[ _-]?)?(step|iter|iteration)[\s_:#=-]*\d*$"
_DEEPSPEED_STEP = r"^DeepSpeed(Engine|ZeroOptimizer(_Stage3)?)\.step$"
OPTIMIZER_STEP = rf"^Optimizer\.step#|^torch\.optim\.\w+(\.\w+)?\.step$|{_DEEPSPEED_STEP}"
OPTIMIZER_WORK = rf"^Optimizer\.|^torch\.optim\.|{_DEEPSPEED_STEP}"
CPU_OPTIMIZER = r"(?i)cpu_?(adam|adagrad|lion)\w*\.step|cpu_(adam|adagrad|lion)\.py\(\d+\): step$"
LOOP_ENDED = "traceql_loop_ended"  # Capture's mark in a last pass that was no iteration
CAPTURE_NOTE = "traceql_note"  # under nsys, Capture follows this with NAME=VALUE for what it knows of the process
PROFILER_STOP = r"ProfilerStop$|profiler\w*\.py\(\d+\): stop(_trace)?$"
COMPILED_REGION = r"^(CompiledFunction|Torch-Compiled Region)"
FORWARD = r"(?i)^(## )?(\w+[.:] ?)?(forward|fwd)( ##)?$"
BACKWARD = r"(?i)^(## )?(\w+[.:] ?)?(backward|bwd)( ##)?$"
# Pipeline schedules that interleave the passes label each part F, B, or W for the weights' gradients.
FORWARD_PART, BACKWARD_PART = r"\w ?\(F\)$", r"\w ?\([BW]\)$"
BACKWARD_OP = r"^autograd::engine::evaluate_function|Backward\d*$"
BACKWARD_WRAPPER = r"^autograd::engine::evaluate_function"
MATRIX_OP = r"^aten::(addmm|mm|bmm|linear|matmul|conv\w*)$"
SAMPLING_OP = r"^aten::(argmax|multinomial)$"
LOOKUP_OP = r"^aten::embedding$"
ALLOCATING_OP = r"^aten::(new_)?(empty|resize)\w*$"
COLLECTIVE_OP = r"^(record_param_comms$|_?c10d(_functional)?::|[nr]ccl(:|[A-Z]))"
SEND_OR_RECEIVE = r"^[nr]ccl:(?:send|recv) (\d{1,7})(->|<-)(\d{1,7})$"
HOST_COLLECTIVE = r"^gloo:"
MODULE = r"^nn\.Module: (.+?)(?:_\d+)?$"
PYTHON_FUNCTION = r"^(.+)\((\d+)\): (.*)$"
BUILT_IN = r"^<built-in "
BUILT_IN_METHOD = r"^<built-in method (\w+) of ([\w.]+) object at 0x\w+>$"
TORCH_FUNCTION = r"torchinductor_|(^|[/\\])torch[/\\].*\(\d+\): "
SINGLE_PROCESS_LOADER = r"_SingleProcessDataLoaderIter|_utils/fetch\.py\(\d+\): fetch$"
MULTIPROCESS_LOADER = r"_MultiProcessingDataLoaderIter|dataloader\.py\(\d+\): _try_get_data"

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

COMPILATION = (
    r"\(dynamo_timed\)|^(entire_frame_compile|backend_compile|inductor_compile|dynamo)$|^_compile\.|compile_fx|XlaCompile"
    r"|_dynamo/convert_frame\.py\(\d+\): _compile$|triton/compiler/compiler\.py\(\d+\): compile$"
)
SCRIPT_FUSED_KERNEL = r"^fused_\w+$|^CudaCodeGen::|^nvfuser_"  # TorchScript compiles these as it first meets them
TRITON_COMPILATION = r"triton/compiler/"
DYNAMO_COMPILATION = r"dynamo|_compile\b|compile_fx"
AUTOTUNING = r"(?i)autotun\w*(\.py\(\d+\): (_?bench|benchmark)\w*$|\.bench)|cudnn\w*find|miopenFind"
GARBAGE_COLLECTION = r"(?i)^(python gc|gc|garbage.collect\w*|gc\.collect)$|^<built-in function collect>$"
IO_FUNCTION = (
    r"^<built-in method (read\w*|write|flush|recv\w*|send\w*|connect) of (_io\.|_ssl\.|socket)"
    r"|^<built-in function (open|read|write|fsync|stat|listdir)>|serialization\.py\(\d+\): (save|load)$"
    r"|logging/__init__\.py\(\d+\): (info|debug|warning)$"
)
IO_CALL = (
    r"^(p?(read|write)v?(64)?|f(read|write|gets|open|close|flush|sync|datasync)\w*|open(at)?(64)?|"
    r"recv\w*|send\w*|connect)$"
)
CHILD_PROCESS_CALL = r"^(system|popen|wait(pid|4)?|dlopen)$"  # a compiler at work, or a library being loaded
LONG_OS_CALL_NS = 100_000  # shorter ones are not read
# A loader's consumer sleeps in one of these until a worker has a batch.
WAITING_CALL = r"^(p?poll|p?select|epoll_p?wait|sem_(timed|clock)?wait|pthread_cond_(timed|clock)?wait|futex)$"

# Profilers file these under overhead, but the program would spend that time without them too.
LOADING = r"^dlopen\(lib(cudnn|cublas|nvrtc|nvJitLink|MIOpen|rocblas|hipblas)|(Module|Function) Loading|Compil|JIT"
NOT_THE_PROFILERS = rf"{LOADING}|^dlopen\(|Command Buffer Full|^Unknown$"

# They run in a forward pass, and no gradient's formula calls them.
FORWARD_PRODUCT_OP = r"^aten::(linear|addmm|conv[123]d|convolution)$"
FORWARD_LAYER_OP = r"^aten::(linear|conv[123]d)$"
FORWARD_ONLY_OP = (
    r"^aten::((native_)?(layer|group|batch|rms)_norm|_?(log_)?softmax|gelu|silu|relu_?|tanh|dropout|embedding"
    r"|scaled_dot_product_attention|_(flash|efficient|cudnn)_attention_forward)$|^FlashAttn\w*Func$|_flash_attn\w*forward$"
)
CHECKPOINT_BACKWARD = r"Checkpoint\w*Backward"
FLEX_ATTENTION = r"(?i)flex_?attention"
GROUPED_OPTIMIZER_OP = r"^aten::_(foreach_\w+|fused_(adam|sgd|adagrad)\w*)$"
FORWARD_PASS = r"(?i)^(## )?([\w.]+[.:_ -] ?)?(forward|fwd|inference)([ _-]?pass)?([ _#:-]*\d+)?( ##)?$"
PART_OF_MODEL = r"(?i)attention|attn|mlp|ffn|feed.?forward|norm|softmax|layer|block|matmul|linear|expert"

# A loop's phases beyond forward, backward and the optimizer: the ranges that `record` sets, and the libraries' frames.
LOOP_PHASES = {
    "collating": r"^collating$",
    "generation": r"^generation$|(generation/utils|trl/\S+)\.py\(\d+\): (generate|_generate_single_turn)$",
    "rewards": r"^rewards$|trl/\S+\.py\(\d+\): _calculate_rewards$",
    "callbacks": r"^callbacks$|trainer_callback\.py\(\d+\): call_event$|trainer/call\.py\(\d+\): _call_callback_hooks$",
    "saving": r"^saving$|trainer\.py\(\d+\): _?save_checkpoint$",
    "evaluation": r"^evaluation$|transformers/trainer\.py\(\d+\): evaluate$",
}
