"""The patterns by which autolaunch recognises errors of Python, torch, NCCL, drivers and the kernel.

An error's text only chooses whom to suspect and whether to test the nodes. It is never a verdict on a node.
"""

from __future__ import annotations

import enum
import functools
import re
from typing import Literal, NamedTuple

_LONGEST_LINE = 200
_CPP_STACK = ("Exception raised from", "frame #")  # torch's C++ stack, which may have any word in it


class ErrorPattern(enum.Enum):
    """The regular expressions that recognise errors. Each is compiled on first use, which saves start-up time."""

    # The parts of a worker's stderr.
    RANK_PREFIX = r"(?m)^\[rank\d+\]: ?"  # torch puts it before each line of a traceback
    TRACE_START = r"Traceback \(most recent call last\)(?!: \(RANK)|Fatal Python error|terminate called"
    CHAINED = r"^(During handling of the above exception|The above exception was the direct cause)"
    AT_SHUTDOWN = r"^(Exception ignored|Error in atexit)"  # printed after the exception that ended the script
    THREAD_HEADING = r"^(Current t|T)hread 0x"
    FRAME_FILE = r'(?m)^ +File "(.*?)"'
    EXCEPTION_LINE = r"(?m)^[\w.]*(?:Error|Exception)\b.*"
    USAGE_ERROR = r"(?im)^(?:\S+: )?error: .*"  # as argparse and click word it
    # A distributed checkpoint raises one rank's error on all ranks, and says whose it is.
    ERROR_OF_RANK = r"Traceback \(most recent call last\): \(RANK (\d+)\)"
    # torch's NCCL watchdog logs an error, then that it has detected it, and then sleeps for a minute before it aborts.
    WATCHDOG_ERROR = r"Watchdog caught collective operation timeout|raised the following async exception"
    WATCHDOG_GAVE_UP = r"detected by watchdog at work"
    # The other end of a connection: ADDRESS<PORT> in NCCL's errors, and [ADDRESS]:PORT in gloo's.
    PEER_ADDRESS = r"([\w.:-]+)(?:%\w+)?<\d+>|\[([\w.:-]+)\]:\d+"
    READ_ONLY = r"Read-only file system"
    PATH = r"""(?<![\w/])/[^\s'"]+"""

    # Trouble at the other end of a connection, as gloo, NCCL and the store word it.
    LOST_PEER = (
        r"ncclRemoteError|Gloo connectFullMesh|DistNetworkError|DistStoreError|Failed to recv, got 0 bytes"
        r"|Watchdog caught collective operation timeout|NCCL communicator was aborted|failed to pass monitoredBarrier"
        r"|Terminating the process after attempting to dump debug info"  # torch's heartbeat monitor
    )
    # Any library may say these of its own connections, so they mean a lost peer only if they come from torch.
    CONNECTION_TROUBLE = (
        r"Connection (closed by (remote )?peer|reset by peer|refused)|remote process exited|Read error|Broken pipe"
        r"|Socket (closed|Timeout)|Timed out waiting|connectFullMesh"
    )
    FROM_TORCH = r"gloo/|c10d|NCCL|TCPStore"
    PORT_TAKEN = r"EADDRINUSE"
    TIMEOUT = r"(?i)timed out|timeout|watchdog hang"

    # Mistakes for which autolaunch has a hint.
    OUT_OF_GPU_MEMORY_IN_NCCL = r"(?:Cuda|HIP) failure .*out of memory"
    # The report of a crash in which no thread was running Python code, as happens only while the interpreter exits.
    CRASH_AT_EXIT = r'(?s)Fatal Python error(?!.*File ").*<no Python frame>'
    SAME_GPU = r"Duplicate GPU|Multiple Ranks are using the same GPU"  # the second is from NCCL 2.30.3
    NO_SUCH_GPU = r"invalid device ordinal"
    WANTS_HIP_LIST = r"HIP_VISIBLE_DEVICES instead of ROCR_VISIBLE_DEVICES"  # Ray says this

    @property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.value)

    def is_in(self, text: str) -> bool:
        return bool(self.regex.search(text))


class Origin(enum.Enum):
    """Where an error usually comes from."""

    SCRIPT = enum.auto()  # or its installation, its limits or another job; no test of the hardware would find it
    EITHER = enum.auto()  # more often the script than the hardware
    HARDWARE = enum.auto()  # or something else that belongs to one node


Part = Literal["gpu", "network", "disk", ""]

# The first row that matches anywhere in an error's text decides. So the specific rows come before the general ones,
# because NCCL, for one, reports "out of memory" a few lines below "unhandled cuda error".
KNOWN_ERRORS: tuple[tuple[Origin, Part, str], ...] = (
    (
        Origin.HARDWARE,
        "gpu",
        r"\bECC (error|uncorrect)|[Uu]ncorrect(able|ed) (ECC|NVLink)|(ECC|Nvlink)Uncorrectable|fallen off the bus"
        r"|GPU is lost|HW Exception by GPU",
    ),
    (
        Origin.SCRIPT,
        "gpu",
        r"(?i:out.?of.?memory)|MemoryAllocation|ALLOC_FAILED|device-side assert triggered|ErrorAssert"
        r"|(?:error:|failure \d*) ?'?invalid (device|argument|value|config)|ErrorInvalid(Device|Value|Config|Ptx)"
        r"|STATUS_(INVALID_VALUE|NOT_SUPPORTED|BAD_PARAM)|no kernel image|NoKernelImage|unsupported toolchain"
        r"|UnsupportedPtx|too many resources|OutOfResources|OUT_OF_RESOURCES|forked subprocess|initialization error"
        r"|stream is capturing|during capture|StreamCapture|busy or unavailable|driver version|too old"
        r"|invalid usage|ncclInvalid(Usage|Argument)|Duplicate GPU|using the same GPU",
    ),
    (
        Origin.SCRIPT,
        "",
        r"(?i)allocate memory|shared memory|/dev/shm|too many open files|can't start new|address already in use"
        r"|disk quota exceeded|undefined symbol|libuv",
    ),
    (
        Origin.EITHER,
        "gpu",
        r"illegal (memory access|instruction)|misaligned address|Error(Illegal|Misaligned)|Memory access fault by GPU"
        r"|APERTURE_VIOLATION|HSA_STATUS_ERROR_EXCEPTION|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_|rocblas_status_",
    ),
    (
        Origin.HARDWARE,
        "gpu",
        r"unspecified launch failure|ErrorLaunch(Failure|Timeout)|CUDA (unknown error|driver initialization)|\bXid\b"
        r"|(CUDA|HIP) error: unknown error|system not yet initialized|No (CUDA|HIP) GPUs are available"
        r"|HSA_STATUS_ERROR",
    ),
    (
        Origin.HARDWARE,
        "network",
        r"No route to host|Network is (unreachable|down)|Host is (unreachable|down)|E(HOST|NET)UNREACH"
        r"|NET/(IB|OFI)\b.*([Ee]rror|failed|Got completion)|\bibv_\w+ failed|IBV_WC_\w+_ERR"
        r"|[Cc]onnect to \S+<\d+> .*timed out",
    ),
    (
        Origin.HARDWARE,
        "disk",
        r"No space left on device|ENOSPC|Input/output error|Read-only file system|Transport endpoint is not connected"
        r"|nowhere to write",
    ),
    (Origin.EITHER, "disk", r"Stale file handle|PytorchStreamWriter failed writing"),
    (Origin.EITHER, "network", r"ncclSystemError|unhandled system error|ncclInternalError"),
    (
        Origin.EITHER,
        "gpu",
        r"CUDA (driver )?(error|failure)|[Cc]uda failure|cudaError[A-Z]|CUDA_ERROR_|(HIP|ROCm) (error|failure)"
        r"|hipError[A-Z]|ncclUnhandledCudaError",
    ),
    (
        Origin.SCRIPT,
        "",
        r"^(Import|ModuleNotFound|Attribute|Type|Value|Name|Key|Index|Assertion|NotImplemented|\w*Memory|Permission)"
        r"Error\b|(?i:permission denied|not permitted)",
    ),
)


class KnownError(NamedTuple):
    origin: Origin
    part: Part
    line: str  # the one that matched


@functools.lru_cache(maxsize=2**15)  # every rank's error is looked at many times while the job ends
def classify(error: str) -> KnownError | None:
    """Look an error's whole text up in KNOWN_ERRORS.

    >>> classify("ncclUnhandledCudaError: Call to CUDA function failed.\\nCuda failure 2 'out of memory'").origin.name
    'SCRIPT'
    """
    lines = [line for line in message_lines(error) if not line.startswith(_CPP_STACK)]
    for origin, part, pattern in KNOWN_ERRORS:
        for line in filter(re.compile(pattern).search, lines):
            return KnownError(origin, part, line.strip()[:_LONGEST_LINE])
    return None


def main_line(error: str) -> str:
    """Return the line of an error's text that says most, or an empty string if none looks like an error."""
    if (known := classify(error)) and (known.part or known.origin is not Origin.SCRIPT):
        return known.line
    lines = ErrorPattern.EXCEPTION_LINE.regex.findall(error) or ErrorPattern.USAGE_ERROR.regex.findall(error)
    return "".join(lines[-1:])[:_LONGEST_LINE]


def signature(line: str) -> str:
    """Return a line without the numbers, addresses and paths in which copies of one error differ.

    >>> signature("OSError: [Errno 28] No space left on device: '/run/tmpkq' on 10.0.0.3")
    "OSError: [Errno #] No space left on device: '#' on #.#.#.#"
    """
    return re.sub(rf"{ErrorPattern.PATH.value}|0x[\da-f]+|\b[\da-f]*\d[\da-f]*\b|\d+", "#", line)


def message_lines(error: str) -> list[str]:
    """Return an error's lines without its frames and their source, in which any word may occur.

    >>> message_lines('  File "xid.py", line 1\\n    raise OSError("Xid")\\nValueError: loss is NaN')
    ['ValueError: loss is NaN']
    """
    return [line for line in error.split("\n") if not line.startswith(("    ", '  File "'))]
