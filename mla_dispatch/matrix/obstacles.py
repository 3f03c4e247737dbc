"""Why a rule cannot run. The same predicates select a kernel and explain the choice."""

from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, replace

from mla_dispatch.facts import FEATURES, Fact
from mla_dispatch.matrix.advice import if_safe, install_command, is_build, matches
from mla_dispatch.matrix.names import LAST_RESORT, VENDORS
from mla_dispatch.matrix.options import Options
from mla_dispatch.matrix.schema import Condition, Conditions, Matrix, Rule
from mla_dispatch.probing.environment import PREBUILT, Environment, Library


@dataclass(frozen=True)
class Obstacle:
    reason: str
    fix: str | None = None
    routine: bool = False  # it is another device's kernel, or a slower one
    unsuited: bool = False  # it does not take this model or cache


def unmet(conditions: Conditions, facts: Mapping[str, Fact]) -> list[str]:
    """The conditions that `facts` fail. One on a fact that is not given is not tested."""
    return [
        f"{name} {demand} (got {facts[name]})"
        for name, condition in conditions.items()
        if name in facts
        for demand in _bounds_missed(condition, facts[name])
    ]


def _bounds_missed(condition: Condition, value: Fact) -> Iterator[str]:
    if condition.one_of is not None and value not in condition.one_of:
        yield " or ".join(map(str, condition.one_of))
    if isinstance(value, str):
        return
    if condition.min is not None and value < condition.min:
        yield f"at least {condition.min}"
    if condition.max is not None and value > condition.max:
        yield f"at most {condition.max}"
    if condition.multiple_of is not None and value % condition.multiple_of:
        yield f"a multiple of {condition.multiple_of}"


def shortfalls(rule: Rule, facts: Mapping[str, Fact], features: Set[str]) -> list[str]:
    """How the work lies outside what the kernel declares."""
    missing = sorted(features - {*rule.features})
    return [
        *(f"needs {demand}" for demand in unmet(rule.when, facts)),
        *(f"lacks the feature {name} ({FEATURES[name].meaning})" for name in missing),
    ]


def assess(
    matrix: Matrix, op: str, rule: Rule, environment: Environment, short_of: list[str], options: Options
) -> tuple[Library | None, list[Obstacle]]:
    """The copy of the library that the rule would use, and everything that stands in its way."""
    obstacles = [*_option_obstacles(op, rule, environment, options)]
    hopeless = [
        *_device_obstacles(matrix, op, rule, environment, options),
        *(Obstacle(reason, unsuited=True) for reason in short_of),
    ]
    library, of_library = None, list[Obstacle]()
    if rule.backend == LAST_RESORT:
        of_library = [*_verdict_obstacles(rule, None, environment)]
    elif rule.backend not in options.disabled and (environment.copies(rule.backend) or not hopeless):
        # The probe skips a library that could not be used, so its absence from the list says nothing then.
        library, of_library = _pick_copy(matrix, rule, environment)
    obstacles += hopeless + of_library
    if hopeless:  # nothing that could be installed would help
        return library, [replace(obstacle, fix=None) for obstacle in obstacles]
    return library, [replace(obstacle, fix=if_safe(obstacle.fix, environment)) for obstacle in obstacles]


def _option_obstacles(op: str, rule: Rule, environment: Environment, options: Options) -> Iterator[Obstacle]:
    if rule.backend in options.disabled:
        yield Obstacle(f"disabled by {options.disabled[rule.backend]}")
    forced = options.forced.get(op)
    if forced not in (None, rule.backend):
        yield Obstacle(f"backends= forces {forced}")
    if options.strict and rule.backend == LAST_RESORT and environment.gpu:
        yield Obstacle("strict=True forbids the torch fallback on a GPU")


def _device_obstacles(
    matrix: Matrix, op: str, rule: Rule, environment: Environment, options: Options
) -> Iterator[Obstacle]:
    gpu = environment.gpu
    listed = any(choice.kernel == rule.id for choice in matrix.choices(op, gpu.sm if gpu else None))
    if gpu is None:
        interpreted = options.forced.get(op) == rule.backend and any(
            "interpreter" in copy.features for copy in environment.copies(rule.backend)
        )
        if not (listed and (rule.backend == LAST_RESORT or interpreted)):
            yield Obstacle("needs a CUDA GPU, and the device is the CPU", routine=True)
    elif not listed:
        homes = ", ".join(name.replace("sm", "SM") for name in matrix.homes(rule) if name != "cpu")
        this = f"routed as SM{gpu.sm}" if gpu.routed_from else f"SM{gpu.sm}"
        yield Obstacle(f"runs on {homes or 'no GPU'}, and this GPU is {this}", routine=True)
    elif gpu.routed_from and rule.backend in VENDORS:
        yield Obstacle(f"needs a real SM{gpu.sm}, and this SM{gpu.real_sm} is only routed as one")


def _pick_copy(matrix: Matrix, rule: Rule, environment: Environment) -> tuple[Library | None, list[Obstacle]]:
    installed = [copy for copy in environment.copies(rule.backend) if copy.status != "absent"]
    if not installed:
        return None, [Obstacle(f"{rule.backend} is not installed", install_command(rule.needs, environment))]
    obstacles = []
    for copy in installed:
        found = [*_copy_obstacles(matrix, rule, copy, environment)]
        if not found:
            return copy, [*_toolchain_obstacles(rule, copy, environment)]
        obstacles += found
    return None, obstacles


def _copy_obstacles(matrix: Matrix, rule: Rule, copy: Library, environment: Environment) -> Iterator[Obstacle]:
    needs, install = rule.needs, install_command(rule.needs, environment)
    name = " ".join(filter(None, (copy.distribution or copy.module, copy.version)))
    if copy.status != "ok":
        yield Obstacle(f"{name} is {copy.status}: {copy.error}", copy.fix or install)
        return
    since = f" (added in {needs.since})" if needs.since else ""
    for symbol, parameters in needs.symbols.items():
        if symbol not in copy.symbols:
            yield Obstacle(f"{name} has no {symbol}{since}", install)
        elif missing := [parameter for parameter in parameters if parameter not in copy.symbols[symbol]]:
            yield Obstacle(f"{symbol} of {name} does not take {', '.join(missing)}{since}", install)
    for feature in needs.features:
        if feature not in copy.features:
            yield Obstacle(f"this build of {name} lacks {feature}{since}", install)
    sm = environment.gpu.sm if environment.gpu else None
    for bad in matrix.known_bad:
        if (
            is_build(copy.distribution, copy.version, bad.distribution, bad.versions)
            and (bad.torch is None or matches(environment.toolchain.torch, bad.torch))
            and (bad.sm is None or sm in bad.sm)
        ):
            yield Obstacle(f"{name} is a known-bad build: {bad.reason}", bad.fix or install)
    yield from _verdict_obstacles(rule, copy.module, environment)


def _verdict_obstacles(rule: Rule, module: str | None, environment: Environment) -> Iterator[Obstacle]:
    for verdict in environment.verdicts:
        if (verdict.rule, verdict.module) == (rule.id, module) and not verdict.passed:
            yield Obstacle(f"failed when it was run here: {verdict.detail}", install_command(rule.needs, environment))


def _toolchain_obstacles(rule: Rule, copy: Library, environment: Environment) -> Iterator[Obstacle]:
    if environment.gpu is None:
        return
    toolchain, needs = environment.toolchain, rule.needs
    cuda = needs.cuda_by_sm.get(environment.gpu.real_sm, needs.cuda)
    nvcc = None if PREBUILT in copy.features else needs.nvcc
    if cuda and not matches(toolchain.torch_cuda, f">={cuda}"):
        yield Obstacle(
            f"needs torch built for CUDA {cuda} or newer (got {toolchain.torch_cuda or 'a CPU build'})",
            None if environment.engines else f"install a torch built for CUDA {cuda} or newer",
        )
    if nvcc and not matches(toolchain.nvcc, f">={nvcc}"):
        yield Obstacle(
            f"compiles its kernels with nvcc {nvcc} or newer (found {toolchain.nvcc or 'none'})",
            f"install the CUDA toolkit, {nvcc} or newer, and set CUDA_HOME",
        )
