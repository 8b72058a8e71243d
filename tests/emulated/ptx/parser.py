"""Turns the text of a PTX module into kernels."""

import math
import re
from typing import NamedTuple

import numpy as np

from .memory import poisoned
from .program import (
    COLLECTIVES,
    DTYPES,
    JUMPS,
    BasicBlock,
    Function,
    Kernel,
    Register,
    Scope,
    Statement,
    Variable,
)
from .threads import SPECIAL_REGISTERS

_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:loc|file)\s.*", re.MULTILINE)
_HEADER = re.compile(
    r"\.(?P<kind>entry|func)\s+(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^{;]*)\{"
)
_BRACE = re.compile("[{}]")
_TOKEN = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+)\s*:(?!:)|(?P<statement>[^;]+);)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local|param)\s+(?:\.align\s+(?P<align>\d+)\s+)?"
    r"\.(?P<type>\w+)\s+(?:\.ptr\s+(?:\.global\s+)?\.align\s+\d+\s+)?"
    r"(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?(?:\s*=\s*\{?(?P<values>[^};]*))?"
)
_CALL = re.compile(r"(?:\((?P<results>[^)]*)\)\s*,)?\s*(?P<callee>[\w$]+)(?P<arguments>.*)", re.S)
_NAME = re.compile(r"[\w$]+")


class _Source(NamedTuple):
    header: re.Match
    body: str


class Module:
    """The text of one PTX file. A kernel is parsed when it is first asked for."""

    def __init__(self, text):
        self.text, self._kernels, self._sources = text, {}, {}
        code, outside, position = _IGNORED.sub("", text), "", 0
        while header := _HEADER.search(code, position):
            outside += code[position : header.start()]
            position = _closing_brace(code, header.end())
            self._sources[header["name"]] = _Source(header, code[header.end() : position])
        self._variables = list(_VARIABLE.finditer(outside + code[position:]))
        self.entries = [name for name, s in self._sources.items() if s.header["kind"] == "entry"]

    def kernel(self, name):
        if name not in self._kernels:
            sources = [self._sources[each] for each in self._callees_first(name)]
            self._kernels[name] = _Linker(name).link(sources, self._variables)
        return self._kernels[name]

    def _callees_first(self, name):
        """The scheduler prefers early blocks, so in this order a call ends before others go on."""
        calls = re.findall(r"\bcall(?:\.uni)?\s+([^;]*);", self._sources[name].body)
        callees = dict.fromkeys(_CALL.match(call)["callee"] for call in calls)
        if unknown := callees.keys() - self._sources.keys():
            raise NotImplementedError(f"{name} calls {unknown}, which the module does not define")
        reached = [each for callee in callees for each in self._callees_first(callee)]
        return [*dict.fromkeys(reached), name]


def _closing_brace(code, start):
    depth = 1
    for brace in _BRACE.finditer(code, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return brace.start()
    raise ValueError("a function of the PTX module does not end")


class _Linker:
    """Lays out one kernel's code and variables."""

    def __init__(self, name):
        self.kernel, self.globals = Kernel(name), Scope()
        self.globals.names |= {name: Register(name, "u32") for name in SPECIAL_REGISTERS}

    def link(self, sources, variables):
        used = [v for v in variables if any(v["name"] in source.body for source in sources)]
        *functions, entry = sources
        for variable in used:
            if variable["count"] != "":
                self._declare(variable, self.globals)
        for function in functions:
            self._add_function(function)
        self._add_entry(entry)
        for variable in used:
            if variable["count"] == "":  # dynamic shared memory follows all that is static
                self._declare(variable, self.globals)
        return self.kernel

    def _add_function(self, source):
        scope, header = Scope(self.globals), source.header
        results = self._declare_all(header["results"], scope, "local")
        parameters = self._declare_all(header["parameters"], scope, "local")
        scope.declare_register("return to", "u32")
        start = self._add_body(source.body, scope)
        self.globals.names[header["name"]] = Function(
            start, results, parameters, scope["return to"]
        )

    def _add_entry(self, source):
        kernel, scope = self.kernel, Scope(self.globals)
        kernel.parameters = self._declare_all(source.header["parameters"], scope, "param")
        scope.names["return to"] = None
        kernel.start = self._add_body(source.body, scope).index
        bounds = re.findall(r"\.(maxntid|reqntid)\s+([\d, ]+)", source.header["directives"])
        threads = {bound: math.prod(map(int, sizes.split(","))) for bound, sizes in bounds}
        kernel.most_threads = threads.get("maxntid", kernel.most_threads)
        kernel.required_threads = threads.get("reqntid")

    def _add_body(self, body, scope):
        start, label = self._new_block(), None
        for token in _TOKEN.finditer(body + "ret;"):
            text = token["statement"]
            if token["brace"]:
                scope = Scope(scope) if token["brace"] == "{" else scope.parent
            elif token["label"]:
                label = token["label"]
                scope.names[label] = self._new_block()
            elif text.startswith(".branchtargets"):
                scope.names[label] = _NAME.findall(text.removeprefix(".branchtargets"))
            elif text.startswith(".reg"):
                type, names = re.match(r"\.reg\s*\.(\w+)\s+(.*)", text, re.DOTALL).groups()
                for name in names.split(","):
                    scope.declare_register(name.strip(), type)
            elif text.startswith((".local", ".shared")):
                self._declare(_VARIABLE.match(text), scope)
            elif not text.startswith((".param", ".pragma")):  # a call binds the `.param` names
                self._add_statement(Statement(*_STATEMENT.match(text).groups(), scope))
        return start

    def _add_statement(self, statement):
        name = statement.opcode.partition(".")[0]
        if name == "call":
            statement = self._bind_call(statement)
        if name in COLLECTIVES:
            self._new_block()
        self.kernel.blocks[-1].statements.append(statement)
        if name in JUMPS:
            self._new_block()

    def _bind_call(self, statement):
        """Makes the caller's arguments and results other names for the callee's own."""
        call, scope = _CALL.match(statement.operands), statement.scope
        callee = scope[call["callee"]]
        names = _NAME.findall(f"{call['results'] or ''} {call['arguments']}")
        scope.names.update(zip(names, callee.results + callee.parameters, strict=True))
        return statement._replace(operands=call["callee"])

    def _new_block(self):
        blocks = self.kernel.blocks
        if not blocks or blocks[-1].statements:
            blocks.append(BasicBlock(len(blocks)))
        return blocks[-1]

    def _declare_all(self, text, scope, space):
        return [self._declare(each, scope, space) for each in _VARIABLE.finditer(text or "")]

    def _declare(self, declaration, scope, space=None):
        space, dtype = space or declaration["space"], DTYPES[declaration["type"]]
        count = 1 if declaration["count"] is None else int(declaration["count"] or 0)
        size = count * dtype.itemsize
        if space in ("global", "const"):
            variable = Variable("global", self._add_table(declaration["values"], dtype, size), size)
        else:
            align = int(declaration["align"] or dtype.itemsize)
            variable = Variable(space, -(-self.kernel.sizes[space] // align) * align, size)
            self.kernel.sizes[space] = variable.address + size
        scope.names[declaration["name"]] = variable
        return variable

    def _add_table(self, values, dtype, size):
        numbers = [int(value, 0) for value in values.split(",")] if values else []
        table = poisoned(size)
        table[:] = np.frombuffer(np.array(numbers, dtype).tobytes().ljust(size, b"\0"), np.uint8)
        self.kernel.tables.append(table)
        return table.ctypes.data
