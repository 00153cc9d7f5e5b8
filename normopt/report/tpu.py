"""What the audit and the TPU compiler said about a model."""

from dataclasses import dataclass, field

from normopt.verification.verdict import Verdict


@dataclass(frozen=True)
class HostEvent:
    """An operation that leaves the device, at one place in the model."""

    operation: str
    module: str
    phase: str  # "forward" or "backward"
    line: str | None  # in the model's code, unless that is torch's own
    count: int  # in one step

    def place(self) -> str:
        return self.module + (f" ({self.line})" if self.line else "")

    def text(self) -> str:
        return f"{self.operation} in {self.place()}" + (", backward" if self.phase == "backward" else "")


@dataclass(frozen=True)
class XlaRun:
    """One model's steps on torch-xla. If there is a `problem`, they did not finish, and the lists prove nothing."""

    fallbacks: list[HostEvent] = field(default_factory=list)  # run on the host, for want of a lowering
    syncs: list[HostEvent] = field(default_factory=list)  # Python waits for a value from the device
    recompilations: int = 0  # in a step that follows two equal ones
    cpu_only: list[HostEvent] = field(default_factory=list)  # fallbacks of XLA's CPU device that a TPU does not have
    problem: str | None = None

    def findings(self, fallback: str = "host fallback") -> list[str]:
        """Everything that would slow the model on a TPU, or keep it from running, one phrase for each kind."""
        found = [self.problem] if self.problem else []
        for kind, events in ((fallback, self.fallbacks), ("host sync", self.syncs)):
            if events:
                more = f", and {len(events) - 1} more" if len(events) > 1 else ""
                found.append(f"{kind}: {events[0].text()}{more}")
        if self.recompilations:
            found.append(f"it is compiled again in every step ({self.recompilations} in the last)")
        return found


@dataclass(frozen=True)
class Audit:
    device: str  # "CPU" or "TPU"
    step: str  # "inference" or "training"
    before: XlaRun
    after: XlaRun
    verdict: Verdict | None = None  # on the converted module's outputs there; None if they were not compared
    library: str = "torch-xla"  # or "jax", where nothing runs, and `fallbacks` are the operators that it lacks
    jax: "Audit | None" = None  # the audit of that library, beside torch-xla's

    def parts(self) -> list["Audit"]:
        return [self.jax, self] if self.jax else [self]

    def scope(self) -> str:
        return f"in one {self.step} step, on the {self.device} device" if self.ran else "in the captured forward pass"

    @property
    def ran(self) -> bool:
        return self.library == "torch-xla"

    def counts(self) -> list[tuple[str, str, str]]:
        """Each kind of finding, with its number in one step before and after."""

        def numbers(run: XlaRun) -> list[str]:
            totals = (sum(e.count for e in run.fallbacks), sum(e.count for e in run.syncs), run.recompilations)
            return ["?" if run.problem else str(total) for total in totals]

        kinds = ("host fallbacks", "host syncs", "recompilations") if self.ran else ("calls that jax lacks",)
        return list(zip(kinds, numbers(self.before), numbers(self.after), strict=False))

    def events(self) -> list[tuple[str, str, HostEvent]]:
        """Each event as ("before" or "after", its kind, the event)."""
        return [
            (when, kind, event)
            for when, run in (("before", self.before), ("after", self.after))
            for kind, events in (("fallback" if self.ran else "lacks", run.fallbacks), ("sync", run.syncs))
            for event in events
        ]


@dataclass(frozen=True)
class Rounding:
    """The accuracy with bfloat16 products, against the original's float32."""

    file: str | None  # the program that was measured; None if the rounding was emulated on the module
    your_inputs: bool  # or else seeded noise
    count: int
    error: float  # as a fraction of the output's scale
    snr_db: float | None
    top1_agreement: float | None

    def top1_text(self) -> str:
        return f"top-1 agrees on {round((self.top1_agreement or 0) * self.count)} of {self.count}"

    def text(self) -> str:
        figures = [f"error {self.error:.1e}"]
        figures += [f"SNR {self.snr_db:.0f} dB"] if self.snr_db is not None else []
        figures += [self.top1_text()] if self.top1_agreement is not None else []
        return ", ".join(figures)

    def meaning(self) -> str:
        source = "your inputs" if self.your_inputs else "noise (--inputs takes real data)"
        if self.file:
            return f"{self.file} on {source}; the module and other files stay float32"
        return f"emulated on {source}: what --precision bf16 would cost, and torch-xla's default on a TPU"


@dataclass(frozen=True)
class Estimate:
    """The TPU compiler's figures for one call of a program. None of them is a timing."""

    compiles: bool
    problem: str | None = None
    memory_bytes: int | None = None  # arguments, outputs, temporaries and code
    flops: int | None = None
    bytes_moved: int | None = None
    estimated_cycles: int | None = None


@dataclass(frozen=True)
class Compilation:
    chip: str
    chip_memory_bytes: int  # of one device
    original: Estimate
    converted: Estimate
    label: str = "the compiler's estimates, not timings"
    format: str = "jax"  # of the program that was compiled
    training: Estimate | None = None  # of the training program's forward and backward pass

    def columns(self) -> dict[str, Estimate]:
        found = {"original": self.original, "converted": self.converted}
        return found | {"training step": self.training} if self.training else found

    def rows(self) -> list[tuple[str, ...]]:
        """Each figure in words, for each of the columns."""

        def column(estimate: Estimate) -> list[str]:
            memory = _scaled(estimate.memory_bytes, "B")
            if estimate.memory_bytes is not None:
                memory += f" ({estimate.memory_bytes / self.chip_memory_bytes:.1%})"
            figures = _scaled(estimate.flops), _scaled(estimate.bytes_moved, "B"), _scaled(estimate.estimated_cycles)
            return ["yes" if estimate.compiles else "no", memory, *figures]

        memory = f"memory, of {self.chip_memory_bytes / 2**30:.0f} GiB"
        names = ("compiles", memory, "FLOPs", "bytes moved", "estimated cycles")
        return list(zip(names, *map(column, self.columns().values()), strict=True))


def _scaled(number: int | None, unit: str = "") -> str:
    if number is None:
        return "-"
    power = min((len(str(number)) - 1) // 3, 4)
    return f"{number / 1000**power:.4g} {('', 'k', 'M', 'G', 'T')[power]}{unit}".strip()
