"""A host thread and GPU streams, simulated without any of traceql's code, to hold its predictions against.

A program is one step's instructions. `simulate` runs it many times and gives the trace and the true step time.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import median

CALL, LATENCY, BETWEEN, WAKE = 6, 4, 1, 3  # microseconds, as are all times here


@dataclass(frozen=True)
class Do:
    what: str  # host, data, kernel, graph, record, wait or sync
    us: float = 0
    name: str = "gemm"
    stream: int = 7
    nodes: tuple = ()  # of a graph


def kernels(count, us, name="gemm", *, stream=7, host=10):
    return [Do("host", host), Do("kernel", us, name, stream)] * count


def changed(program, *, faster=None, without=(), graphs=False):
    def one(do):
        if do.what == "graph":
            return replace(do, nodes=tuple(map(one, do.nodes)))
        if do.what == "kernel":
            return replace(do, us=do.us / (faster or {}).get(do.name, 1))
        return replace(do, us=0) if do.what in without or (graphs and do.what == "host") else do

    return [one(do) for do in program]


@dataclass
class Machine:
    call_us: float = CALL
    depth: int = 1024
    sync_records: bool = False
    launches_block: bool = False  # as with CUDA_LAUNCH_BLOCKING=1
    now: float = 1000
    events: list = field(default_factory=list)
    free: dict = field(default_factory=lambda: defaultdict(float))
    queued: list = field(default_factory=list)
    marks: dict = field(default_factory=dict)
    correlation: int = 0

    def emit(self, category, name, start, end, tid=1, **args):
        pid = 1 if tid == 1 else 0
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "pid": pid,
                "tid": tid,
                "ts": round(start, 3),
                "dur": round(end - start, 3),
                "args": args,
            }
        )

    def call(self, name, until=0.0):
        self.correlation += 1
        start, self.now = self.now, max(self.now, until) + self.call_us
        self.emit("cuda_runtime", name, start, self.now, correlation=self.correlation)

    def launch(self, name, nodes):
        self.queued = sorted(end for end in self.queued if end > self.now)
        self.call(name, self.queued[-self.depth] if len(self.queued) >= self.depth else 0)
        for node in nodes:
            start = max(self.now + LATENCY, self.free[node.stream] + BETWEEN)
            self.free[node.stream] = start + node.us
            self.emit(
                "kernel",
                node.name,
                start,
                start + node.us,
                node.stream,
                correlation=self.correlation,
                stream=node.stream,
                device=0,
            )
        self.queued.append(self.free[nodes[-1].stream])
        if self.launches_block:
            call, self.now = self.events[-1 - len(nodes)], self.queued[-1] + WAKE
            call["dur"] = round(self.now - call["ts"], 3)

    def run(self, do):
        start = self.now
        if do.what in ("host", "data"):
            self.now += do.us
            if do.what == "data":
                self.emit(
                    "user_annotation", "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", start, self.now
                )
        elif do.what in ("kernel", "graph"):
            self.launch("cudaGraphLaunch" if do.nodes else "cudaLaunchKernel", do.nodes or [do])
        elif do.what == "record":
            self.call("cudaEventRecord")
            self.marks[do.name] = (self.free[do.stream], do.stream, self.correlation)
        elif do.what == "wait":
            self.call("cudaStreamWaitEvent")
            time, stream, recorded_by = self.marks[do.name]
            self.free[do.stream] = max(self.free[do.stream], time)
            if self.sync_records:
                facts = {
                    "wait_on_stream": stream,
                    "wait_on_cuda_event_record_corr_id": recorded_by,
                    "cuda_sync_kind": "Stream Wait Event",
                }
                self.emit(
                    "cuda_sync",
                    "Stream Wait Event",
                    start,
                    self.now,
                    do.stream,
                    correlation=self.correlation,
                    stream=do.stream,
                    device=0,
                    **facts,
                )
        else:
            self.call("cudaDeviceSynchronize", max(self.free.values(), default=0) + WAKE - self.call_us)


def simulate(program, path=None, *, steps=12, **machine):
    machine, ends = Machine(**machine), []
    for step in range(steps):
        start = machine.now
        for do in program:
            machine.run(do)
        machine.emit("user_annotation", f"ProfilerStep#{step}", start, machine.now)
        ends.append(max(machine.now, *machine.free.values()))
    if path:
        path.write_text(json.dumps({"traceEvents": machine.events}))
    return 1000 * median(later - earlier for earlier, later in pairwise(ends[1:]))
