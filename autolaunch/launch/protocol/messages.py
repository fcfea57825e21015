"""Every message of the control connection. They hold numbers and names, never a command or an environment."""

# Without `from __future__ import annotations`: compiling every annotation's text would slow each start.

from typing import Annotated, Any, Literal, NamedTuple, Union, get_args

from autolaunch.formats.layout import Layout
from autolaunch.formats.mapping import Worker
from autolaunch.launch.policies import POLICIES, Policy
from autolaunch.launch.processes import ErrorRecord
from autolaunch.launch.settings import Purpose, StreamNumber, WorkerCount

Address = Annotated[str, r"[\w.:%\[\]-]+"]
SignalName = Annotated[str, r"SIG[A-Z0-9]+"]


# The handshake. Every version must be able to read these messages, so that it can say that the versions differ.


class Challenge(NamedTuple):
    nonce: str


class Hello(NamedTuple):
    version: str
    nonce: str
    proof: str
    name: str  # empty from a launcher that only asks whether this is its job's coordinator
    node_rank: int | None = None  # if its launcher was told one
    nnodes: tuple[int, int] | None = None
    address: str | None = None  # from --local-addr
    job: dict[str, str] = {}  # noqa: RUF012 - what launchers without a secret must agree on, such as the user


class Proof(NamedTuple):
    proof: str = ""  # empty for a peer of another job


class Refused(NamedTuple):
    reason: str
    fix: str = ""


class Welcome(NamedTuple):
    name: str
    heartbeat: float | None


class Beat(NamedTuple):
    pass


# The coordinator's questions, each followed by its answer.


class ProbeNode(NamedTuple):
    check_command: bool
    hardware: bool  # False where nodes are simulated
    excluded: tuple[str, ...] = ()  # nodes that have joined, but must be left alone


class Probed(NamedTuple):
    cluster: Any = None  # a cluster file of this one node
    notes: tuple[str, ...] = ()
    cpus: int = 0  # how many were granted
    nproc_per_node: WorkerCount | None = None  # that of its own launcher
    nccl_variables: tuple[tuple[str, str], ...] = ()  # those that choose NICs
    error: ErrorRecord | None = None
    baseline: Any = None  # the hardware's error counters at the start; they stay with the agent


class FindPorts(NamedTuple):
    how_many: int
    wanted: int | None


class Ports(NamedTuple):
    free: tuple[int, ...]
    wanted_is_taken: bool


class Listen(NamedTuple):
    """Have the node answer every connection with `token`, until StopListening."""

    token: str
    address: Address  # where peers are thought to reach this node
    store_port: int  # 0 on all but rank 0's node


class Listening(NamedTuple):
    port: int
    store_port: int
    addresses: tuple[Address, ...]  # likeliest first
    by_name: Address | None  # what gloo takes if it is told no interface
    interfaces: tuple[tuple[str, str], ...]  # each interface with its first address, if it has one
    is_stated: bool  # whether `interfaces` come from the user's GLOO_SOCKET_IFNAME


class Dial(NamedTuple):
    calls: tuple[tuple[Address, int, str], ...]  # host, port and the token that should answer


class Dialed(NamedTuple):
    problems: tuple[str, ...]  # for each call, why it failed, or "" if it got through


class ReadStates(NamedTuple):
    """Ask where each rank is."""

    may_signal: bool  # for a stack that py-spy cannot read
    movement: bool = False  # watch the stacks for a second
    calls: bool = False  # list the recorder's calls, which queries CUDA events; only for a job that stands still
    lines: tuple[int, ...] = ()  # ask only these ranks, and for their calls' source lines too, which takes the GIL
    # The job may be healthy, so list NCCL's calls only where some are queued. A rank that captures a graph has none.
    is_early: bool = False


class Call(NamedTuple):
    """A collective, a send or a receive, as torch's flight recorder has it."""

    group: str
    number: int  # of the group's collectives so far
    kind: str
    state: Literal["queued", "started", "done"] = "queued"  # only --gpu-timing shows "started"
    size: str = ""  # empty for a kind whose ranks may pass different sizes
    peer: int | None = None  # the other rank of a send or receive
    is_unusual: bool = False  # the rank has not followed its previous call with this one before
    line: str = ""  # the script's frame that made it


class Group(NamedTuple):
    """How far one rank has come in a process group."""

    name: str
    members: tuple[tuple[int, int, int], ...]  # runs of (first, count, stride); empty if torch does not say
    entered: int  # the number of its last collective
    finished: int


class RankState(NamedTuple):
    rank: int
    stack: tuple[str, ...] = ()  # of the main thread, innermost frame first
    loader_stack: tuple[str, ...] = ()  # of a data loader's process that it waits for
    blocked_in: str = ""  # the function of torch.distributed that the main thread is in
    calls: tuple[Call, ...] = ()  # the last few that are done and the first few that are not, oldest first
    groups: tuple[Group, ...] = ()
    is_recorded: bool = False  # `calls` and `groups` were read
    is_timed: bool = False  # torch times its calls on the GPU
    uses_nccl: bool = False
    moved: bool = False  # the main thread was seen in different places
    holds_gil: bool = False
    stopped: bool = False
    is_exiting: bool = False  # its script has ended


class States(NamedTuple):
    ranks: tuple[RankState, ...]


class ReadSymptoms(NamedTuple):
    ranks: tuple[tuple[int, int | None, str | None, str | None], ...]  # each with its GPU, that GPU's UUID and its NIC


class RankSymptom(NamedTuple):
    rank: int
    kind: Literal["throttled", "ecc", "xid", "link", "port down"]
    text: str
    is_fault: bool  # a mere power cap is none


class HardwareSymptoms(NamedTuple):
    """What is wrong with those GPUs and NICs now, faults first."""

    symptoms: tuple[RankSymptom, ...]


class Profile(NamedTuple):
    """Ask how some ranks spend a few seconds."""

    ranks: tuple[int, ...]
    seconds: int


class Place(NamedTuple):
    frame: str
    share: float  # of the main thread's time
    is_cpus: bool  # the thread sleeps or reads there, so it is surely not waiting for its GPU
    share_in_calls: float = 0  # the part of `share` that the thread spends inside calls of torch.distributed


class RankProfile(NamedTuple):
    rank: int
    places: tuple[Place, ...]
    gil_share: float
    is_in_pipeline: bool = False  # it was seen in a pipeline's schedule, or in a send or a receive


class Profiles(NamedTuple):
    ranks: tuple[RankProfile, ...]


class ReadLoads(NamedTuple):
    gpus: tuple[tuple[int, int, str | None], ...]  # each with its rank, its number and its UUID
    seconds: int  # over which utilisation is averaged


class GpuLoad(NamedTuple):
    rank: int
    utilisation: float | None  # the share of time in which a kernel ran
    clock: float | None  # as a share of the highest
    is_held_back: bool  # by heat, power or a setting, and not for want of work


class GpuLoads(NamedTuple):
    gpus: tuple[GpuLoad, ...]


class Ping(NamedTuple):
    pass


class Pong(NamedTuple):
    pass


class Freeze(NamedTuple):
    pass


class Frozen(NamedTuple):
    saves: tuple[str, ...] = ()  # files that a kill would leave half written


# The coordinator's instructions.


class StopListening(NamedTuple):
    pass


class Watching(NamedTuple):
    report_seconds: float = 0  # 0: no reports


class StartWorkers(NamedTuple):
    """One node's share of the rank mapping."""

    purpose: Purpose
    attempt: int
    workers: tuple[Worker, ...]
    world_size: int
    node_rank: int
    node_count: int
    tasks_per_node: Annotated[str, r"[\d(x),]+"]  # in Slurm's notation
    nodelist: Annotated[str, r"[\w.,\[\]-]*"]  # in rank order; empty if Slurm's own list is that, or there is none
    gloo_interface: Annotated[str, r"[^\s\x00]*"]  # empty where gloo's own choice, or the user's, stands
    master_addr: Address
    master_port: int
    layout: Layout | None
    links: str
    endpoints: tuple[Address, ...]  # by rank, for Paddle only
    params: dict[str, Any]  # for the tracer, the trial's timer or the measuring program
    watching: Watching
    restarts: int = 0  # the attempts that failed; one that was stopped to grow does not count
    has_restart_left: bool = False  # so a standby is worth its memory
    lasting_id: Annotated[str, r"[0-9a-f]*"] = ""  # see Settings; of several launchers, only the coordinator knows it
    has_rdzv_id: bool = False  # the user's own name for the job, which stays its TORCHELASTIC_RUN_ID
    keeps_output: bool = False  # the coordinator wants a copy of all output, for `autolaunch logs`
    store_host: Address | Literal[""] = ""  # where the store listens; empty for every interface

    @property
    def policy(self) -> Policy:
        return POLICIES[self.purpose]


class SignalWorkers(NamedTuple):
    signal: SignalName
    is_last: bool = False  # it asks them to save and exit


class StopWorkers(NamedTuple):
    signal: SignalName
    by_user: bool  # and not because something failed


class Thaw(NamedTuple):
    """Let frozen workers go on, so that a save can finish."""


class KillWorkers(NamedTuple):
    pass


class ServeStore(NamedTuple):
    pass


class RemoveFiles(NamedTuple):
    """The scheduler is about to kill the agent."""


class EndAttempt(NamedTuple):
    """Every node has finished the attempt."""


class Written(NamedTuple):
    """Tells an agent that the coordinator has written this many bytes of its output."""

    stream: StreamNumber
    size: int


class InputIsFor(NamedTuple):
    """The answer to InputCame. A node drops its copy of what was typed for another node's debugger."""

    this_node: bool


class Warn(NamedTuple):
    text: str


class End(NamedTuple):
    status: int
    text: str


# The agent's reports.


class Output(NamedTuple):
    rank: int
    stream: StreamNumber
    base64: str
    is_shown: bool = True  # on the coordinator's console
    is_kept: bool = False  # in its output.txt
    is_path: bool = False  # the data names the file that has this stream


class Prompted(NamedTuple):
    """A rank has shown a debugger's prompt."""

    rank: int


class InputCame(NamedTuple):
    """The agent has read these bytes of the standard input that srun copies to every node."""

    start: int
    end: int


class Signalled(NamedTuple):
    signal: SignalName
    receiver: Literal["agent", "guard"]


# How a rank's waiting is measured. "blocked": the time in which its main thread is in a gloo call.
# "queued": the time with an NCCL call queued. "timed": the time that its NCCL calls take on the GPU.
# In the last two the GPU may compute meanwhile, so the waiting may cost nothing.
WaitingMeasure = Literal["blocked", "queued", "timed"]


class RankProgress(NamedTuple):
    rank: int
    collectives: int | None = None
    # Since the last report:
    seconds: float = 0
    waiting: float = 0  # seconds, for other ranks
    measure: WaitingMeasure = "blocked"


class Report(NamedTuple):
    printed: bool
    suspended: bool  # all of the node's workers are stopped
    ranks: tuple[RankProgress, ...]


class WorkerEvent(NamedTuple):
    """Something that a worker has done. Most of these pass on an event of inject/agent_pipe.py."""

    rank: int
    kind: Literal["loaded", "done", "progress", "store", "group", "mpi", "accelerate", "dying", "watchdog", "prompt"]
    fraction: float = 0  # of "progress"


class Tick(NamedTuple):
    """In a trial, a rank has finished that many steps or collectives."""

    rank: int
    number: int
    seconds: float  # on its node's clock


class Result(NamedTuple):
    rank: int
    value: Any


class Exited(NamedTuple):
    rank: int
    status: int  # negative for a signal
    began: float = 0  # when its trouble began, on its node's clock
    text: str = ""
    raised: bool = False  # an exception that nothing caught, before it was told to stop
    stopped: bool = False  # it had been told to stop
    out_of_memory: bool = False
    now: float = 0
    state: RankState | None = None  # the last that was known of it


class Nested(NamedTuple):
    """A worker has started a launcher; see inject/nesting.py."""

    rank: int
    launcher: str
    advice: str  # only ever shown


class AboutToWrite(NamedTuple):
    """A rank of a rehearsal was about to change one of the user's files, and now waits to be ended."""

    rank: int
    what: str  # such as "remove ckpt-004"; only ever shown


class CannotStart(NamedTuple):
    error: ErrorRecord


class Finished(NamedTuple):
    """Nothing of the attempt is left on this node."""

    log_directory: str | None


Message = Union[  # noqa: UP007 - easier to lay out than a chain of |
    Challenge | Hello | Proof | Refused | Welcome | Beat,
    ProbeNode | Probed | FindPorts | Ports | ReadStates | States | ReadSymptoms | HardwareSymptoms | Freeze | Frozen,
    Listen | Listening | Dial | Dialed | StopListening | Ping | Pong | Profile | Profiles | ReadLoads | GpuLoads,
    StartWorkers | SignalWorkers | StopWorkers | Thaw | KillWorkers | Written | Warn | End,
    ServeStore | RemoveFiles | EndAttempt | InputIsFor | Prompted | InputCame,
    Output | Signalled | Report | WorkerEvent | Nested | AboutToWrite | Tick | Result | Exited | CannotStart | Finished,
]
BY_NAME: dict[str, type[Message]] = {kind.__name__.lower(): kind for kind in get_args(Message)}
