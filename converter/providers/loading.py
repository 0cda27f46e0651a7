"""Finds and loads providers. Only the caller and installed packages name them: a model never does."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from onnx2mnn.errors import ProviderError, UsageError, did_you_mean, printable
from onnx2mnn.option import need

if TYPE_CHECKING:
    from onnx2mnn.converter.providers.schema import ProvidedOperator
    from onnx2mnn.transforms.frontend.registry import Registry, Rule

ENTRY_POINT_GROUP = "onnx2mnn.providers"

Provider: TypeAlias = str | os.PathLike[str] | ModuleType
"""A module, its name, or the path of its file."""


class _Loaded(NamedTuple):
    source: str
    """How messages and `onnx2mnn ops` name it."""
    module: ModuleType
    operators: tuple[ProvidedOperator, ...]


class Providers:
    """Loads the installed plug-ins and the `given` providers, for one call. Nothing is registered anywhere else."""

    def __init__(self, given: Sequence[Provider] | None = ()) -> None:
        need(isinstance(given, list | tuple | None), "providers must be a list of modules, module names or paths")
        self._loaded: list[_Loaded] = []
        for new in (*_load_plug_ins(), *map(_load, given or ())):
            if not any(_is_same(new, old) for old in self._loaded):
                self._loaded.append(new)
        self._registry = self._combine_rules() if self._loaded else None

    @property
    def registry(self) -> Registry:
        from onnx2mnn.transforms.frontend.registry import builtin_registry

        return self._registry or builtin_registry()

    def make_kernels(self, opsets: Mapping[str, int]) -> dict[tuple[str, str], Callable[..., Any]]:
        """Return the reference kernels for a model that imports `opsets`."""
        if not self._loaded:
            return {}
        from onnx2mnn.converter.providers.calls import make_kernel

        return {
            (operator.domain, operator.op_type): make_kernel(operator, source)
            for operator, source in self._operators().items()
            if opsets.get(operator.domain, 0) in operator.opsets
        }

    def files(self) -> list[Path]:
        """Return the source files of the providers."""
        return [path for loaded in self._loaded for path in _list_files(loaded)]

    def code(self) -> list[bytes]:
        """Return the source that the operators come from."""
        return [text for code in sorted(map(_read_code, self._loaded)) for text in code]

    def _operators(self) -> dict[ProvidedOperator, str]:
        return {operator: loaded.source for loaded in self._loaded for operator in loaded.operators}

    def _combine_rules(self) -> Registry:
        from onnx2mnn.converter.providers.calls import make_rule
        from onnx2mnn.transforms.frontend.registry import Registry, builtin_registry

        builtin, operators = builtin_registry(), self._operators()
        kept = list(builtin.rules)
        for operator, source in operators.items():
            _check_claim(operator, source, builtin)
            kept = [part for rule in kept for part in _keep_unreplaced(rule, operator)]
        try:
            return Registry([*kept, *(make_rule(operator, source) for operator, source in operators.items())])
        except UsageError as clash:
            raise ProviderError(printable(f"{clash}; remove one of them")) from None


def is_file_name(provider: str) -> bool:
    return provider.endswith(".py") or "/" in provider or os.sep in provider


def _check_claim(operator: ProvidedOperator, source: str, builtin: Registry) -> None:
    claims = builtin.claims(operator.domain, operator.op_type)
    taken = [rule for rule in claims if any(opset in operator.opsets for opset in rule.opsets)]
    if not operator.replaces and not all(rule.overridable for rule in taken):
        cause = f"{operator.label} is claimed by both onnx2mnn and {source}"
        raise ProviderError(printable(f"{cause}; declare it with replaces=True, or give it a domain of its own"))
    if operator.replaces and not taken:
        hint = "" if claims else did_you_mean(operator.label, {rule.label for rule in builtin.rules})
        cause = f"{source} says that it replaces {operator.label}, which is not built in at its opsets"
        raise ProviderError(printable(cause + (hint or "; remove replaces=True")))


def _keep_unreplaced(rule: Rule, operator: ProvidedOperator) -> list[Rule]:
    """Return the parts of `rule` for the opsets that `operator` leaves to it."""
    if (rule.domain, rule.op_type) != (operator.domain, operator.op_type):
        return [rule]
    own, taken = rule.opsets, operator.opsets
    parts = range(own.start, min(own.stop, taken.start)), range(max(own.start, taken.stop), own.stop)
    return [rule._replace(opsets=part) for part in parts if part]


def _load_plug_ins() -> Iterator[_Loaded]:
    if not any(map(_may_hold_plug_in, sys.path)):
        return
    from importlib.metadata import entry_points

    for point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: (point.name, point.value)):
        source = f"the plug-in {point.dist.name if point.dist else point.name}"
        with _blame_load_errors(source, None, "correct it, or uninstall it"):
            module = point.load()
            if not isinstance(module, ModuleType):
                raise ProviderError(f"its entry point must name a module, not {point.value}")
        yield _collect(source, module)


def _may_hold_plug_in(place: str) -> bool:
    """Tell whether a plug-in may be installed. It imports and parses nothing, so it takes under a millisecond."""
    try:
        names = os.listdir(place or ".")
    except OSError:
        return os.path.isfile(place)  # an archive
    for name in names:
        if name.lower().endswith((".dist-info", "egg-info")):
            with suppress(OSError), open(os.path.join(place, name, "entry_points.txt"), "rb", 0) as file:
                if ENTRY_POINT_GROUP.encode() in file.read():
                    return True
    return False


def _load(provider: Provider) -> _Loaded:
    if isinstance(provider, ModuleType):
        return _collect(f"the provider {provider.__name__}", provider)
    if not isinstance(provider, str | os.PathLike):
        raise UsageError(f"a provider is a module, a module's name or a path, not {type(provider).__name__}")
    name = os.fspath(provider)
    source, is_file = f"the provider {name}", not isinstance(provider, str) or is_file_name(name)
    need(not is_file or os.path.isfile(name), f"{source} is not a file; check the path")
    with _blame_load_errors(source, name, "correct the provider"):
        module = _run_file(name) if is_file else _import(name)
    if module is None:
        raise UsageError(
            printable(f"{source} is not an installed module; install it, or give the path of its .py file")
        )
    return _collect(source, module)


def _import(name: str) -> ModuleType | None:
    if not all(part.isidentifier() for part in name.split(".")):
        return None
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            return None
        raise


def _run_file(path: str) -> ModuleType:
    """Run a provider's file as a new module, from the source and not from a .pyc, so that an edit always counts."""
    module = ModuleType(f"_onnx2mnn_provider_{os.urandom(6).hex()}")
    module.__file__ = os.path.abspath(path)
    sys.modules[module.__name__] = module  # dataclasses look their module up while they are defined
    try:
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        del sys.modules[module.__name__]
    return module


@contextmanager
def _blame_load_errors(source: str, file: str | None, remedy: str) -> Iterator[None]:
    from onnx2mnn.converter.providers.calls import describe_exception

    try:
        yield
    except (Exception, SystemExit) as error:
        cause = describe_exception(error, file)
        raise ProviderError(printable(f"{source} does not load: {cause}; {remedy}")) from error


def _collect(source: str, module: ModuleType) -> _Loaded:
    from onnx2mnn.converter.providers.schema import ProvidedOperator

    held = [item for value in vars(module).values() for item in (value if type(value) in (list, tuple) else [value])]
    operators = tuple(dict.fromkeys(item for item in held if isinstance(item, ProvidedOperator)))
    if not operators:
        raise ProviderError(
            printable(f"{source} declares no operator; decorate a function with onnx2mnn.provider.operator")
        )
    return _Loaded(source, module, operators)


def _is_same(a: _Loaded, b: _Loaded) -> bool:
    """Tell whether two providers are one, as one that is both installed and named by its file is."""
    alike = [operator.label for operator in a.operators] == [operator.label for operator in b.operators]
    from_files = all(vars(loaded.module).get("__file__") for loaded in (a, b))
    return a.module is b.module or (alike and from_files and _read_code(a) == _read_code(b))


def _read_code(loaded: _Loaded) -> list[bytes]:
    """Return the module's own source, then those of its package and of the modules that it imports."""
    texts = [path.read_bytes() for path in dict.fromkeys(_list_files(loaded)) if path.is_file()]
    return texts[:1] + sorted(texts[1:])


def _list_files(loaded: _Loaded) -> Iterable[Path]:
    functions = [function for operator in loaded.operators for function in (operator.transform, operator.reference)]
    named = [value for name, value in vars(loaded.module).items() if not name.startswith("__")]
    homes = [
        item if isinstance(item, ModuleType) else sys.modules.get(str(getattr(item, "__module__", "")))
        for item in (loaded.module, *named, *functions)
    ]
    yield from (Path(file) for home in homes if (file := getattr(home, "__file__", None)) and file.endswith(".py"))
    for folder in getattr(sys.modules.get(loaded.module.__name__.partition(".")[0]), "__path__", ()):
        yield from Path(folder).rglob("*.py")
