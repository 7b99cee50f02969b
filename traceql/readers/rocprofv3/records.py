"""The fields that are decoded. All others are skipped, and among them the host and the command."""

from typing import Annotated

from msgspec import Meta, Struct, field

Number = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Handle(Struct, frozen=True, gc=False):
    handle: Number = 0


class Correlation(Struct, frozen=True, gc=False):
    internal: Number = 0


class Size(Struct, frozen=True, gc=False):
    x: Number = 1
    y: Number = 1
    z: Number = 1


class Dispatch(Struct, frozen=True, gc=False):
    kernel_id: Number = 0
    agent_id: Handle = Handle()
    queue_id: Handle = Handle()
    grid_size: Size | None = None  # in threads
    workgroup_size: Size | None = None


class Record(Struct, gc=False):
    start_timestamp: Number = 0
    end_timestamp: Number = 0
    kind: Number = 0
    operation: Number = 0
    thread_id: Number = 0
    correlation_id: Correlation = Correlation()
    stream_id: Handle = Handle()
    dispatch_info: Dispatch = Dispatch()
    src_agent_id: Handle = Handle()
    dst_agent_id: Handle = Handle()
    bytes: Number | None = None


class Records(Struct):
    kernel_dispatch: list[Record] = []
    memory_copy: list[Record] = []
    hip_api: list[Record] = []
    marker_api: list[Record] = []


class Agent(Struct):
    id: Handle = Handle()
    type: int = 2  # 1 is a CPU
    product_name: str = ""
    gpu_index: int | None = None
    logical_node_type_id: int | None = None


class Symbol(Struct):
    kernel_id: Number = 0
    formatted_kernel_name: str = ""
    demangled_kernel_name: str = ""
    kernel_name: str = ""


class Operations(Struct):
    operations: list[str] = []


class Message(Struct):
    key: Number = 0
    value: str = ""


class Strings(Struct):
    buffer_records: list[Operations] = []
    marker_api: list[Message] = []


class Process(Struct):
    pid: Number = 0


class Tool(Struct):
    metadata: Process = field(default_factory=Process)
    agents: list[Agent] = []
    strings: Strings = field(default_factory=Strings)
    kernel_symbols: list[Symbol] = []
    buffer_records: Records = field(default_factory=Records)


class Document(Struct):
    tools: list[Tool] = field(name="rocprofiler-sdk-tool")
