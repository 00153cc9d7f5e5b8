"""Find all that some Python code can read, describe it by value, and put whatever can change under watch.

Only kinds that are known are allowed. An object whose state cannot be seen, such as an iterator or an open file, is
listed as `opaque`, so that nothing which came from it is taken for a constant.
"""

import collections
import contextlib
import contextvars
import enum
import functools
import gc
import os
import sys
import sysconfig
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping
from types import CodeType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from normopt.graph.bytecode import instructions
from normopt.graph.purity import may_vary, passed_on
from normopt.graph.watch import MISSING, Watch

TABLES = ("_parameters", "_buffers", "_modules")
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}

_ATOMS = frozenset({type(None), bool, int, str, bytes, torch.Size, torch.dtype, torch.device})
_CLEAR = (object, dict, list, tuple, set, frozenset, collections.OrderedDict, collections.defaultdict, SimpleNamespace)
_WRAPPERS = (MethodType, functools.partial, property, staticmethod, classmethod, MappingProxyType, slice)
# What these packages' own objects hold (a logger's cache, a packed weight, a lock) is no part of what a model computes.
_INERT = {"torch", "normopt", "logging", "typing", "_abc", "_thread", "warnings", "_py_warnings", "_io"}
_REFLECTION = {"getattr", "attrgetter", "vars", "__dict__", "__getattribute__"}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_MOST_ITEMS = 200_000

Description = Any  # made of tuples and plain values, so that it can be compared and looked up
Codes = Mapping[CodeType, dict[str, Any]]  # with the globals of each


class TooMuch(Exception):
    """More Python data can be reached than could be checked on each call."""


@functools.lru_cache(maxsize=8192)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes, globals and strings that it names, and the functions that are defined within it."""
    inner = [names_in(x) for x in code.co_consts if isinstance(x, CodeType)]
    strings = [x for x in code.co_consts if type(x) is str and x.isidentifier()]
    names = set(code.co_names) - ({"modules"} if _tested_imports(code) else set())
    return frozenset((*names, *code.co_freevars, *strings)).union(*inner)


@functools.lru_cache(maxsize=8192)
def _tested_imports(code: CodeType) -> list[str]:
    """The names in `"name" in sys.modules`, if it has no other use of `modules`, which would lead to every library."""
    steps = instructions(code) if "modules" in code.co_names else ()
    uses = [steps[max(n - 2, 0) : n + 2] for n, step in enumerate(steps) if step.argval == "modules"]
    forms = {(use[0].opname, use[1].argval, use[-1].opname) for use in uses}
    return [use[0].argval for use in uses] if forms == {("LOAD_CONST", "sys", "CONTAINS_OP")} else []


@functools.lru_cache(maxsize=8192)
def _loads(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that it uses, and the Python modules that it imports."""
    steps, inner = instructions(code), [_loads(x) for x in code.co_consts if isinstance(x, CodeType)]
    own = ({step.argval for step in steps if word in step.opname} for word in ("_GLOBAL", "IMPORT_NAME"))
    used, imported = (frozenset(names).union(*(other[n] for other in inner)) for n, names in enumerate(own))
    return used, imported


def is_trusted(namespace: Mapping[str, Any]) -> bool:
    """Whether code with these globals reads nothing that decides a result, other than its arguments."""
    name = f"{namespace.get('__name__')}."
    if name.startswith("torch.nn.") and name != "torch.nn.modules.module.":
        return False
    return name.partition(".")[0] in ("torch", "normopt", "numpy") or (
        name.partition(".")[0] in sys.stdlib_module_names and not is_users(namespace.get("__file__"))
    )


def is_users(path: Any) -> bool:
    return isinstance(path, str) and not path.startswith((*_INSTALLED, "<frozen"))


def class_members(kind: type, watch: Watch) -> list[dict[str, Any]]:
    """The namespaces of a class and its bases, which are put under watch."""
    bases = [base for base in kind.__mro__ if _is_python_class(base) and base is not nn.Module and not _is_inert(base)]
    found = [gc.get_referents(vars(base))[0] for base in bases]  # the dict behind each proxy
    for members in found:
        watch.add(members)
    return found


def by_shape(x: Tensor, watch: Watch) -> Description:
    return Tensor, x.dim()


class Reader:
    """A description equals an earlier one only if code would find the same in it.

    Objects and containers are described whole. Of a class or a Python module, only what the code names is: that goes
    into `shared`. The `own` modules are another's to describe, and count by the plain attributes that the code names.
    """

    def __init__(
        self,
        watch: Watch,
        tensor: Callable[[Tensor, Watch], Description] = by_shape,
        own: Collection[nn.Module] = (),
        follows_calls: bool = False,
    ) -> None:
        """With `follows_calls`, a function counts as run if it is the user's, or from a file of one that has run."""
        self.watch, self.tensor, self._own, self._follows_calls = watch, tensor, own, follows_calls
        self.names: set[str] = set()
        self.shared: dict[tuple[int, str], Description] = {}
        self.classes: set[int] = set()  # the ids of the namespaces that are a class's
        self.growing: set[int] = set()  # and of all those in which a new name is a new setting
        self.modules: list[nn.Module] = []
        self._opaque: dict[str, type] = {}  # by the name under which each is kept
        self._varying: set[str] = set()  # the names of the C functions that may give something new each time
        self._codes: set[CodeType] = set()
        self._files: set[str] = set()
        self._waiting: dict[CodeType, list[FunctionType]] = collections.defaultdict(list)
        self._spaces: dict[int, tuple[Mapping[str, Any], bool]] = {}  # and whether each is the user's
        self._seen: dict[int, tuple[Any, Description]] = {}
        self.reflects, self._items = False, 0

    def opaque(self) -> str | None:
        """What the code uses whose state cannot be seen."""
        if self._varying and (passed := self._varying & set().union(*map(passed_on, self._codes))):
            return f"`{min(passed)}`, which may give something new each time"
        names = sorted(self._opaque.keys() & self.names)
        return f"`{names[0]}`, a {self._opaque[names[0]].__name__} that cannot be watched" if names else None

    def add_frame(self, frame: FrameType) -> None:
        """Code that is about to run. Where no route to its function is known, the frame shows what it closes over."""
        code = frame.f_code
        is_known = code in self._waiting or any(code in outer.co_consts for outer in self._codes if code.co_freevars)
        self.add_codes({code: frame.f_globals})
        if code.co_freevars and code in self._codes and not is_known:
            self._members({name: frame.f_locals.get(name) for name in code.co_freevars if name != "__class__"}, None)

    def add_codes(self, codes: Codes, names: Iterable[str] = ()) -> None:
        """Code that has run, or is about to; and names that it is known to use."""
        new = {code: scope for code, scope in codes.items() if code not in self._codes and not is_trusted(scope)}
        self._codes.update(new)
        self._files.update(code.co_filename for code in new)
        more = set(names).union(*map(names_in, new)) - self.names
        self.names |= more
        foreign = [code for code, scope in new.items() if not str(scope.get("__name__")).startswith("torch.")]
        reflects = not self.reflects and any(names_in(code) & _REFLECTION for code in foreign)
        self.reflects |= reflects
        for space, users in list(self._spaces.values()) if more or reflects else ():
            self._take_named(space, users, more)
        if "environ" in more:
            self.read(os.environ)
        for code, scope in new.items():
            for name in _tested_imports(code):
                self.shared[id(sys.modules), name] = self.watch.add((sys.modules, name))[0] is not MISSING
            used, imported = _loads(code)
            self._take(scope, used | (names_in(code) if used & {"globals", "eval"} else set()))
            for name in sorted(imported & sys.modules.keys()):
                self.read(sys.modules[name], name)
            for function in self._waiting.pop(code, ()):
                self._closure(function)

    def _take(self, space: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in sorted(space.keys() & set(names)):
            if (id(space), name) not in self.shared:
                self.shared[id(space), name] = None
                self.watch.add((space, name)) if isinstance(space, dict) and id(space) not in self.classes else None
                self.shared[id(space), name] = self.read(space[name], name)

    def _take_named(self, space: Mapping[str, Any], users: bool, names: Iterable[str]) -> None:
        """Code that computes a name could take any setting."""
        every = space.items() if users and self.reflects else ()
        settings = [name for name, x in every if name[:2] != "__" and not (callable(x) or isinstance(x, ModuleType))]
        self._take(space, [*names, *settings])
        for name in names if users and id(space) not in self.classes else ():  # it may be set later
            self.watch.add((space, name))

    def _add_space(self, space: Mapping[str, Any], users: bool) -> None:
        if id(space) not in self._spaces:
            self._spaces[id(space)] = space, users
            self.growing |= {id(space)} if users or space is os.environ or id(space) in self.classes else set()
            self._take_named(space, users, list(self.names))

    def read(self, x: Any, name: Any = "") -> Description:
        """`name` is that of the attribute or global which leads to it."""
        kind = type(x)
        if kind in _ATOMS:
            return kind, x
        if kind is float:
            return repr(x)  # which tells -0.0 from 0.0, and is equal for NaNs
        if issubclass(kind, Tensor):
            return self.tensor(x, self.watch)
        if may_vary(x):
            self._varying.add(str(name))
        elif kind is functools.partial and may_vary(x.func):
            self._opaque[str(name)] = kind
        if id(x) not in self._seen:
            self._items += 1
            if self._items > _MOST_ITEMS:
                raise TooMuch
            self._seen[id(x)] = x, ...  # for a cycle
            self._seen[id(x)] = x, self._describe(x, kind, name)
        return self._seen[id(x)][1]

    def _all(self, items: Iterable[Any], name: Any) -> Description:
        found = [self.read(item, name) for item in items]
        self._items += len(found)
        return tuple(found)

    def _members(self, members: Mapping[Any, Any], name: Any) -> Description:
        """An item of a dict is reached by the dict's name, and an attribute by its own."""
        self._items += len(members)
        return tuple((self.read(key), self.read(x, name or str(key))) for key, x in list(members.items()))

    def _describe(self, x: Any, kind: type, name: Any) -> Description:
        if issubclass(kind, type):
            for members in class_members(x, self.watch):
                self.classes.add(id(members))
                home = sys.modules.get(members.get("__module__", ""))
                self._add_space(members, home is None or is_users(getattr(home, "__file__", "")))
                # Python calls some methods unnamed. One that is only read is not looked into until it runs.
                methods = [name for name, member in members.items() if isinstance(member, (FunctionType, *_WRAPPERS))]
                ran = [name for name in methods if getattr(members[name], "__code__", None) in self._codes]
                self._take(members, ran if self._follows_calls else methods)
            return x
        if issubclass(kind, ModuleType):
            self._add_space(vars(x), is_users(vars(x).get("__file__", "")) and not is_trusted(vars(x)))
            return x.__name__
        if x is os.environ:
            self.watch.add(vars(x)["_data"])
            self._add_space(x, False)
            return kind
        if kind is FunctionType:
            return self._function(x)
        if issubclass(kind, nn.Module):
            return self._module(x)
        if issubclass(kind, enum.Enum):
            return kind, x._name_, self.read(x._value_, name)
        if issubclass(kind, _WRAPPERS):
            return kind, self._all(gc.get_referents(x), name)
        if kind is functools._lru_cache_wrapper:
            function = x.__wrapped__
            singleton = isinstance(function, FunctionType) and not function.__code__.co_argcount
            cached = [table for table in gc.get_referents(x) if table is not vars(x)] if singleton else []
            return self.read(function, name), self._all(cached, name)
        if issubclass(kind, weakref.ref | contextvars.ContextVar):
            get = x if issubclass(kind, weakref.ref) else functools.partial(x.get, None)
            self.watch.add_probe(lambda: id(get()))
            return kind, self.read(get(), name)
        if _is_inert(kind) and kind.__name__ != "_local":
            return kind, getattr(x, "__name__", None) if callable(x) else repr(x) if kind.__module__ == "torch" else ""
        return kind, self._payload(x, kind, name), self._attributes(x, kind)

    def _payload(self, x: Any, kind: type, name: Any) -> Description:
        """What it holds as an instance of a class of C."""
        base: Any = next(base for base in kind.__mro__ if not _is_python_class(base))
        if isinstance(x, dict):
            self.watch.add(x)
            return self._members(dict.copy(x), name)
        if isinstance(x, list | tuple | frozenset):
            return self._all(self.watch.add(x) if isinstance(x, list) else base.__iter__(x), name)
        if isinstance(x, set | collections.deque):
            return self._all(self.watch.add_probe(functools.partial(tuple, x)), name)
        if base in _CLEAR:
            return None
        if (callable(x) or hasattr(kind, "__get__")) and not _is_python_class(kind):  # C code, maybe bound to an object
            owner = getattr(x, "__self__", None)
            return getattr(x, "__name__", None), None if isinstance(owner, ModuleType) else self.read(owner, name)
        with contextlib.suppress(TypeError, ValueError, BufferError), memoryview(x) as view:  # an array of any library
            if view.format != "O":
                return view.shape, view.format, self.watch.add_probe(lambda: zlib.crc32(memoryview(x).tobytes()))
        if base.__hash__ not in (None, object.__hash__):  # by Python's convention, it cannot change
            return repr(x)
        self._opaque[str(name)] = kind
        return None

    def _attributes(self, x: Any, kind: type) -> Description:
        if not (kind.__dictoffset__ or _is_python_class(kind)):
            return None
        self.read(kind)
        self.watch.add(x) if not isinstance(x, dict | list | tuple) else None
        slots = [slot for base in kind.__mro__ for slot, member in vars(base).items() if type(member) is _SLOT]
        members = {slot: self.watch.add((x, slot))[0] for slot in slots if slot[:2] != "__"}
        if kind.__dictoffset__:
            self.watch.add(own := object.__getattribute__(x, "__dict__"))
            members |= own
        return self._members({slot: item for slot, item in members.items() if item is not MISSING}, None)

    def _function(self, function: FunctionType) -> Description:
        code = function.__code__
        if self._follows_calls and (code.co_filename in self._files or is_users(code.co_filename)):
            self.add_codes({code: function.__globals__})
        if code in self._codes:
            return code, self._closure(function)
        self._waiting[code].append(function)
        wrapped = vars(function).get("__wrapped__")  # as by `torch.no_grad()`
        return code, self.read(wrapped)

    def _closure(self, function: FunctionType) -> Description:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        members = {name: self.watch.add((cell, "cell_contents"))[0] for name, cell in cells if name != "__class__"}
        defaults = self.watch.add((function, "__defaults__"))[0], function.__kwdefaults__
        self.watch.add(vars(function))
        self.watch.add((function, "__code__"))  # which a notebook's autoreload replaces
        return self._members(members | vars(function), None), self._all(defaults, function.__name__)

    def _module(self, module: nn.Module) -> Description:
        for watched in (module, vars(module), *(vars(module)[table] for table in TABLES)):
            self.watch.add(watched) if isinstance(watched, dict | nn.Module) else None
        members = {name: x for name, x in vars(module).items() if name not in BOOKKEEPING}
        if module in self._own:
            named = {name: x for name, x in members.items() if name in self.names and not callable(x)}
            return module, self._members(named, None)
        self.modules.append(module)
        if isinstance(module, torch.jit.ScriptModule):
            return module
        for table in TABLES:
            members |= vars(module)[table]
        return self.read(type(module)), self._members(members, None)


_SLOT = type(vars(functools.partial)["func"])


def _is_python_class(kind: type) -> bool:
    return bool(kind.__flags__ & _HEAP_TYPE) and not kind.__flags__ & _IMMUTABLE_TYPE


def _is_inert(kind: type) -> bool:
    return str(kind.__module__).partition(".")[0] in _INERT and not issubclass(kind, nn.Module)
